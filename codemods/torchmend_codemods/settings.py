"""What the user can tell the analysis."""

from __future__ import annotations

from typing import NamedTuple


class Settings(NamedTuple):
    """`tensors` and `not_tensors` hold receiver names, such as `weights` or `self.bucket`.

    A name matches a receiver that is spelled like it or ends in a dot and the name.
    """

    select: frozenset[str] = frozenset()  # Empty selects every rule.
    ignore: frozenset[str] = frozenset()
    tensors: frozenset[str] = frozenset()
    not_tensors: frozenset[str] = frozenset()
