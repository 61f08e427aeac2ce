"""Which instruction of the user's code is which site.

Not every interpreter knows columns. So each file is compiled once more with every `.data` named
after its number, and the instructions of the two are paired in order.
"""

from __future__ import annotations

import ast
import dis
import hashlib
import json
import os
import time
import warnings
from types import CodeType
from typing import Dict, Iterator, List, NamedTuple, Tuple

_PATIENCE = 300  # Seconds.
_MARK = "data#"
_ACCESSES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


class Site(NamedTuple):
    numbers: tuple[int, ...]  # Several for lambdas on one line that cannot be told apart.
    is_recorded: bool  # False for the half of `x.data += v` or `x.data @= v` that does nothing.


class Access(NamedTuple):
    name: str
    is_store: bool
    offsets: range  # With its prefixes.


_Twins = Dict[Tuple[str, int], List[List[Site]]]  # By a code object's name and first line.


class Code:
    """The sites of one code object."""

    def __init__(self, code: CodeType, twins: _Twins) -> None:
        self.code = code  # Keeps its id from being reused.
        self.at_offset: dict[int, Site] = {}
        accesses = [each for each in _accesses(code) if each.name == "data"]
        named = twins.get((code.co_name, code.co_firstlineno), [])
        fitting = [twin for twin in named if len(twin) == len(accesses)]
        # Code that a tool has rewritten.
        self.lost = [] if fitting else [n for t in named for site in t for n in site.numbers]
        for access, *sites in zip(accesses, *fitting) if fitting else ():
            if any(site.is_recorded for site in sites):
                numbers = tuple({number for site in sites for number in site.numbers})
                self.at_offset.update(dict.fromkeys(access.offsets, Site(numbers, True)))
        starts = [*dis.findlinestarts(code), (len(code.co_code), 0)]
        self.lines = {
            line
            for (start, line), (end, _) in zip(starts, starts[1:])
            if not self.at_offset.keys().isdisjoint(range(start, end))
        }


def _accesses(code: CodeType) -> Iterator[Access]:
    instructions, start = list(dis.get_instructions(code)), 0
    for instruction, following in zip(instructions, instructions[1:]):
        if instruction.opname in _ACCESSES:
            is_store = instruction.opname == "STORE_ATTR"
            yield Access(instruction.argval, is_store, range(start, following.offset))
        if instruction.opname != "EXTENDED_ARG":
            start = following.offset


def _twins(path: str, digest: str, first: int) -> _Twins:
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = file.read()
            if hashlib.sha256(content).hexdigest() != digest:
                return {}
            tree = ast.parse(content)
            idle = _number_sites(tree, first)
            codes = [compile(tree, path, "exec", dont_inherit=True)]
    except (OSError, SyntaxError, RecursionError):
        return {}
    twins: _Twins = {}
    for code in codes:  # Grows as the nested ones unfold.
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        if any(name.startswith(_MARK) for name in code.co_names):
            marked = [each for each in _accesses(code) if each.name.startswith(_MARK)]
            sites = [Site((int(each.name[len(_MARK) :]),), each[:2] not in idle) for each in marked]
            twins.setdefault((code.co_name, code.co_firstlineno), []).append(sites)
    return twins


def _number_sites(tree: ast.AST, first: int) -> set[tuple[str, bool]]:
    """Rename the sites in the order of their ends. Returns the accesses that do nothing."""
    nodes = list(ast.walk(tree))
    sites = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr == "data"]
    sites.sort(key=lambda node: (node.end_lineno, node.end_col_offset))
    for number, site in enumerate(sites, first):
        site.attr = f"{_MARK}{number}"
    return {
        (node.target.attr, not isinstance(node.op, ast.MatMult))
        for node in nodes
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute)
    }


class Plan:
    def __init__(self, folder: str) -> None:
        path, deadline = os.path.join(folder, "plan.json"), time.monotonic() + _PATIENCE
        # torchmend lists the project's files while this process imports torch.
        while not os.path.exists(path) and os.path.isdir(folder) and time.monotonic() < deadline:
            time.sleep(0.01)
        with open(path) as file:
            plan = json.load(file)
        self.size: int = plan["size"]
        self._files: dict[str, tuple[str, int]] = plan["files"]  # Digest and first site number.
        self.foreign: set[str] = set()  # File names with nothing to record.
        self._twins: dict[str, _Twins] = {}
        self._codes: dict[int, Code] = {}

    def of(self, code: CodeType) -> Code | None:
        name = code.co_filename
        if name in self.foreign or "data" not in code.co_names:
            return None
        if id(code) not in self._codes:
            if name not in self._twins:
                path = os.path.realpath(name)
                if path not in self._files:
                    self.foreign.add(name)
                    return None
                self._twins[name] = _twins(path, *self._files[path])
            self._codes[id(code)] = Code(code, self._twins[name])
        return self._codes[id(code)]
