"""What callers pass, without asking what everything else in their functions is."""

from __future__ import annotations

from torchmend_codemods.analysis.ir import Kind, Op, definitions
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import UNKNOWN, Atom, Value, is_open


def arguments(program: Program, parameter: Op) -> list[Op | None]:
    """All that the parameter may be given, defaults included. None is something unseen."""
    graph, function = program.graph, parameter.function
    given = graph.arguments(parameter)
    if not given or not all(given):
        return given
    # Only now is it worth following the function through fields and results.
    callers, default = graph.callers(function), function.defaults.get(parameter.name)
    is_left_out = default and any(call.argument(parameter) is None for call in callers.calls)
    is_loaded = not function.owner and graph.reflection.may_be_loaded(function.name)
    unseen = [None] * bool(callers.is_lost or callers.unreadable or is_loaded)
    return [*graph.arguments(parameter, True), *[default] * bool(is_left_out), *unseen]


def passed(program: Program, op: Op) -> Value:
    """What the value is, following a parameter that is handed on unchanged."""
    found: set[Atom] = set()
    pending = definitions(op)
    for each in pending:
        value = program.local_value(each)
        given = arguments(program, each) if each.kind is Kind.PARAMETER and is_open(value) else []
        found |= value - UNKNOWN if given and all(given) else value
        earlier = (source for argument in filter(None, given) for source in definitions(argument))
        pending += [source for source in earlier if source not in pending]
    return frozenset(found)
