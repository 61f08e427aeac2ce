"""The edits for a `.data` that is read: alone, or as an operand of a write."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import EXITS
from torchmend_codemods.analysis.ir import Kind, Op, members, uses
from torchmend_codemods.analysis.places import overlap
from torchmend_codemods.analysis.scalars import Rank
from torchmend_codemods.analysis.sites import Form, Site, only_user
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import NUMBER, TENSORS, is_only, is_open
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, Read
from torchmend_codemods.planning import assignments, obstacles
from torchmend_codemods.planning.wording import place, quote

_TENSOR_CLASS = re.compile(r"torch\.(cuda\.)?\w*Tensor")
_ALTERING = torch_ops.RESHAPES | torch_ops.FLAG_SETTERS
_TENSOR_KEYWORDS = torch_ops.words("input other end src source mask index tensor1 tensor2 out")
# How many of an operation's last operands can always be tensors.
_LAST_TENSORS = {
    **dict.fromkeys(("copy", "add", "sub", "mul", "div", "pow", "max", "min", "index_copy"), 1),
    "set": 1,
    "einsum": 3,
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "maximum", "minimum", "index_add"), 1),
    **dict.fromkeys(("type_as", "view_as", "expand_as", "reshape_as", "to", "index_select"), 1),
    **dict.fromkeys(
        ("addcmul", "addcdiv", "addmm", "lerp", "where", "linear", "masked_scatter"), 2
    ),
}
_HOLDING = (Kind.COLLECT, Kind.STORE_ITEM, Kind.ITEM, Kind.ELEMENT, Kind.UNPACK)


class Plan(NamedTuple):
    edits: list[Edit]
    obstacle: Obstacle | None


def read(facts: Facts, site: Site) -> Plan:
    """`x.detach()`, or plain `x` where that gives the same."""
    is_dropped = needs_no_alias(facts, site)
    found = [obstacles.of_receiver(facts, site), _of_transforms(facts, site, is_dropped)]
    if site.form is Form.WRITE:
        found.append(obstacles.of_write(facts, site))
    is_detached = is_dropped and "detach" in (site.receiver.method, site.op.users[0].name)
    if not is_dropped or is_detached:
        found.append(obstacles.of_alias(facts, site) or _of_saved_gradient(facts, site))
    return Plan([Read(facts.span(site.node), not is_dropped)], obstacles.weigh(facts, site, found))


def operands(facts: Facts, head: Site, in_block: bool) -> Plan:
    """The other reads and writes of a statement. `in_block`: they run with autograd off."""
    edits: list[Edit] = []
    found = []
    for site in head.operands:
        if site.form is Form.ASSIGNMENT:
            continue
        # These would change the tensor itself, where they changed a temporary alias.
        is_altered = any(step.method in _ALTERING for step in site.steps)
        if (
            in_block
            and not is_altered
            and not (site.form is Form.WRITE and assignments.may_resize_out(facts, site))
            and _is_only_computed_with(facts, site.op)
            and not _meets_autocast(facts, site)
            and not _picks_kernel(facts, site)
            and not _may_be_told_apart(facts, site)
        ):
            own = [obstacles.of_receiver(facts, site)]
            own += [obstacles.of_write(facts, site)] if site.form is Form.WRITE else []
            plan = Plan([Read(facts.span(site.node), False)], obstacles.weigh(facts, site, own))
        else:
            plan = read(facts, site)
        edits += plan.edits
        found.append(plan.obstacle)
    return Plan(edits, next(filter(None, found), None))


def _may_be_told_apart(facts: Facts, site: Site) -> bool:
    """Whether the next step may run other code of the project on `x` than on `x.data`."""
    analysis, user = facts.analysis, only_user(site.op)
    return (
        analysis.lookalikes.tell_apart(site.op)
        or bool(user and analysis.patches.may_intercept(user))
        or analysis.handlers.catch_none(site.op)
    )


def _is_only_computed_with(facts: Facts, alias: Op) -> bool:
    """Whether only torch's own operations get the tensor. Other code may see its class or tags."""
    program = facts.program
    for use, used in uses(alias):
        user = next(use.calls(), use) if use.kind is Kind.ATTRIBUTE else use
        operation = program.operation(user)
        if facts.analysis.patches.may_intercept(user):
            return False
        if operation and operation.name in torch_ops.FOR_DETACHED:
            return False
        if operation and _may_take_number(operation, user, used) and _may_require_grad(facts, used):
            return False
        is_held = user.kind in (Kind.COLLECT, Kind.ELEMENT, Kind.ITEM) and not operation
        if is_held or (operation and used in operation.aliased):
            if not _is_only_computed_with(facts, user):
                return False
        elif not operation and not _only_reads(facts, user):
            return False
    return True


