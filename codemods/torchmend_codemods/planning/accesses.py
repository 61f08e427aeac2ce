"""What one `.data` that is not assigned becomes: `.detach()`, or nothing."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.aliases.uses import Effect, Use
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import alias_chain, detaches, next_step, step_name
from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.causes import Obstacle
from torchmend_codemods.edits import Change, Edit
from torchmend_codemods.planning import guards, places
from torchmend_codemods.planning.observed import weigh

_NEEDS_NO_DETACH = (Effect.MEASURED, Effect.EXTRACTED)
_COPIES = vocab.CONVERSIONS | {"clone", "contiguous"}


class Plan(NamedTuple):
    edits: list[Edit]
    obstacle: Obstacle | None


def detached(node: ast.Attribute) -> Change:
    end = places.source_of(node).end(node)
    return Change(end - len("data"), end, "detach()")


def dropped(node: ast.Attribute) -> Change:
    source = places.source_of(node)
    end = source.end(node)
    start = source.text.rfind(".", 0, end)
    # A `.data` that has a line to itself takes the line along.
    line = source.line_at(start)
    if source.line(line).strip(" \t\\") == ".data" and "#" not in source.line(line - 1):
        previous = source.line(line - 1).rstrip(" \t\\")
        start = source.line_start(line - 1) + len(previous)
    return Change(start, end, "")


def obstacle(facts: Facts, site: Site) -> Obstacle | None:
    """What speaks against letting autograd see the site, and all that happens through it."""
    static = facts.specials.obstacle(site.receiver)
    if syntax.is_load(site.node) and site.form is not Form.RESHAPE:
        static = static or facts.readers.obstacle(site.node)
    else:
        static = static or facts.liveness.of_write(site.node, site.receiver).obstacle
    return weigh(facts, site, static)


def operands(facts: Facts, head: Site, without_grad: bool) -> Plan:
    """Plan the other sites of a statement, which may be about to run without autograd."""
    edits: list[Edit] = []
    obstacles = []
    for site in head.operands:
        if site.form is Form.READ:
            edits += read(facts, site, head.statement if without_grad else None)
            obstacles.append(obstacle(facts, site))
        elif site.form is Form.WRITE:
            edits.append(detached(site.node))
            obstacles.append(obstacle(facts, site))
    return Plan(edits, next(filter(None, obstacles), None))


def read(facts: Facts, site: Site, guarded: ast.stmt | None = None) -> list[Edit]:
    node = site.node
    if facts.specials.overrides(site.receiver, syntax.member_of(node)):
        return [detached(node)]  # Without it, an override would call itself.
    if _is_detached_anyway(facts, node):
        return [dropped(node)]
    uses = facts.uses.of(node)
    if not uses or not all(_sees_no_rebinding(facts, site, use) for use in uses):
        return [detached(node)]
    if all(use.effect in _NEEDS_NO_DETACH for use in uses) and _is_unconverted(site, uses):
        return [dropped(node)]
    if all(_is_operand(use, guarded) for use in uses):
        if facts.layouts.of(site.receiver).constant:
            return [dropped(node)]
        if all(_lacks_grad(facts, use.node, guarded) for use in uses):
            return [*guards.decoration(facts, scope_of(node)), dropped(node)]
    return [detached(node)]


def _is_detached_anyway(facts: Facts, node: ast.Attribute) -> bool:
    if detaches(node.value) or _is_compared_to_none(node):
        return True
    bottom = alias_chain(node.value)[-1]
    if isinstance(bottom, ast.Call) and facts.layouts.of(node.value).constant:
        return True
    step = next_step(node)
    while isinstance(step, ast.Call) and step_name(step) in _COPIES:
        step = next_step(step)
    return isinstance(step, ast.Call) and step_name(step) == "detach"


def _is_compared_to_none(node: ast.expr) -> bool:
    outer = syntax.parent(node)
    return isinstance(outer, ast.Compare) and syntax.literal(outer.comparators[0]) is None


def _is_unconverted(site: Site, uses: list[Use]) -> bool:
    """Whether the metadata is read off the tensor itself, with no graph built on the way."""
    return all(use.node is site.node or isinstance(use.node, ast.Name) for use in uses) and (
        site.top is site.node
    )


def _sees_no_rebinding(facts: Facts, site: Site, use: Use) -> bool:
    """Whether the alias and the tensor still share their storage at `use`."""
    if syntax.statement_of(use.node) is site.statement:
        return True
    scope = scope_of(site.node)
    return scope_of(use.node) is scope and not facts.once(
        ("rebinds", scope), lambda: _rebinds(scope)
    )


def _rebinds(scope: Scope) -> bool:
    attributes = scope.index.attributes
    assigns = not all(map(syntax.is_load, attributes.get("data", ())))
    return assigns or not vocab.RESHAPES.isdisjoint(attributes)


def _is_operand(use: Use, guarded: ast.stmt | None) -> bool:
    if use.effect is Effect.KEPT:
        # The value of `x.data = y`, about to become the argument of `copy_` or `set_`.
        statement = syntax.statement_of(use.node)
        return statement is guarded
    return use.effect in (*_NEEDS_NO_DETACH, Effect.READ, Effect.SAVED)


def _lacks_grad(facts: Facts, node: ast.expr, guarded: ast.stmt | None) -> bool:
    in_lambda = any(isinstance(outer, ast.Lambda) for outer in syntax.ancestors(node))
    is_guarded = syntax.statement_of(node) is guarded and not in_lambda
    return is_guarded or guards.runs_without_grad(facts, node)
