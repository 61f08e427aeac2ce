"""Remembers a method's results for as long as its object lives."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class memo(Generic[Parameters, Result]):
    """For questions that never lead back to themselves; the others need a `Solver`."""

    def __init__(self, method: Callable[Concatenate[Any, Parameters], Result]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: Any = None) -> Callable[Parameters, Result]:
        cached: Any = cache(self._method.__get__(instance))
        setattr(instance, self._method.__name__, cached)
        return cached  # type: ignore[no-any-return]