def _may_take_number(operation: Operation, call: Op, operand: Op) -> bool:
    """Whether torch may want a number there. It takes a tensor only if that needs no gradient."""
    if call.kind is not Kind.CALL or operand is operation.subject or operand.kind is Kind.COLLECT:
        return False
    if any(operation.keywords.get(name) is operand for name in _TENSOR_KEYWORDS):
        return False
    count = _LAST_TENSORS.get(operation.plain_name, 0)
    return not count or operand not in operation.operands[-count:]


def _may_require_grad(facts: Facts, alias: Op) -> bool:
    """Whether it would, or its view would, without `.data`."""
    while alias.name != "data" and (operation := facts.program.operation(alias)):
        if not operation.aliased:
            break
        alias = operation.aliased[0]
    return alias.name != "data" or facts.analysis.gradients.is_tracked(alias.args[0])


def _only_reads(facts: Facts, user: Op) -> bool:
    """Whether it is a store of the values, a test, or a read of a number or a shape."""
    return (
        user.kind in (Kind.STORE_ITEM, Kind.STORE_ATTRIBUTE)
        or user.name in torch_ops.METADATA
        or facts.program.symbols.callee(user) in ("int", "float", "bool", "abs", "sum")
        or _tests_kind(facts, user)
    )


def _picks_kernel(facts: Facts, site: Site) -> bool:
    """Whether an operation asks the tensor, even under `no_grad`, if it requires grad."""
    user = only_user(site.top)
    operation = facts.program.operation(user) if user else None
    if operation is None or operation.name not in torch_ops.FOLDING:
        return bool(operation and operation.name == "lstsq")
    others = (each for each in operation.operands[:2] if each is not site.top)
    return not all(map(facts.analysis.purity.is_matrix, others))


def _meets_autocast(facts: Facts, site: Site) -> bool:
    """Whether the tensor may enter an operation whose cast of it autocast would cache."""
    if not facts.program.features.has(Feature.AUTOCAST):
        return False
    user = only_user(site.op)
    operation = facts.program.operation(user) if user else None
    if operation is None:
        return bool(user and user.kind is Kind.CALL)
    return "e" not in operation.letters and "s" in operation.letters and not operation.aliases


def needs_no_alias(facts: Facts, site: Site) -> bool:
    """Whether the expression gives the same with `x` in place of `x.data`."""
    user = only_user(site.op)
    if site.form is not Form.READ:
        return False
    if site.receiver.method == "detach" or site.receiver.name == "data":
        return site.receiver not in site.op.function.body.variables
    return bool(user and _ignores_graph(facts, site, user) and not _may_be_told_apart(facts, site))


def _ignores_graph(facts: Facts, site: Site, user: Op) -> bool:
    program = facts.program
    if _tests_kind(facts, user):
        return True
    if user.kind is Kind.ATTRIBUTE:
        return user.name in torch_ops.METADATA
    operation = program.operation(user)
    if operation is None:
        return program.symbols.callee(user) == "len"
    name = operation.name
    if (
        name in torch_ops.METADATA
        or name == "detach"
        or (name == "type" and len(operation.inputs) == 1)
    ):
        return True
    if name in torch_ops.LIKE | torch_ops.NEW:
        return operation.subject is site.op
    if (
        name in ("view_as", "expand_as", "type_as", "reshape_as")
        and operation.subject is not site.op
    ):
        return True
    if operation.aliases or operation.written or operation.letters == torch_ops.COLLECTIVE:
        return False
    if user.kind is Kind.OPERATOR and not all(_is_numeric(facts, each) for each in user.args):
        return False  # The other operand may take over, and ask for an array.
    is_detached = name == "clone" and (only_user(user) or user).method == "detach"
    is_constant = name in torch_ops.COMPARISONS or name in ("argmax", "argmin", "equal")
    return is_detached or is_constant


