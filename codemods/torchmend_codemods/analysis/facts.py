"""Everything that rules may ask about one module. Each part works only when it is asked."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TypeVar, cast

from torchmend_codemods.analysis import sites
from torchmend_codemods.analysis.aliases.holders import Holders
from torchmend_codemods.analysis.aliases.intents import Intents
from torchmend_codemods.analysis.aliases.uses import Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import step_name
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Module, definitions, only_value, scope_of
from torchmend_codemods.analysis.graphs.gradmode import GradMode
from torchmend_codemods.analysis.graphs.graphs import Graphs
from torchmend_codemods.analysis.graphs.liveness import Liveness
from torchmend_codemods.analysis.graphs.optimizers import Optimizers
from torchmend_codemods.analysis.graphs.passes import Passes
from torchmend_codemods.analysis.graphs.readers import Readers
from torchmend_codemods.analysis.graphs.specials import Specials
from torchmend_codemods.analysis.layouts.layouts import Layouts
from torchmend_codemods.analysis.layouts.shapes import has_rank
from torchmend_codemods.analysis.loops.appends import Appends
from torchmend_codemods.analysis.loops.placeholders import Placeholder, Placeholders
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.tensors import conventions, evidence
from torchmend_codemods.analysis.tensors.features import Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.settings import Settings
from torchmend_codemods.trace.verdicts import Observation, Observations

T = TypeVar("T")


class Facts:
    """Results are cached for one module only, so they never depend on the order of files."""

    def __init__(
        self,
        module: Module,
        project: Project,
        settings: Settings,
        observations: Observations | None,
    ) -> None:
        self.module, self.source = module, module.source
        self._observations = observations
        self.features = features = Features(project)
        self.inference = inference = Inference(project, features, settings)
        self.uses = uses = Uses(inference)
        self.layouts = layouts = Layouts(inference, features, uses)
        self.passes = passes = Passes(project, features, inference)
        graphs = Graphs(inference, features)
        self.liveness = Liveness(inference, features, graphs, passes, uses)
        self.readers = Readers(inference, features, uses, graphs, passes, self.liveness)
        self.holders = Holders(project, features, inference, uses, layouts)
        self.intents = Intents(inference, layouts)
        self.specials = Specials(inference, features, passes)
        self.grad_mode = GradMode(inference, features)
        self.appends = Appends(inference, layouts, uses)
        self.optimizers = Optimizers(inference, passes, graphs, self.grad_mode)
        self._kept: dict[Hashable, object] = {}

    def sites(self, form: Form) -> list[Site]:
        return [site for site in self._sites if site.form is form]

    @cached_property
    def placeholders(self) -> list[Placeholder]:
        return list(
            Placeholders(self.inference, self.layouts, self.uses, self.passes).find(self.module)
        )

    def observed(self, node: ast.expr) -> Observation | None:
        """What a trace saw at a site or a slot write; None without a trace of this source."""
        if self._observations is None:
            return None
        return self._observations.get((node.end_lineno or 0, node.end_col_offset or 0))

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep what several sites need for as long as the module is being analysed."""
        if key not in self._kept:
            self._kept[key] = compute()
        return cast("T", self._kept[key])

    def is_scalar(self, site: ast.Attribute) -> bool | None:
        """Whether the receiver has no dimensions, where that is proved."""
        seen = self.observed(site)
        if seen and seen.calls:
            return seen.is_scalar
        shape = self.layouts.of(site.value).shape
        return not shape if has_rank(shape) or not shape[0].startswith("*") else None

    @cached_property
    def _sites(self) -> list[Site]:
        nodes = sites.data_attributes(self.module)
        slot_writes = {w.data for p in self.placeholders for w in p.writes} if nodes else set()
        found = []
        for node in nodes:
            is_tensor = self._is_tensor(node)
            if node in slot_writes:
                found.append(Site(node, Form.SLOT_WRITE, node))
            elif is_tensor:
                found.append(sites.classify(node, self._looks_scalar))
            elif is_tensor is None and self.features.uses_torch(self.module):
                found.append(Site(node, Form.UNKNOWN_RECEIVER, node))
        return sites.group_by_statement(found)

    def _is_tensor(self, site: ast.Attribute) -> bool | None:
        if syntax.call_of(site):
            return False
        seen = self.observed(site)
        if seen and seen.sometimes_other:
            return None if seen.calls else False
        value = self.inference.value(site.value)
        if value.kind is Kind.CONTAINER:
            # Builtin containers have no `.data`, so `weights` is one tensor here.
            value = value.innermost()
            value = value if value.kind is Kind.TENSOR else value._replace(kind=Kind.UNKNOWN)
        if value.kind is Kind.TENSOR and not seen and not value.origins and self._is_wrapper(site):
            return None
        if value.kind is Kind.TENSOR:
            return not self.specials.overrides(site.value, "data")
        confirmed = seen and seen.always_tensor
        undecided = value.may_be_tensor or value.kind is Kind.SCALAR
        return (True if confirmed else None) if undecided else False

    def _is_wrapper(self, site: ast.Attribute) -> bool:
        """Whether any `.data` of the same variable in the function cannot be a tensor's."""
        scope, key = scope_of(site), syntax.dotted(site)
        found = (node for node in scope.occurrences(key) if isinstance(node, ast.Attribute))
        shown = self.once((scope, key), lambda: list(filter(evidence.shows_wrapper, found)))
        own = set(definitions(site.value))
        same = (not own or not own.isdisjoint(definitions(other.value)) for other in shown)
        return evidence.shows_wrapper(site) or any(same)

    def _looks_scalar(self, site: ast.Attribute) -> bool:
        proved, node = self.is_scalar(site), site.value
        if proved is not None:
            return proved
        source = only_value(node) or node
        names = (step_name(node), step_name(source), step_name(getattr(source, "func", source)))
        return any(map(conventions.is_loss, names))
