"""Adds the import of torch that edits need, and removes imports whose last use they took."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Container, Iterator
from functools import partial
from itertools import pairwise, takewhile

import libcst as cst

from torchmend_codemods.edits import Change, compose, splice
from torchmend_codemods.transforms import continuations, removals
from torchmend_codemods.transforms.code import DEFINITIONS, Code, Place, blocks_of
from torchmend_codemods.transforms.fragments import StatementTransformer, rewrite_statements
from torchmend_codemods.transforms.names import Names, bound_name
from torchmend_codemods.transforms.steps import Job, Level, Step, rewriting, run_steps, writing

_Import = ast.Import | ast.ImportFrom
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_TYPE_OR_NAME = re.compile(r"[\w.]+(\[.*\])?( *\| *[\w.]+(\[.*\])?)*")


class DropAliases(StatementTransformer):
    def __init__(self, kept: list[bool]) -> None:
        super().__init__()
        self._kept = kept

    def leave_Import(self, _: cst.CSTNode, node: cst.Import | cst.ImportFrom) -> cst.CSTNode:  # type: ignore[override]
        assert not isinstance(node.names, cst.ImportStar)
        *others, last = (alias for alias, kept in zip(node.names, self._kept, strict=True) if kept)
        return node.with_changes(names=[*others, last.with_changes(comma=node.names[-1].comma)])

    leave_ImportFrom = leave_Import  # type: ignore[assignment]


def additions(job: Job) -> Iterator[Step]:
    code = job.code
    for name, function, beside in job.names.missing:
        line = "import torch" if name == "torch" else f"import torch as {name}"
        body = blocks_of(function.node if function else code.tree)[0]
        first = next((at for at, node in enumerate(body) if not _is_preamble(node)), len(body) - 1)
        place = beside or code.place(body, first, function)
        if isinstance(place.node, _Import):
            yield _among_imports(code, line, place)
        else:
            yield _above(
                code, line, place, 1 + isinstance(place.node, DEFINITIONS) * (not function)
            )


def _is_preamble(node: ast.stmt) -> bool:
    """A docstring, or what stands for a notebook's magics and cell breaks."""
    is_bare = isinstance(node, ast.Expr) and isinstance(node.value, (ast.Constant, ast.Name))
    return is_bare or isinstance(node, ast.Pass)


def _module(node: ast.stmt) -> str:
    if isinstance(node, ast.ImportFrom):
        return "." * node.level + (node.module or "")
    return node.names[0].name if isinstance(node, ast.Import) else ""


def _is_standard(node: ast.stmt) -> bool:
    return _module(node).partition(".")[0] in sys.stdlib_module_names


def _among_imports(code: Code, line: str, place: Place) -> Step:
    """Insert where isort would, in the paragraph of `place` or the first of other packages."""
    while _is_standard(place.node) or _module(place.node).startswith("."):
        after = code.neighbour(place, 1)
        if not _is_standard(place.node):
            return _above(code, line, place, 1)
        if not (after and isinstance(after.node, _Import)):
            end = code.logical_line(place.span.start).end
            if not code.owns_lines(place):
                return writing(place.span.end, place.span.end, f"; {line}")
            return writing(end, end, f"\n\n{code.indent_at(place.span.start)}{line}")
        place = after
    section = [*reversed(list(_paragraph(code, place, -1))), place, *_paragraph(code, place, 1)]
    kinds = [isinstance(each.node, ast.ImportFrom) for each in section]
    is_mixed = any(first > second for first, second in pairwise(kinds))

    def comes_first(each: Place) -> bool:
        is_plain = is_mixed or isinstance(each.node, ast.Import)
        return is_plain and _module(each.node).lower() < "torch"

    earlier = list(takewhile(comes_first, section))
    if earlier and code.owns_lines(earlier[-1]):
        end = code.lines(earlier[-1]).end
        return writing(end, end, f"\n{code.indent_at(earlier[-1].span.start)}{line}")
    return _above(code, line, section[0], 0)


def _paragraph(code: Code, place: Place, direction: int) -> Iterator[Place]:
    """The imports of other packages that adjoin `place` with no blank line between."""
    while (other := code.neighbour(place, direction)) and isinstance(other.node, _Import):
        upper, lower = (place.node, other.node)[::direction]
        gap = range((upper.end_lineno or 0) + 1, lower.lineno)
        if _is_standard(other.node) or not all(code.line(line).strip() for line in gap):
            return
        yield (place := other)


def _above(code: Code, line: str, place: Place, blank_lines: int) -> Step:
    start = code.begin(place.node)
    if not code.starts_line(place.node):
        return writing(start, start, f"{line}; ")
    indent, previous = code.indent_at(start), code.neighbour(place, -1)
    top, floor = code.line_at(start), (previous.node.end_lineno or 0) if previous else 0
    while blank_lines and top - 1 > floor and code.line(top - 1).startswith(indent + "#"):
        top -= 1
    # Comments stay with their statement, but those that open the file stay first.
    if 1 < top < code.line_at(start) and (previous or place.parent):
        start = code.line_start(top) + len(indent)
    return writing(start, start, line + "\n" * (1 + blank_lines) + indent)


def without_unused(code: Code, changes: list[Change], exported: Container[str]) -> list[Change]:
    """`changes`, and the removal of the imports that they leave unused."""
    lost: set[str] = set()
    for start, end, text in changes:
        lost |= set(_NAME.findall(code.text, start, end)).difference(_NAME.findall(text))
    names = Names(code)
    lost = {n for n in lost if n not in exported and any(b.imported for b in names.bindings(n))}
    if not lost:
        return changes
    new = Code(splice(code.text, changes))
    unused, names = (lost & _used_names(code)) - _used_names(new), Names(new)
    places = {b.place for name in unused for b in names.bindings(name) if b.imported}
    steps: list[Step] = []
    removed: list[Place] = []
    for place in sorted(places, key=lambda place: place.span):
        assert isinstance(place.node, _Import)
        if "noqa" in new.text[slice(*new.lines(place))]:
            continue
        # `import a as a` is how a module says that it passes a name on.
        kept = [bound_name(a) not in unused or a.asname == a.name for a in place.node.names]
        if any(kept):
            rewrite = partial(rewrite_statements, indent="", transformer=DropAliases(kept))
            steps.append(rewriting(place.span, Level.STATEMENT, rewrite))
        elif new.owns_lines(place):
            if sum(other.block is place.block for other in removed) + 1 < len(place.block):
                removed.append(place)
    steps += [*continuations.plan(new, steps), *removals.of_places(new, removed)]
    return compose(changes, new.text, run_steps(new, steps))


def _used_names(code: Code) -> set[str]:
    """With those in `__all__`, quoted annotations and type comments."""
    texts = re.findall(r"# *type:(.*)", code.text)
    compared: set[ast.AST] = set()
    for node in ast.walk(code.tree):
        if isinstance(node, ast.Name):
            texts.append(node.id)
        elif isinstance(node, ast.Compare):
            compared |= {node.left, *node.comparators}
        elif node in compared:
            continue
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts += [node.value] if _TYPE_OR_NAME.fullmatch(node.value) else []
    return set(_NAME.findall(" ".join(texts)))