def _is_numeric(facts: Facts, op: Op) -> bool:
    value = facts.program.known(op)
    is_named = is_open(value) and facts.analysis.gradients.is_tensor(op)
    return is_named or is_only(value, TENSORS | NUMBER) or op.kind is Kind.CONSTANT


def _tests_kind(facts: Facts, user: Op) -> bool:
    """Whether it tests for None or one of torch's tensor types. A subclass could tell the two."""
    match user.node:
        case ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return True
    symbols = facts.program.symbols
    if symbols.callee(user) == "isinstance" and len(user.args) == 3:
        return bool(_TENSOR_CLASS.fullmatch(symbols.dotted(user.args[2])))
    return symbols.callee(user) == "torch.is_tensor"


def later_scalar_indexes(facts: Facts, site: Site) -> list[Op]:
    """Each `total[0]` on what may be a scalar, where `total` is the read or a sum with it."""
    if (seen := facts.observed(site)) and seen.has_dims:
        return []
    values, found = {site.op}, set()
    pending = [site.op]
    for value in pending:
        for user, used in uses(value):
            if user.kind is Kind.OPERATOR and user not in values:
                values.add(user)
                pending.append(user)
            elif _is_first_item(user, used) and user.node.value is not site.node:
                found.add(user)
    return sorted((op for op in found if _may_be_scalar(facts, op)), key=lambda op: op.index)


def _is_first_item(user: Op, used: Op) -> bool:
    match user.node:
        case ast.Subscript(_, ast.Constant(0), ast.Load()):
            return user.kind is Kind.ITEM and user.args[0] is used
    return False


def _may_be_scalar(facts: Facts, item: Op) -> bool:
    ranks = facts.analysis.scalars.ranks(item.args[0])
    is_likely = Rank.SCALAR in ranks or names.suggests_scalar(getattr(item.node.value, "id", ""))
    return is_likely and Rank.HIGHER not in ranks


def _of_saved_gradient(facts: Facts, site: Site) -> Obstacle | None:
    """A graph that saves the gradient. Any backward pass, optimizer or clipping may write it."""
    analysis = facts.analysis
    if not any(each.is_gradient for each in analysis.places.named(site.op)):
        return None
    aliases, seen = [site.op], {site.op}
    for alias in aliases:
        for use, used in uses(alias):
            user = next(use.calls(), use) if use.kind is Kind.ATTRIBUTE else use
            saves = {
                stash
                for saved, stash in analysis.effects.saves(user)
                if saved and overlap([saved], analysis.places.named(used))
            }
            if any(_outlasts_a_call(facts, user, stash) for stash in saves):
                name = quote(facts.source, site.node.value)
                detail = f"{place(user)} saves {name}, which may change before the backward pass"
                return Obstacle(Cause.SAVED_READ, detail)
            onward = [each for each in _holders(facts, user, used) if each not in seen]
            seen.update(onward)
            aliases += onward
    return None


def _holders(facts: Facts, user: Op, alias: Op) -> list[Op]:
    """Where an alias turns up after this use."""
    graph = facts.program.graph
    if user.kind in EXITS:
        return [call.op for call in graph.callers(user.function, False).calls]
    if user.kind is Kind.STORE_ATTRIBUTE:
        is_kept = user.args[1] is alias and user.name not in ("data", "grad")
        return graph.readers(user) if is_kept else []
    operation = facts.program.operation(user)
    is_held = alias in operation.aliased if operation else user.kind in _HOLDING
    return [user] if is_held else []


def _outlasts_a_call(facts: Facts, saver: Op, stash: Op | None) -> bool:
    """Whether anything but torch's pure operations runs while the graph is alive."""
    effects, program = facts.analysis.effects, facts.program
    if list(effects.leaves(saver, stash)):
        return True
    for window in effects.windows(saver, stash):
        for op in members(saver.function, window.during):
            operation = program.operation(op)
            is_unseen = op.kind is Kind.CALL and (not operation or op.method == "backward")
            if is_unseen or effects.targets(op):
                return True
    return False


def _of_transforms(facts: Facts, site: Site, is_dropped: bool) -> Obstacle | None:
    user = only_user(site.op)
    if is_dropped and user and not _is_size(user):
        if (user.method or user.name) in torch_ops.METADATA:
            return None
    return obstacles.of_transforms(facts, site)


def _is_size(user: Op) -> bool:
    return (user.method or user.name) in ("size", "shape", "numel", "nelement")
