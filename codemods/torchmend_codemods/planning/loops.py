"""Which placeholders become a list, and what holds the others back."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, after, identity, key, outward
from torchmend_codemods.analysis.loops.aliases import Does
from torchmend_codemods.analysis.loops.allocations import is_integer
from torchmend_codemods.analysis.loops.backprop import RANDOM
from torchmend_codemods.analysis.loops.fills import LOOPS, Fill, Slot, Write, is_tensor
from torchmend_codemods.analysis.loops.order import jumps
from torchmend_codemods.analysis.torch_ops import words
from torchmend_codemods.analysis.values import Layer, leaves
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, Stack
from torchmend_codemods.findings import Fix, Safety
from torchmend_codemods.planning import stacks
from torchmend_codemods.planning.guards import Guards
from torchmend_codemods.planning.stacks import Form, Plan
from torchmend_codemods.planning.wording import place, quote

_PICKING = (Kind.ITEM, Kind.ELEMENT)
_SINGULAR = words("sqrt rsqrt log log2 log10 log1p acos asin acosh atanh reciprocal std")
_NAMESPACES = ("locals", "vars", "globals")
_BARE = (
    "each value has its slot's shape, dtype and device and is not changed later, and the loop runs"
)


def obstacle(facts: Facts, fill: Fill) -> Obstacle | None:
    loops, name = facts.analysis.loops, f"`{fill.name}`"
    at, first = fill.function.body.at, fill.looped[0].slot
    if fill.whole_uses:
        line = min(each.lineno for each in fill.whole_uses)
        return Obstacle(Cause.USED_WHOLE, f"line {line} uses {name} before it is full")
    for op in fill.ops:
        callee = facts.program.symbols.callee(op)
        if callee in ("eval", "exec") or (callee in _NAMESPACES and not op.args[1:]):
            return Obstacle(Cause.USED_WHOLE, f"`{callee}` may reach {name} before it is full")
    if way_out := _way_out(facts, fill):
        return Obstacle(Cause.USED_WHOLE, f"line {way_out.lineno} may leave {name} half full")
    bound = fill.function.body.bindings.get(fill.name, ())
    is_rebound = fill.name in facts.module.declared["nonlocal"]
    if is_rebound or any(any(facts.program.symbols.loads(op)) for op in bound):
        if loops.aliases.runs_other_code(fill.ops):
            return Obstacle(Cause.USED_WHOLE, f"another function can read {name} before it is full")
    order = loops.orders.of(fill)
    if order is None and (first.indices[1:] or first.is_chunk):
        detail = f"nothing shows that {quote(facts.source, first.node)} covers {name} in order"
        return Obstacle(Cause.UNEVEN_SLOTS, detail)
    for slot in (*(write.slot for write in fill.writes), *fill.reads):
        is_alike = slot.dim == first.dim and len(slot.indices) == len(first.indices)
        is_whole = slot is first or is_integer(facts.program, at[slot.indices[0]])
        is_whole = is_whole and not loops.evidence.may_be_flag(at[slot.indices[0]])
        if not is_alike or not is_whole or not _keeps_index(fill, slot):
            detail = f"{quote(facts.source, slot.node)} is not a plain use of one slot"
            return Obstacle(Cause.UNEVEN_SLOTS, detail)
        if _may_switch_mode(facts, fill, slot):
            detail = (
                f"{quote(facts.source, slot.node)} may run in another context than a `stack` would"
            )
            return Obstacle(Cause.GRAD_MODE, detail)
    values = [write.value for write in fill.writes]
    if not all(is_tensor(facts.program, v) and not loops.evidence.may_be_number(v) for v in values):
        return Obstacle(Cause.UNEVEN_SLOTS, f"some slots of {name} are given plain numbers")
    if any(map(loops.evidence.may_be_empty_sum, values)):
        return Obstacle(Cause.UNEVEN_SLOTS, f"an empty `sum` gives a slot of {name} a plain number")
    for slot in fill.reads:
        if user := _asks_for_graph(fill, at[slot.node]):
            detail = f"line {user.line} needs the graph that all slots of {name} share"
            return Obstacle(Cause.SLOT_ALIAS, detail)
        if user := _tells_view_from_value(facts, fill, at[slot.node], order is not None):
            detail = f"line {user.line} may change or keep {quote(facts.source, slot.node)}"
            return Obstacle(Cause.SLOT_ALIAS, detail)
    if _may_drop_a_graph(facts, fill):
        detail = f"a value of {name} that goes unused would get no gradient, in place of zeros"
        return Obstacle(Cause.UNEVEN_SLOTS, detail)
    for write in fill.writes:
        if user := _needs_own_gradient(facts, fill, write):
            detail = f"{place(user)} may change, view or keep a gradient that `stack` would share"
            return Obstacle(Cause.SHARED_GRADIENT, detail)
    if fill.reads and _draws_by_strides(facts, fill):
        detail = f"random numbers fall in the order of a slot's strides, and {name} may be permuted"
        return Obstacle(Cause.SLOT_ALIAS, detail)
    if loops.evidence.is_traced(fill.function):
        return Obstacle(Cause.TRACED_LOOP, "`jit.trace` would fix the number of slots")
    return None


def _draws_by_strides(facts: Facts, fill: Fill) -> bool:
    program, helpers = facts.program, facts.analysis.loops.sizes.helpers(fill.ops)
    calls = (
        op
        for op in (*fill.ops, *(op for f in helpers for op in f.body.ops))
        if op.kind is Kind.CALL
    )
    called = (op.args[0] for op in calls)
    spelled = (
        name
        for op in called
        for name in (
            op.name,
            *(a.name for a in leaves(program.local_value(op)) if isinstance(a, Layer)),
        )
    )
    if not any(map(RANDOM.search, spelled)):
        return False
    guards = Guards(facts, fill)
    return guards.permutes and guards.keeps_placeholder_layout and len(guards.slot_axes or "..") > 1


def _needs_own_gradient(facts: Facts, fill: Fill, write: Write) -> Op | None:
    value = identity(write.value)
    for holder in (value, identity(value.args[0])) if value.kind in _PICKING else (value,):
        for asker in facts.analysis.views.askers(holder):
            if asker.function is not fill.function or asker.index not in fill.region:
                return asker
    reads = (op for op in fill.function.body.ops if key(op) == key(value) for _ in op.users)
    loops = fill.loops_around(write.statement)
    is_repeated = bool(loops) and write.statement in loops[-1].body
    is_single = not is_repeated and not fill.reads and len(list(reads)) == 1
    return facts.analysis.loops.backprop.needs_own_gradient(write.value, is_single)


def _may_drop_a_graph(facts: Facts, fill: Fill) -> bool:
    """Whether a list may leave out of the loss the only value that some parameter feeds.

    The placeholder gave that one a gradient of zeros, on which an optimizer still decays it.
    """
    loops, orders = facts.analysis.loops, facts.analysis.loops.orders
    is_stored_once = orders.of(fill) or (orders.run(fill) and not fill.reads)
    keeps_all = is_stored_once or orders.has_distinct_slots(fill)
    if keeps_all and not _has_other_outlet(facts, fill):
        return False
    feeders = {loops.evidence.feeders(fill, write.value) for write in fill.writes}
    return None in feeders or len(feeders) > 1 or (not keeps_all and _may_be_singular(facts, fill))


def _may_be_singular(facts: Facts, fill: Fill) -> bool:
    """Whether a derivative may be infinite, so that an overwritten value's zeros became NaN."""
    helpers = facts.analysis.loops.sizes.helpers(fill.ops)
    for op in (*fill.ops, *(op for each in helpers for op in each.body.ops)):
        operation = facts.program.operation(op)
        name, last = (operation.plain_name, operation.inputs[1:2]) if operation else ("", ())
        if name == "pow" and any(type(each.literal) is not int for each in last):
            return True
        if name in _SINGULAR or (
            name == "div" and any(map(facts.analysis.gradients.is_graph, last))
        ):
            return True
    return False


