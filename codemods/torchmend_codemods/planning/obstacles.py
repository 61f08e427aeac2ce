"""What speaks against showing a write, or an alias, to autograd; and how a trace weighs on that."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import chain

from torchmend_codemods.analysis.calls import Context
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Function, Kind, Op
from torchmend_codemods.analysis.liveness import Conflict, Why
from torchmend_codemods.analysis.loops.aliases import Does
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.values import Is
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.planning.wording import place, quote

_SEEN = {
    "graph": Cause.LIVE_GRAPH,
    "cast": Cause.CAST,
    "special": Cause.SPECIAL_TENSOR,
    "transformed": Cause.TRANSFORMED,
}
_ABOUT_GRAPHS = (
    *(Cause.LIVE_GRAPH, Cause.IN_PASS, Cause.GATHERING, Cause.UNREADABLE_CALLER),
    *(Cause.SAVED_READ, Cause.VIEW),
)
# The feature by which a project may run any forward pass in that context.
_FEATURES = {
    Context.TRACED: Feature.TRACING,
    Context.SCRIPTED: Feature.SCRIPTING,
    Context.COMPILED: Feature.COMPILING,
    Context.SYMBOLIC: Feature.SYMBOLIC_TRACING,
    Context.FORWARD_MODE: Feature.FORWARD_MODE,
    Context.FUNCTIONAL: Feature.FUNCTION_TRANSFORMS,
}


def weigh(facts: Facts, site: Site, found: Iterable[Obstacle | None]) -> Obstacle | None:
    """The worst of the obstacles that a trace does not settle, or what the trace saw go wrong."""
    obstacles = [each for each in found if each]
    seen = facts.observed(site)
    if seen and seen.calls:
        if seen.conflict:
            facts.settled_by_trace.add(site.op)
            return Obstacle(_SEEN[seen.conflict.kind], f"in the trace, {seen.conflict.text}", True)
        settled = [*(_ABOUT_GRAPHS if seen.graph_free and site.form is not Form.RESHAPE else ())]
        settled += [Cause.DTYPE, Cause.DEVICE] * seen.same_dtype_and_device
        settled += [Cause.SPECIAL_TENSOR] * seen.is_plain
        if seen.met_live_graph and site.op in facts.settled_by_trace:
            # Only the trace knows this tensor, so the code cannot show that the graph is unused.
            obstacles.append(Obstacle(Cause.LIVE_GRAPH, "in the trace, a live graph had saved it"))
        left = [each for each in obstacles if each.cause not in settled]
        if obstacles and not left:
            facts.settled_by_trace.add(site.op)
        obstacles = left
    return max(obstacles, key=lambda each: each.fatal or not each.cause.assumption, default=None)


def runs_under(facts: Facts, site: Site, *wanted: Context) -> bool:
    """Whether torch may run the site in one of these contexts."""
    return may_run_in(facts, site.op.function, *wanted)


def may_run_in(facts: Facts, function: Function, *wanted: Context) -> bool:
    program = facts.program
    possible = [
        each for each in wanted if each not in _FEATURES or program.features.has(_FEATURES[each])
    ]
    if not possible:
        return False
    return program.graph.runs_in(function, frozenset({Context.FORWARD, *possible}))


def of_receiver(facts: Facts, site: Site) -> Obstacle | None:
    """What tells `x.data` from both `x` and `x.detach()`."""
    value, name = facts.program.value(site.receiver), quote(facts.source, site.node.value)
    is_made_by_name = Is.PARAMETER in value and facts.program.features.has(Feature.LAZY_NAMES)
    if Is.LAZY in value or is_made_by_name:
        return Obstacle(Cause.SPECIAL_TENSOR, f"{name} may be a lazy layer's parameter")
    if Is.SUBCLASS in value:
        return Obstacle(
            Cause.SPECIAL_TENSOR, f"{name} may be a subclass that intercepts operations"
        )
    if facts.analysis.lookalikes.may_detach(site.receiver):
        return Obstacle(Cause.SPECIAL_TENSOR, f"{name} may be a wrapper with a `detach` of its own")
    if facts.program.features.has(Feature.FX_QUANTIZATION) and runs_under(
        facts, site, Context.SYMBOLIC
    ):
        return Obstacle(Cause.TRANSFORMED, f"FX quantization would observe the rewrite of {name}")
    if _is_shown_verbatim(facts, site):
        return Obstacle(Cause.NO_EQUIVALENT, "the f-string prints the expression's own text")
    return None


def of_transforms(facts: Facts, site: Site) -> Obstacle | None:
    """What takes `.data` for a constant, and would follow its rewrite."""
    name = quote(facts.source, site.node)
    if runs_under(facts, site, Context.TRACED):
        return Obstacle(
            Cause.TRANSFORMED, f"torch.jit.trace would freeze {name}, but not its rewrite"
        )
    if runs_under(facts, site, Context.FUNCTIONAL):
        return Obstacle(Cause.TRANSFORMED, f"an outer differentiation may pass through {name}")
    return None


def _is_shown_verbatim(facts: Facts, site: Site) -> bool:
    if "=" not in facts.source.line(site.node.end_lineno or 0)[site.node.col_offset :]:
        return False
    for string in ast.walk(site.statement):
        if isinstance(string, ast.JoinedStr) and site.node in ast.walk(string):
            texts = (part.value for part in string.values if isinstance(part, ast.Constant))
            if any(".data" in str(text) and str(text).rstrip().endswith("=") for text in texts):
                return True
    return False


def of_write(facts: Facts, site: Site) -> Obstacle | None:
    conflict = facts.analysis.liveness.of_write(site.top, site.receiver)
    if conflict:
        return _of_conflict(conflict, quote(facts.source, site.node.value), Cause.LIVE_GRAPH)
    if facts.once(_hides_torch):
        return Obstacle(Cause.NO_EQUIVALENT, "a submodule takes the name `torch` in this file")
    return _of_new_version(facts, site, site.top)


def _of_new_version(facts: Facts, site: Site, write: Op) -> Obstacle | None:
    """What else than a saved tensor notices that the version counter goes up."""
    analysis, name = facts.analysis, quote(facts.source, site.node.value)
    views, target = analysis.views, site.receiver
    if reader := analysis.liveness.version_reader(target):
        return Obstacle(Cause.VERSION_READ, f"{place(reader)} would notice the write to {name}")
    if analysis.hooks.watch_activation(target):
        detail = f"{name} has a graph, and a write would cut its views off from hooks and `grad`"
        return Obstacle(Cause.WATCHED_VIEW, detail)
    older = (*views.used_across(write, target), *views.kept(target))
    rebuilt = tuple(each for each in older if views.is_rebuilt(each, target))
    if site.form is Form.READ:  # The alias has its source's place, but its own views have no graph.
        older = rebuilt
    behind = views.behind(target) if site.form is not Form.READ else ()
    handed = tuple(each for each in behind if each not in views.chain(target))
    nearby = (*views.chain(target), *older, *handed)
    view = next(filter(views.is_brittle, nearby), None) or views.in_callers(target, False)
    view = view or next(chain(rebuilt, filter(views.is_of_flagged, handed)), None)
    view = view or analysis.flags.earlier_view(target)
    is_hooked = any(map(analysis.gradients.is_hooked, filter(None, (view, *nearby))))
    if is_hooked or analysis.hooks.watch_view_of(target):
        detail = f"a write to {name} that autograd sees drops the hook of any view of it"
        return Obstacle(Cause.WATCHED_VIEW, detail)
    if asked := next((each for each in nearby if any(views.askers(each))), None):
        detail = f"the view from {place(asked)} gets no gradient once {name} is written"
        return Obstacle(Cause.WATCHED_VIEW, detail)
    if view is None:
        return None
    is_refused = views.is_brittle(view)
    verb, cause = ("refuses", Cause.REFUSED_VIEW) if is_refused else ("rebuilds", Cause.KEPT_VIEW)
    return Obstacle(cause, f"autograd {verb} the view from {place(view)} once {name} is written")


def _hides_torch(facts: Facts) -> bool:
    """Whether a submodule of this package, or of one that it imports all of, has that name."""
    module, project = facts.module, facts.program.project
    stars = (op.name[:-1] for op in module.top.body.bindings.get("*", ()))
    packages = [".", *stars] if module.path.endswith("__init__.py") else stars
    return any(project.locate(f"{each}torch", module) for each in packages)


def of_alias(facts: Facts, site: Site) -> Obstacle | None:
    liveness = facts.analysis.liveness
    if conflict := liveness.of_read(site.op):
        return _of_conflict(conflict, quote(facts.source, site.node.value), Cause.SAVED_READ)
    if site.form is not Form.READ:
        return None
    if not (write := liveness.write_through(site.op) or _unseen_write(facts, site)):
        return None
    return _of_new_version(facts, site, write if write.function is site.op.function else site.op)


def _unseen_write(facts: Facts, site: Site) -> Op | None:
    """What may write the alias of a hooked tensor. The hook would be lost without an error."""
    if not facts.analysis.gradients.is_hooked(site.receiver):
        return None
    for user, does in facts.analysis.loops.aliases.follow(site.op):
        operation = facts.program.operation(user)
        is_trained = operation and operation.name == "Parameter"
        if is_trained or (does is Does.WRITE and user.kind is Kind.CALL and user.method != "numpy"):
            return user
    return None


def _of_conflict(conflict: Conflict, name: str, pending: Cause) -> Obstacle:
    writer = place(conflict.writer)
    if conflict.saver:
        detail = f"{place(conflict.saver)} saves {name} for a backward pass that follows {writer}"
        return Obstacle(pending, detail)
    if conflict.file:
        detail = f"{conflict.file.name} may call this before a backward pass"
        return Obstacle(Cause.UNREADABLE_CALLER, detail)
    in_pass = Cause.IN_PASS if pending is Cause.LIVE_GRAPH else pending
    if conflict.why is Why.REPEATED:
        return Obstacle(
            in_pass, f"the function at {writer} saves {name}, and writes it at each call"
        )
    return Obstacle(in_pass, f"the pass at {writer} may run after a layer has saved {name}")
