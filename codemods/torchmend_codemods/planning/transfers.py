"""Whether `copy_` or `set_` does what an assignment to `.data` does."""

from __future__ import annotations

import ast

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

_SET_CAUSES = {Intent.RESIZE: Cause.RESIZING, Intent.FREE: Cause.GATHERING}


def against_copy(facts: Facts, site: Site, value: ast.expr) -> Obstacle | None:
    tensor, holders = site.receiver, facts.holders
    unproven = facts.layouts.of(tensor).unproven(facts.layouts.of(value))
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
    tensor = site.receiver
    if compiled := breaks_compiled_graph(facts, tensor):
        return compiled
    if facts.holders.may_be_view(tensor):
        return Obstacle(cause, f"{quote(tensor)} may be a view, whose gradient `set_` misroutes")
    if just_built(tensor, facts.inference) or facts.layouts.of(tensor).constant:
        return None
    if facts.passes.is_forward(scope_of(tensor)):
        return Obstacle(Cause.TRANSFORMED, "`set_` in a forward pass breaks torch.compile")
    if facts.inference.value(tensor).innermost().role in (Role.BUFFER, Role.GRADIENT):
        return None
    detail = f"`set_` ends gradient sync if DistributedDataParallel wraps {quote(tensor)}"
    return Obstacle(cause, detail)


def _special(facts: Facts, tensor: ast.expr) -> Obstacle | None:
    if facts.specials.may_be_sparse(tensor) or facts.specials.may_be_inference(tensor):
        return Obstacle(
            Cause.SPECIAL_TENSOR, f"{quote(tensor)} may be sparse or an inference tensor"
        )
    return None
