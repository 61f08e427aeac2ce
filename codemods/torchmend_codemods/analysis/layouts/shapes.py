"""Symbolic layouts. Equal symbols are provably equal; different ones may or may not be."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import scope_of

# A size is digits or a symbol. One that starts with "*" stands for any number of dimensions.
Shape = tuple[str, ...]

CONTIGUOUS, DEFAULT = "contiguous", "default"
ASPECTS = ("shape", "dtype", "device", "strides")


class Layout(NamedTuple):
    shape: Shape
    dtype: str
    device: str
    strides: str
    floating: bool = False
    fresh: bool = False  # Its storage was allocated for it.
    constant: bool = False  # It does not require grad.

    def with_dtype(self, dtype: str) -> Layout:
        return self._replace(dtype=dtype, floating=dtype in vocab.FLOATING)

    def unproven(self, other: Layout, aspects: tuple[str, ...] = ASPECTS) -> list[str]:
        """The aspects in which the two are not provably equal."""
        flat = self.shape == other.shape and len(self.shape) < 2 and has_rank(self.shape)
        return [
            aspect
            for aspect in aspects
            if getattr(self, aspect) != getattr(other, aspect)
            and not (aspect == "strides" and flat and self.fresh and other.fresh)
        ]

    def has_other_dtype(self, other: Layout) -> bool:
        dtypes = {self.dtype, other.dtype}
        if len(dtypes) == 2 and dtypes <= vocab.DTYPES:
            return dtypes != {DEFAULT, "float32"}
        return any(a.floating and is_integral(b.dtype) for a, b in ((self, other), (other, self)))

    def has_other_shape(self, other: Layout) -> bool:
        if not (has_rank(self.shape) and has_rank(other.shape)):
            return False
        pairs = zip(self.shape, other.shape, strict=False)
        differ = any(a != b and a.isdigit() and b.isdigit() for a, b in pairs)
        return differ or len(self.shape) != len(other.shape)


def symbol(node: ast.AST) -> str:
    """A symbol that only this node has."""
    return f"<{id(scope_of(node).module):x}:{syntax.begin(node):x}-{syntax.finish(node):x}>"


def opaque(name: str) -> Layout:
    return Layout((f"*{name}",), name, name, name)


def is_integral(dtype: str) -> bool:
    return dtype in vocab.DTYPES and dtype.startswith(("int", "uint", "bool"))


def has_rank(shape: Shape) -> bool:
    return not any(size.startswith("*") for size in shape)


def size_at(shape: Shape, dim: int) -> str:
    passed = shape[: dim + 1] if dim >= 0 else shape[dim:]
    if has_rank(passed) and -len(shape) <= dim < len(shape):
        return shape[dim]
    return f"{','.join(shape).lstrip('*')}[{dim}]"


def without(shape: Shape, dim: int) -> Shape:
    """The shape after selecting one index along `dim`."""
    passed = shape[: dim + 1] if dim >= 0 else shape[dim:]
    if has_rank(passed) and -len(shape) <= dim < len(shape):
        return shape[:dim] + (shape[dim + 1 :] if dim != -1 else ())
    return (f"*{','.join(shape).lstrip('*')}-{dim}",)


def broadcast(a: Shape, b: Shape) -> Shape | None:
    if a == b or not b:
        return a
    if not a:
        return b
    if not has_rank(a + b):
        return None
    if len(a) < len(b):
        a, b = b, a
    sizes = list(a)
    for at, size in enumerate(b, len(a) - len(b)):
        # A literal above 1 wins, since the other size is the same, is 1, or raises.
        if sizes[at] == "1" or (size.isdigit() and size != "1"):
            sizes[at] = size
        elif size not in (sizes[at], "1") and not sizes[at].isdigit():
            sizes[at] = f"({sizes[at]}|{size})"
    return tuple(sizes)


def merge(layouts: list[Layout], name: str) -> Layout:
    """What all of `layouts` have in common; the rest is called `name`."""
    first, unknown = layouts[0], opaque(name)
    differing = {
        a for layout in layouts for a in ASPECTS if getattr(layout, a) != getattr(first, a)
    }
    return first._replace(
        **{aspect: getattr(unknown, aspect) for aspect in differing},
        floating=all(layout.floating for layout in layouts),
        fresh=all(layout.fresh for layout in layouts),
        constant=all(layout.constant for layout in layouts),
    )
