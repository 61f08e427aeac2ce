"""`Variable(x)`, which has been a way to write `x.detach()` since PyTorch 0.4."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.calls import Context
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import EXITS
from torchmend_codemods.analysis.handlers import is_caught
from torchmend_codemods.analysis.ir import Kind, Op, definitions, identity, key, uses
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.sites import only_user
from torchmend_codemods.analysis.values import Is, classes_in
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, Guard, KeepImport, Remove, Replace
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import obstacles, reports
from torchmend_codemods.planning.fresh_tensors import is_fresh
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule

_BOOLEANS = torch_ops.COMPARISONS | {"test", "requires_grad", "training"}
_MENTION = re.compile(r"Variable(?:\s*\(| as )")


def offsets(text: str) -> Iterator[int]:
    return (match.start() for match in _MENTION.finditer(text) if "torch" in text)


def find(facts: Facts) -> Iterator[Finding]:
    module, symbols = facts.module, facts.program.symbols
    is_renamed = "Variable as " in module.text
    for function in module.functions() if is_renamed else module.functions_at(offsets(module.text)):
        for op in function.body.ops:
            if op.kind is Kind.CALL and (is_renamed or op.args[0].name.endswith("Variable")):
                is_spelled = function.body.at.get(op.node) is op  # And not handed to `map`.
                if is_spelled and re.fullmatch(r"torch\..*\.Variable", symbols.callee(op)):
                    yield _finding(facts, op)


def _finding(facts: Facts, call: Op) -> Finding:
    node, flags = call.node, {each.arg: each.value for each in call.node.keywords}
    message, obstacle = f"{quote(facts.source, node.func)} only detaches", None
    edits: list[Edit] = []
    is_plain = len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
    if (
        not is_plain
        or not flags.keys() <= {"requires_grad", "volatile"}
        or call.args[1].literal is None
    ):
        obstacle = Obstacle(Cause.NO_EQUIVALENT, "it is not given just a tensor and its flags")
    elif facts.analysis.patches.may_intercept(call):
        obstacle = Obstacle(Cause.NO_EQUIVALENT, "the project may put its own wrapper in its place")
    elif is_caught(call, "TypeError", "RuntimeError"):
        obstacle = Obstacle(Cause.NO_EQUIVALENT, "the code catches what it raises for no tensor")
    elif _is_subclass(facts, call):
        obstacle = Obstacle(Cause.NO_EQUIVALENT, "it also turns a subclass into a plain tensor")
    elif _may_be_none(facts, call):
        obstacle = Obstacle(Cause.NO_EQUIVALENT, "it also turns None into an empty tensor")
    elif "requires_grad" in flags and obstacles.may_run_in(
        facts, call.function, Context.FUNCTIONAL
    ):
        obstacle = Obstacle(Cause.NO_EQUIVALENT, "torch.func refuses requires_grad_()")
    else:
        edits.append(_unwrapped(facts, call, flags.get("requires_grad")))
        edits += _without_idle_pairs(facts, call)
        edits += facts.once(_kept_imports)
        if not _is_needless(facts, call) and obstacles.may_run_in(
            facts, call.function, Context.TRACED
        ):
            obstacle = Obstacle(Cause.TRANSFORMED, "torch.jit.trace would record only `detach()`")
    volatile = call.keywords.get("volatile")
    if (
        volatile
        and volatile.literal is not False
        and not facts.program.operations.is_grad_off(call)
    ):
        message = "`volatile` is ignored, so this builds a graph"
        guards = _guards(facts, call) if volatile.literal is True else []
        detail = (
            "no_grad takes its place" if guards else "choose where no_grad should take its place"
        )
        obstacle = obstacle or Obstacle(Cause.VOLATILE, detail, fatal=not guards)
        edits += guards
    return reports.finding(
        facts, node, call.statement, message, obstacle, reports.fix(edits, obstacle)
    )


def _is_subclass(facts: Facts, call: Op) -> bool:
    program, tensor = facts.program, call.args[1]
    if program.features.has(Feature.TENSOR_SUBCLASSES) and not is_fresh(facts, tensor, call):
        return True
    classes = classes_in(program.local_value(tensor))
    is_cast = any(op.method == "as_subclass" for op in definitions(tensor))
    return is_cast or any(map(program.classes.is_tensor, classes))


def _may_be_none(facts: Facts, call: Op) -> bool:
    """Whether the code shows that, and the function never branches on it."""
    program, name, tensor = facts.program, names.name_of(call.args[1]), call.args[1]
    tests = call.function.body.named.get("test", ())
    branching = (
        op for op in tests if op.statement is call.statement or hasattr(op.statement, "test")
    )
    tested = (each for op in branching for each in op.args)
    if any(key(each) == key(tensor) for each in tested):
        return False
    if tensor.kind is Kind.ATTRIBUTE and not program.classes.class_of_self(tensor.args[0]):
        classes = classes_in(program.known(tensor.args[0]))
        fields = (each for cls in classes for each in program.classes.member(cls, name))
        if any(identity(each).literal is None for each in fields):
            return True
        optional = re.compile(rf"namedtuple\([^=]*\b{re.escape(name)}\b[^=]*defaults=[^)]*None")
        if any(optional.search(file.text) for file in program.project.mentioning("namedtuple")):
            return True
    if Is.GRADIENT in program.local_value(tensor) or (
        identity(tensor).method == "get" and len(identity(tensor).inputs) == 2
    ):
        return True
    if tensor.kind is Kind.ATTRIBUTE:  # Many a field is None only until its first use.
        given = (op for op in program.earlier_names(tensor) if op.kind is Kind.PARAMETER)
        return any(Is.NONE in program.value(op) for op in given)
    return Is.NONE in program.value(tensor)


def _kept_imports(facts: Facts) -> list[KeepImport]:
    return [KeepImport(name) for name in _exported(facts)]


def _exported(facts: Facts) -> Iterator[str]:
    """The names of the wrapper that other files take from this one."""
    module, symbols = facts.module, facts.program.symbols
    for name in ("Variable", "autograd"):
        if name in module.top.body.bindings:
            for file in symbols.importers(module, name):
                stars = file.top.body.bindings.get("*", ())
                sources = [op.name for op in (*stars, *file.top.body.bindings.get(name, ()))]
                is_relayed = bool(stars) and name not in file.top.body.bindings
                if is_relayed or any(
                    module.stem in source.split(".") or source.startswith(".") for source in sources
                ):
                    yield name
            if _is_read_off_a_module(facts, name):
                yield name


def _is_read_off_a_module(facts: Facts, name: str) -> bool:
    """Whether a file reads `x.Variable`, where x may be this module, or may ask `getattr` to."""
    program, member = facts.program, re.compile(rf"(?<!torch)(?<!autograd)\.{name}\b")
    for file in program.project.mentioning(name):
        is_quoted = f'"{name}"' in file.text or f"'{name}'" in file.text
        if is_quoted and (file.has("getattr(") or facts.module.has("getattr(")):
            return True
        for op in file.named(name, (match.start() for match in member.finditer(file.text))):
            if op.kind is Kind.ATTRIBUTE:
                owner = program.local_value(op.args[0])
                if Is.UNKNOWN in owner or any(isinstance(atom, Module) for atom in owner):
                    return True
    return False


def _is_needless(facts: Facts, call: Op) -> bool:
    """Whether the tensor needs no `detach()`. A view does, if it is kept, watched or a leaf."""
    flag = call.keywords.get("requires_grad")
    as_leaf = bool(flag and flag.literal is not False) or facts.program.features.has(Feature.FLAGS)
    is_kept = any(user.kind in (Kind.STORE_ATTRIBUTE, *EXITS) for user, _ in uses(call))
    # A write rebuilds the graph of a view, which drops its hooks.
    is_watched = facts.program.features.has(Feature.GRADIENT_HOOKS, Feature.ASKED_GRADIENTS)
    return is_fresh(facts, call.args[1], call, as_leaf or is_kept or is_watched)


def _unwrapped(facts: Facts, call: Op, flag: ast.expr | None) -> Replace:
    literal = getattr(flag, "value", ...) if flag else False
    template = "{0}" if _is_needless(facts, call) else "{0}.detach()"
    tensor, whole = facts.span(call.node.args[0]), facts.span(call.node)
    if literal is True:
        return Replace(whole, template + ".requires_grad_()", (tensor,))
    if flag and literal is not False:
        given = "{1}" if _is_boolean(facts, call.keywords["requires_grad"]) else "bool({1})"
        return Replace(whole, f"{template}.requires_grad_({given})", (tensor, facts.span(flag)))
    if (user := only_user(call)) and user.method == "detach":
        whole = facts.span(user.node)
    return Replace(whole, template, (tensor,))


def _is_boolean(facts: Facts, flag: Op) -> bool:
    """The wrapper takes 0 and 1 too, and `requires_grad_` does not."""
    found = definitions(flag)
    for op in found:
        if op.kind is Kind.PARAMETER:
            given = [*facts.program.graph.arguments(op), op.function.defaults.get(op.name)]
            if not any(given):
                return False
            found += [e for each in given if each for e in definitions(each) if e not in found]
        elif op.name == "requires_grad" and facts.program.classes.class_of_self(op.args[0]):
            found += [each for each in facts.program.earlier_names(op) if each not in found]
        elif type(op.literal) is not bool and op.name not in _BOOLEANS:
            return False
    return True


def _without_idle_pairs(facts: Facts, call: Op) -> list[Edit]:
    """Take out of the statement what would become `x = x`."""
    statement = call.statement
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return []
    sides = statement.targets[0], statement.value
    is_tuple = all(isinstance(side, ast.Tuple) for side in sides)
    targets, values = (vars(side)["elts"] if is_tuple else [side] for side in sides)
    if len(set(map(ast.unparse, targets))) != len(values) or len(targets) != len(values):
        return []
    if any(isinstance(each, ast.Starred) for each in (*targets, *values)):
        return []
    kept = [pair for pair in zip(targets, values, strict=True) if not _is_idle(facts, call, *pair)]
    if not kept:
        return [Remove(facts.span(statement))]
    if len(kept) == len(targets) or statement.lineno != statement.end_lineno:
        return []
    template = ", ".join(f"{{{number}}}" for number in range(len(kept)))
    return [
        Replace(facts.span(side), template, tuple(map(facts.span, parts)))
        for side, parts in zip(sides, zip(*kept, strict=True), strict=True)
    ]


def _is_idle(facts: Facts, call: Op, target: ast.expr, value: ast.expr) -> bool:
    match target, value:
        case ast.Name(name), ast.Call(wrapper, [ast.Name(wrapped)], flags) if name == wrapped:
            own = call.function.body.at[value]
            return (
                ast.dump(wrapper) == ast.dump(call.node.func)
                and all(_has_no_effect(flag) for flag in flags)
                and _is_needless(facts, own)
            )
    return False


def _has_no_effect(flag: ast.keyword) -> bool:
    match flag:
        case ast.keyword("volatile", ast.Constant()):
            return True
    return ast.unparse(flag) == "requires_grad=False"


def _guards(facts: Facts, call: Op) -> list[Edit]:
    """Guard the statements of its block that compute with it; none if it gets further than that."""
    body, gradients = call.function.body, facts.analysis.gradients
    outer = body.outer.get(call.statement) or call.function.node
    suite = next(
        (s for _, s in ast.iter_fields(outer) if isinstance(s, list) and call.statement in s), []
    )
    found, used = [call], set()
    for op in found:
        for user in op.users:
            statement = user.statement
            while statement is not None and statement not in suite:
                statement = body.outer.get(statement)
            if gradients.is_backward(user):
                return []
            if (
                user.kind is Kind.CALL
                and statement is not None
                and not facts.program.operation(user)
            ):
                used.add(suite.index(statement))
            found += [each for each in gradients.step(user, op)[1] if each not in found]
    is_removed = any(isinstance(edit, Remove) for edit in _without_idle_pairs(facts, call))
    first = suite.index(call.statement) + is_removed if used else 0
    statements = suite[first : max(used, default=-1) + 1]
    leaves = any(
        isinstance(n, (ast.Yield, ast.YieldFrom, ast.Await))
        for s in statements
        for n in ast.walk(s)
    )
    differentiates = any(
        gradients.is_backward(op) and op.statement in statements for op in body.ops
    )
    return (
        []
        if leaves or differentiates
        else [Guard(facts.span(each), "no_grad") for each in statements]
    )


RULE = Rule(
    name="variable-wrapper",
    summary="Remove `Variable(...)`, and replace `volatile=True` with `torch.no_grad()`",
    why="""Tensors and variables are one type. The wrapper still detaches, so `detach()` stays
    unless the value was just made, without a graph. `volatile=True` is ignored, so that an
    evaluation builds a graph.""",
    before="""
    import torch
    from torch.autograd import Variable

    def start(state):
        weights = Variable(torch.randn(3), requires_grad=True)
        return weights, Variable(torch.zeros(3)), Variable(state)
    """,
    after="""
    import torch

    def start(state):
        weights = torch.randn(3).requires_grad_()
        return weights, torch.zeros(3), state.detach()
    """,
    held_back="""With `volatile=True`: the fix puts the calls that follow under `no_grad`, and is
    `unsafe`. It is `manual` where the flag is computed, or the variable leaves its block. The
    wrapper also stays where it may be given None or a tensor subclass, or its error is caught.
    Under `torch.jit.trace`, a fix that needs `detach()` is `unsafe`.""",
    find=find,
    offsets=offsets,
)