def _has_other_outlet(facts: Facts, fill: Fill) -> bool:
    """Whether the graph of a slot that is read can reach a loss, other than by the whole tensor."""
    stores = {write.op for write in fill.writes}
    carriers = [fill.function.body.at[slot.node] for slot in fill.reads]
    for op in carriers:
        for user in (each for each in op.users if each not in stores):
            sinks, onward = facts.analysis.gradients.step(user, op)
            if sinks:
                return True
            carriers += [each for each in onward if each not in carriers]
    return False


def _way_out(facts: Facts, fill: Fill) -> ast.stmt | None:
    """What may skip the `stack`, and still go on to use the tensor."""
    for outer in outward(fill.function, fill.statements[0]):
        items = (fill.function.body.at[each.context_expr] for each in getattr(outer, "items", ()))
        callees = (facts.program.symbols.callee(op) for op in items)
        if hasattr(outer, "handlers") or any(not c.startswith(("torch.", "open")) for c in callees):
            inside = {node for each in getattr(outer, "body", ()) for node in ast.walk(each)}
            mentions = (
                n for n in ast.walk(fill.function.node) if getattr(n, "id", "") == fill.name
            )
            if not inside.issuperset(mentions):
                return outer
    return next(jumps(fill.statements), None)


def _may_switch_mode(facts: Facts, fill: Fill, slot: Slot) -> bool:
    """Whether it may run in another grad mode than the allocation."""
    program = facts.program
    managers = fill.function.body.at[slot.node].contexts[len(fill.made.contexts) :]
    inert = ("autocast", "record_function")
    return (
        not all(each and program.symbols.callee(each).endswith(inert) for each in managers)
        or any(each.name.endswith("set_grad_enabled") for each in fill.ops)
        or any(map(program.operations.switches, facts.analysis.loops.sizes.helpers(fill.ops)))
        or not program.switching_calls.isdisjoint(fill.ops)
    )


