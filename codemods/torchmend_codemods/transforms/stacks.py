"""A placeholder becomes a list, its writes fill that list, and a `stack` follows the loop."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import libcst as cst

from torchmend_codemods.edits import Collection, Read, Replace, Span, Stack, Store, splice
from torchmend_codemods.source import LINE_END
from torchmend_codemods.transforms import reads, replacements
from torchmend_codemods.transforms.code import Place
from torchmend_codemods.transforms.fragments import (
    code_of,
    method_call,
    stands_alone,
    with_parentheses,
)
from torchmend_codemods.transforms.steps import Job, Level, Step, deleting, run_steps, writing

_HOLE = re.compile(r"\{(\d+):(\d+)\}")
_WIDTH = 88  # A longer conditional expression reads better as a statement.
_Write = tuple[Collection, Store]


def own_lines(edit: Stack) -> Iterator[Span]:
    for each in edit.collections:
        yield from (each.statement, *each.moves, *(store.statement for store in each.stores))


def plan(job: Job, edits: list[Stack]) -> Iterator[Step]:
    if not edits:
        return
    builder, code = _Builder(job), job.code
    writes: dict[Span, list[_Write]] = defaultdict(list)
    for each in (each for edit in edits for each in edit.collections):
        for store in each.stores[builder.opens_with_item(each) :]:
            writes[store.statement].append((each, store))
    for statement, own in writes.items():
        yield from builder.writing(code.statement(statement), own)
    # Where loops end on the same line, the inner one's `stack` comes first.
    for edit in sorted(edits, key=lambda edit: -edit.loop.start):
        for each in edit.collections:
            yield from builder.starting(code.statement(edit.loop), each)
        yield from builder.removing(code.statement(edit.loop), edit.collections)
        yield builder.ending(code.statement(edit.loop), edit.collections)


class _Builder:
    def __init__(self, job: Job) -> None:
        self._job, self._code = job, job.code
        self._removed: set[ast.stmt] = set()
        self._inner = [
            *reads.plan(job, [edit for edit in job.edits if isinstance(edit, Read)]),
            *replacements.plan(job, [edit for edit in job.edits if isinstance(edit, Replace)]),
        ]

    def _text(self, span: Span) -> str:
        """Code that moves or is repeated, with the edits inside it."""
        inside = [s for s in self._inner if span.start <= s.span.start and s.span.end <= span.end]
        return LINE_END.sub("\n", splice(self._code.text, run_steps(self._code, inside), *span))

    def _filled(self, template: str, place: Place, *given: str) -> cst.BaseExpression:
        parts = list(given)

        def numbered(hole: re.Match[str]) -> str:
            parts.append(self._text(self._code.here(Span(int(hole[1]), int(hole[2])))))
            return f"{{{len(parts) - 1}}}"

        return replacements.Template(self._job, _HOLE.sub(numbered, template), place).filled(parts)

    def _lines(self, place: Place, statements: Sequence[cst.BaseStatement | str]) -> str:
        """The statements, each after a line break, at the indentation of `place`."""
        indent = self._code.indent_at(place.span.start)
        module = cst.Module([], default_indent=indent + self._code.indent_step(place))
        texts = (s if isinstance(s, str) else module.code_for_node(s)[:-1] for s in statements)
        return "".join(f"\n{indent}" + t.replace("\nelse:\n", f"\n{indent}else:\n") for t in texts)

    def _after(self, place: Place, statements: Sequence[cst.BaseStatement | str]) -> Step:
        end = self._code.end_with_comments(place)
        return writing(end, end, self._lines(place, statements))

    def _above(self, place: Place, statement: cst.BaseStatement) -> Step:
        """Above the statement's own comments too, which may be meant for the next line."""
        code, line = self._code, place.node.lineno
        earlier = (place.block[place.index - 1].end_lineno or 0) + 1
        while line > earlier and code.line(line - 1).lstrip().startswith("#"):
            line -= 1
        at = code.line_start(line)
        return writing(at, at, f"{self._lines(place, [statement])[1:]}\n")

    def opens_with_item(self, each: Collection) -> bool:
        """Whether a write stands on the line after the allocation, so that `[v]` can be both."""
        code = self._code
        made, first = code.statement(each.statement), code.statement(each.stores[0].statement)
        if each.allocation is None or each.saved or code.neighbour(made, 1) is not first:
            return False
        is_plain = all(len(_pairs(place.node)) == 1 for place in (made, first))
        is_plain = is_plain and all(map(code.owns_lines, (made, first)))
        return is_plain and "#" not in code.text[made.span.start : first.span.start]

    def starting(self, loop: Place, each: Collection) -> Iterator[Step]:
        code = self._code
        place = code.statement(each.statement)
        start = self._filled(each.start, place)
        if each.starts_at_loop:
            yield self._above(loop, _assign(each.items, start))
            return
        if each.allocation is None:
            yield self._after(place, [_assign(each.items, start)])
            return
        if self.opens_with_item(each):
            store = each.stores[0]
            first = code.statement(store.statement)
            value = self._text(code.span(_pairs(first.node)[0][1]))
            opened = cst.List([cst.Element(self._filled("{0}" + store.guards, first, value))])
            yield deleting(code, *map(code.line_start, (place.node.lineno, first.node.lineno)))
            yield _replacing(first.span, self._lines(first, [_assign(each.items, opened)]).lstrip())
            return
        if each.saved:
            yield self._after(place, [_assign(n, self._filled(t, place)) for n, t in each.saved])
        node = place.node
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            target = next(n for n in node.targets[0].elts if getattr(n, "id", "") == each.name)
            yield _replacing(code.span(target), each.items)
            yield _replacing(code.here(each.allocation), code_of(start))
        else:
            yield _replacing(place.span, code_of(_assign(each.items, start))[:-1])

    def _moved(self, loop: Place, collections: Sequence[Collection]) -> dict[Place, list[Place]]:
        """The moves, by the statement beside the loop that each is, or is in."""
        found = defaultdict(list)
        for move in (self._code.statement(span) for each in collections for span in each.moves):
            found[move.parent if move.parent and move.block is not loop.block else move].append(
                move
            )
        return found

    def removing(self, loop: Place, collections: Sequence[Collection]) -> Iterator[Step]:
        code = self._code
        for outer, moves in self._moved(loop, collections).items():
            for move in [outer] if _is_all_of(outer, moves) else moves:
                self._removed.add(move.node)
                if move is not outer and self._removed.issuperset(move.block):
                    yield _replacing(code.lines(move), "pass")
                    continue
                first, last = move.node.lineno, move.node.end_lineno or 0
                span = Span(code.line_start(first), code.line_start(last + 1))
                # Of the blank lines on both sides, one is enough.
                before = code.text[code.line_start(first - 1) : span.start]
                if not (before + code.text[span.end : code.line_start(last + 2)]).strip():
                    span = Span(span.start, code.line_start(last + 2))
                yield deleting(code, *span)

    def writing(self, place: Place, writes: list[_Write]) -> Iterator[Step]:
        code, node = self._code, place.node
        values = {code.span(target): code.span(value) for target, value in _pairs(node)}
        if values.keys() == {code.here(store.slot) for _, store in writes}:
            lines = [
                self._store(place, each, store, self._text(values[code.here(store.slot)]))
                for each, store in writes
            ]
            yield _replacing(place.span, self._lines(place, lines).lstrip())
            return
        for each, store in writes:
            name = self._job.names.variable(place, [f"{each.name}_step"])
            yield _replacing(code.here(store.slot), name)
            yield self._after(place, [self._store(place, each, store, name)])

    def _store(self, place: Place, each: Collection, store: Store, value: str) -> cst.BaseStatement:
        guarded, items = self._filled("{0}" + store.guards, place, value), cst.Name(each.items)
        if store.position:
            index = cst.SubscriptElement(cst.Index(self._filled(store.position, place)))
            return _assign(cst.Subscript(items, [index]), guarded)
        return cst.SimpleStatementLine([cst.Expr(method_call(items, "append", [cst.Arg(guarded)]))])

    def ending(self, loop: Place, collections: Sequence[Collection]) -> Step:
        lines: list[cst.BaseStatement | str] = []
        by_test: dict[str, list[Collection]] = defaultdict(list)
        for each in collections:
            by_test[each.test].append(each)
        for test, group in by_test.items():
            lines += self._results(loop, test, group)
        for outer, moves in self._moved(loop, collections).items():
            if isinstance(outer.node, ast.If) and not _is_all_of(outer, moves):
                body = [cst.parse_statement(self._text(self._code.lines(each))) for each in moves]
                condition = self._filled("{0}", loop, self._text(self._code.span(outer.node.test)))
                lines.append(cst.If(condition, cst.IndentedBlock(body)))
            else:
                lines.append(self._text(self._code.lines(outer)))
        return self._after(loop, lines)

    def _results(self, loop: Place, test: str, group: list[Collection]) -> list[cst.BaseStatement]:
        full = [self._result(loop, each) for each in group]
        if not test:
            return full
        condition = self._filled(test, loop)
        empties = [(each.name, self._filled(each.empty, loop)) for each in group if each.empty]
        if len(group) == len(empties) == 1:
            result = self._filled(group[0].result, loop)
            line = _assign(group[0].name, cst.IfExp(condition, result, empties[0][1]))
            if len(self._lines(loop, [line])) <= _WIDTH + 1:
                return [line]
        otherwise = cst.Else(cst.IndentedBlock([_assign(*each) for each in empties]))
        return [cst.If(condition, cst.IndentedBlock(full), otherwise if empties else None)]

    def _result(self, loop: Place, each: Collection) -> cst.BaseStatement:
        value = self._filled(each.result, loop)
        if not each.target:
            return cst.SimpleStatementLine([cst.Expr(value)])
        target = self._filled(each.target, loop)
        return _assign(target if isinstance(target, cst.Subscript) else each.target, value)


def _is_all_of(outer: Place, moves: list[Place]) -> bool:
    return moves[0] is outer or len(moves) == len(moves[0].block)


def _replacing(span: Span, text: str) -> Step:
    return Step(span, Level.STATEMENT, lambda inner: text)


def _pairs(node: ast.stmt) -> list[tuple[ast.expr, ast.expr]]:
    """Each target with its value, where the statement can be split into one for each."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(target), [value])):
            return [(target, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            is_plain = all(isinstance(each, ast.Name) for each in values)
            return list(zip(targets, values, strict=True)) if is_plain else []
        case ast.Assign(targets, value) if len(targets) == 1 or isinstance(value, ast.Name):
            return [(target, value) for target in targets]
    return []


def _assign(target: str | cst.Subscript, value: cst.BaseExpression) -> cst.BaseStatement:
    value = value if stands_alone(code_of(value)) else with_parentheses(value)
    left = cst.Name(target) if isinstance(target, str) else target
    return cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(left)], value)])
