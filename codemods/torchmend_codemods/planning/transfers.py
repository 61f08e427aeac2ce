"""Whether `copy_` or `set_` does what an assignment to `.data` does."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.aliases.intents import Intent
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import alias_chain, step_name
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.wording import cite, quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.layouts.construction import just_built
from torchmend_codemods.analysis.sites import Site
from torchmend_codemods.analysis.tensors.values import Role
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.planning.observed import signs
from torchmend_codemods.trace.signs import Sign

_SET_CAUSES = {Intent.RESIZE: Cause.RESIZING, Intent.FREE: Cause.GATHERING}
_AGAINST_BOTH = {
    Sign.DTYPE_DIFFERS: "the value had another dtype",
    Sign.DEVICE_DIFFERS: "the value was on another device",
    Sign.SPARSE: "a tensor was sparse",
    Sign.INFERENCE: "a tensor was an inference tensor",
    Sign.VALUE_FREED: "the value's storage had been freed",
    Sign.TARGET_IS_VIEW: "the tensor was a view",
}
_AGAINST_COPY = {
    Sign.SHAPE_DIFFERS: "the value had another shape",
    Sign.STRIDES_DIFFER: "the value had other strides",
    Sign.OLD_STORAGE_HELD: "something else held the old storage",
    Sign.NEW_STORAGE_SHARED: "the value's storage was shared",
}


def against_copy(facts: Facts, site: Site, value: ast.expr) -> Obstacle | None:
    tensor, holders = site.receiver, facts.holders
    unproven = facts.layouts.of(tensor).unproven(facts.layouts.of(value))
    if (seen := signs(facts, site.node)) is not None:
        against = _AGAINST_BOTH | _AGAINST_COPY
        if not unproven and holders.is_owned(value):
            del against[Sign.NEW_STORAGE_SHARED]
        return _first_seen(seen, against) or _conversion(facts, value, unproven)
    if unproven:
        return Obstacle(Cause.LAYOUT, f"{unproven[0]} of {quote(value)} unknown")
    if not holders.is_owned(value):
        return Obstacle(Cause.SHARING, f"{quote(value)} stays in use, sharing its storage")
    if holders.may_be_view(tensor):
        return Obstacle(Cause.LAYOUT, f"{quote(tensor)} may be a view, whose base `copy_` changes")
    if holder := holders.holder(tensor):
        return Obstacle(
            Cause.HELD_STORAGE, f"{cite(syntax.statement_of(holder))} keeps the old storage"
        )
    return _special(facts, tensor)


def against_set(facts: Facts, site: Site, value: ast.expr, intent: Intent) -> Obstacle | None:
    tensor, cause = site.receiver, _SET_CAUSES.get(intent, Cause.SHARING)
    unproven = facts.layouts.of(tensor).unproven(facts.layouts.of(value), ("dtype", "device"))
    if (seen := signs(facts, site.node)) is not None:
        found = _first_seen(seen, _AGAINST_BOTH) or _conversion(facts, value, unproven)
        return found or against_rebinding(facts, site, cause)
    if unproven:
        return Obstacle(cause, f"{unproven[0]} of {quote(value)} unknown")
    if any(step_name(node) == "conj" for node in alias_chain(facts.layouts.sizes.resolve(value))):
        return Obstacle(Cause.SPECIAL_TENSOR, "`set_` loses a lazy conjugation")
    if intent is Intent.FREE and not just_built(tensor, facts.inference):
        return Obstacle(cause, "the tensor may be gathered again for a backward pass")
    return against_rebinding(facts, site, cause) or _special(facts, tensor)


def breaks_compiled_graph(facts: Facts, tensor: ast.expr) -> Obstacle | None:
    if compiled := facts.specials.compiled_at(tensor):
        return Obstacle(Cause.TRANSFORMED, f"`set_` breaks the graph of {cite(compiled)}")
    return None


def against_rebinding(facts: Facts, site: Site, cause: Cause) -> Obstacle | None:
    """What speaks against `set_` on the site's tensor, whatever the value."""
    tensor, seen = site.receiver, signs(facts, site.node)
    if compiled := breaks_compiled_graph(facts, tensor):
        return compiled
    if seen is None and facts.holders.may_be_view(tensor):
        return Obstacle(cause, f"{quote(tensor)} may be a view, whose gradient `set_` misroutes")
    if seen and Sign.ACCUMULATOR_HELD in seen:
        detail = "in the trace, something held the gradient accumulator, which `set_` replaces"
        return Obstacle(Cause.SEEN_CONFLICT, detail)
    if just_built(tensor, facts.inference) or facts.layouts.of(tensor).constant:
        return None
    if facts.passes.is_forward(scope_of(tensor)) and seen is None:
        return Obstacle(Cause.TRANSFORMED, "`set_` in a forward pass breaks torch.compile")
    if facts.inference.value(tensor).innermost().role in (Role.BUFFER, Role.GRADIENT):
        return None
    if seen is not None and not {Sign.REQUIRES_GRAD, Sign.NO_PROCESS_GROUP} <= seen:
        return None
    detail = f"`set_` ends gradient sync if DistributedDataParallel wraps {quote(tensor)}"
    return Obstacle(cause, detail + (", and the trace had no process group" if seen else ""))


def _first_seen(seen: frozenset[Sign], against: dict[Sign, str]) -> Obstacle | None:
    for sign, what in against.items():
        if sign in seen:
            is_cast = sign in (Sign.DTYPE_DIFFERS, Sign.DEVICE_DIFFERS)
            return Obstacle(Cause.CAST if is_cast else Cause.SEEN_CONFLICT, f"in the trace, {what}")
    return None


def _conversion(facts: Facts, value: ast.expr, unproven: list[str]) -> Obstacle | None:
    """A cast or move that did nothing in one run may do something in the next."""
    if not {"dtype", "device"}.intersection(unproven):
        return None
    resolve = facts.layouts.sizes.resolve
    parts = (node for node in ast.walk(resolve(value)) if isinstance(node, ast.expr))
    for step in (step for part in parts for step in alias_chain(resolve(part))[:-1]):
        if step_name(step) in vocab.CONVERSIONS:
            return Obstacle(Cause.LAYOUT, f"{quote(step)} may cast or move in another setup")
    return None


def _special(facts: Facts, tensor: ast.expr) -> Obstacle | None:
    if facts.specials.may_be_sparse(tensor) or facts.specials.may_be_inference(tensor):
        return Obstacle(
            Cause.SPECIAL_TENSOR, f"{quote(tensor)} may be sparse or an inference tensor"
        )
    return None