def _keeps_index(fill: Fill, slot: Slot) -> bool:
    """Whether its statement leaves its index alone."""
    statement = fill.function.body.at[slot.node].statement
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    stored = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    is_read = slot in fill.reads
    return is_read or not any(getattr(node, "id", "") in stored for node in ast.walk(slot.node))


def _tells_view_from_value(facts: Facts, fill: Fill, read: Op, is_final: bool) -> Op | None:
    """A use of a slot that needs it to be a view of the placeholder."""
    stale = 0
    for write in () if is_final else fill.writes:
        stale |= after(write.op, read.bit) & ~read.bit if after(read) & write.op.bit else 0
    for user, does in facts.analysis.loops.aliases.follow(read):
        is_carried = user.kind is Kind.PHI and isinstance(user.node, LOOPS) and not is_final
        is_late = user.index not in fill.region and does is not Does.ALIAS
        if does not in (Does.READ, Does.ALIAS) or is_carried or is_late or stale & user.bit:
            return user
    return None


def _asks_for_graph(fill: Fill, read: Op) -> Op | None:
    """One write gives every slot of a placeholder a graph, but only one item of a list."""
    derived = [read]
    for op in derived:
        derived += [user for user in op.users if user.index in fill.region and user not in derived]
    return next((op for op in derived if op.name in ("requires_grad", "grad_fn", "backward")), None)


def is_repair(facts: Facts, fill: Fill) -> bool:
    """Whether a slot is saved for the backward pass, or goes to a call that is likely to do so."""
    calls = (user for user in _slot_users(facts, fill) if user.kind is Kind.CALL)
    return _saves_slot(facts, fill) or not all(map(facts.program.operation, calls))


def _saves_slot(facts: Facts, fill: Fill) -> bool:
    saves = (
        save for user in _slot_users(facts, fill) for save in facts.analysis.effects.saves(user)
    )
    return any(save.place and save.place.root is fill.made for save in saves)


def _slot_users(facts: Facts, fill: Fill) -> Iterator[Op]:
    reads = (fill.function.body.at[slot.node] for slot in fill.reads)
    return (user for op in reads for user, _ in facts.analysis.loops.aliases.follow(op))


def plan(facts: Facts, fill: Fill) -> Plan | Obstacle:
    if found := obstacle(facts, fill):
        return found
    made = stacks.plan(facts, fill)
    if made is None:
        return Obstacle(Cause.UNEVEN_SLOTS, f"the allocation of `{fill.name}` cannot be split up")
    features = facts.program.features
    if features.has(Feature.CPU_AUTOCAST) and features.has(Feature.HALF):
        return Obstacle(Cause.NO_EQUIVALENT, "autocast on the CPU cannot stack float16 tensors")
    return made


def fixes(facts: Facts, plans: Iterable[Plan], safety: Safety, assumption: str = "") -> list[Fix]:
    """The fix for the placeholders of one loop, and its bare form if it has guards."""
    plans = list(plans)
    guarded, bare = (tuple(_edits(facts, plans, each)) for each in (True, False))
    found = [Fix(safety, guarded, "guarded", assumption)]
    assumed = f"{assumption}, and {_BARE}" if assumption else _BARE
    return found + [Fix(Safety.UNSAFE, bare, "append", assumed)] * (bare != guarded)


def _edits(facts: Facts, plans: list[Plan], is_guarded: bool) -> Iterator[Edit]:
    loop = facts.span(plans[0].fill.statements[-1])
    collections, tests = [], dict[tuple[ast.stmt, ...], str]()
    for each in plans:
        form, collection, replacements = each.guarded if is_guarded else each.bare
        loops = tuple(each.fill.loops_around(each.fill.looped[0].statement))
        is_whole = loops[0] is each.fill.statements[-1] and not any(jumps(loops[0].body))
        if collection.test == collection.items and form is not Form.ROWS and is_whole:
            # Lists that the same loops append to in every round are empty together.
            collection = collection._replace(test=tests.setdefault(loops, collection.test))
        collections.append(collection)
        yield from replacements
    yield Stack(loop, tuple(collections))
