"""All that a rule sees: the analysis of the project, and the sites of one file."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torchmend_codemods.analysis import names, sites
from torchmend_codemods.analysis.activations import Activations
from torchmend_codemods.analysis.agreement import Agreement
from torchmend_codemods.analysis.backward import Backward
from torchmend_codemods.analysis.construction import Construction
from torchmend_codemods.analysis.effects import Effects
from torchmend_codemods.analysis.flags import Flags
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.handlers import Handlers
from torchmend_codemods.analysis.holders import Holders
from torchmend_codemods.analysis.hooks import Hooks
from torchmend_codemods.analysis.ir import Kind, Op
from torchmend_codemods.analysis.layouts import Layouts
from torchmend_codemods.analysis.liveness import Liveness
from torchmend_codemods.analysis.lookalikes import Lookalikes
from torchmend_codemods.analysis.loops.facts import Loops
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patches import Patches
from torchmend_codemods.analysis.places import Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.purity import Purity
from torchmend_codemods.analysis.receivers import Receiver, Receivers
from torchmend_codemods.analysis.scalars import Rank, Scalars
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.temporaries import Temporaries
from torchmend_codemods.analysis.views import Views
from torchmend_codemods.edits import Span
from torchmend_codemods.settings import Settings
from torchmend_codemods.source import Located
from torchmend_codemods.trace.verdicts import Observation, Observations


class Analysis:
    """What is known of one project. Each answer is found once, and shared by all files."""

    def __init__(self, project: Project) -> None:
        program = self.program = Program(project)
        places = self.places = Places(program)
        gradients = self.gradients = Gradients(program)
        backward = Backward(program, gradients)
        self.effects = Effects(program, places, gradients, backward)
        self.liveness = Liveness(program, places, gradients, backward, self.effects)
        activations = Activations(program, gradients)
        self.views = Views(program, places, gradients, activations)
        self.flags = Flags(program)
        self.hooks = Hooks(program, gradients, activations, self.views)
        self.dtypes = Agreement(program, places, "dtype")
        self.devices = Agreement(program, places, "device")
        self.layouts = Layouts(program, self.dtypes.sources)
        self.temporaries = Temporaries(program)
        self.holders = Holders(program, places, self.layouts, self.dtypes.sources, self.temporaries)
        self.construction = Construction(program, gradients)
        self.handlers = Handlers(program)
        self.patches = Patches(program)
        self.lookalikes = Lookalikes(program)
        self.receivers = Receivers(program)
        self.scalars = Scalars(program, self.patches)
        self.loops = Loops(program, places, gradients, self.effects)
        self.purity = Purity(program, gradients)


class Facts:
    def __init__(
        self,
        analysis: Analysis,
        module: Module,
        settings: Settings,
        observations: Observations | None,
    ) -> None:
        self.analysis, self.program, self.module = analysis, analysis.program, module
        self.source, self._settings, self._observations = module.source, settings, observations
        self.settled_by_trace: set[Op] = set()

    def span(self, node: Located) -> Span:
        return Span(self.source.start(node), self.source.end(node))

    def observed(self, site: Site) -> Observation | None:
        """What a trace saw there. None without a trace of this code."""
        node, seen = site.node, self._observations
        return seen.get((node.end_lineno or 0, node.end_col_offset or 0)) if seen else None

    @memo
    def sites(self, form: Form) -> list[Site]:
        return [site for site in self._sites if site.form is form]

    @memo
    def once(self, question: Callable[[Facts], Any]) -> Any:
        """The answer to a question about the whole file, which many sites may ask."""
        return question(self)

    @cached_property
    def _sites(self) -> list[Site]:
        found = []
        for op in sites.data_ops(self.module):
            receiver = self._receiver(Site(op, Form.READ))
            if receiver is Receiver.OTHER:
                continue
            site = sites.classify(op, self.program)
            if receiver is not Receiver.TENSOR:
                steps = (site.top,) * site.is_point_of_statement
                site = Site(op, Form.UNKNOWN_RECEIVER, steps)
            elif site.form is Form.READ and self._may_index_scalar(site):
                site = site._replace(form=Form.FIRST_ITEM)
            elif site.form is Form.WRITE and self._fills_slot(site):
                site = site._replace(form=Form.SLOT_WRITE)
            found.append(site)
        return sites.group_by_statement(found)

    def _fills_slot(self, site: Site) -> bool:
        if not isinstance(site.node.value, ast.Name) or site.steps[0].kind is Kind.CALL:
            return False
        fills = self.analysis.loops.cut_fills(self.module)
        return any(write.slot.data is site.node for fill in fills for write in fill.writes)

    def _receiver(self, site: Site) -> Receiver:
        settings = self._settings
        if settings.tensors or settings.not_tensors:
            spelled = "." + ast.unparse(site.node.value)
            for listed, answer in (
                (settings.not_tensors, Receiver.OTHER),
                (settings.tensors, Receiver.TENSOR),
            ):
                if any(spelled.endswith(f".{name}") for name in listed):
                    return answer
        found = self.analysis.receivers.classify(site.receiver)
        seen = self.observed(site)
        if seen and seen.sometimes_other:
            return Receiver.MIXED if seen.calls else Receiver.OTHER
        if seen and seen.always_tensor and found is Receiver.UNKNOWN:
            self.settled_by_trace.add(site.op)
            return Receiver.TENSOR
        return found

    def _may_index_scalar(self, site: Site) -> bool:
        index = sites.first_item(site)
        if index is None or ((seen := self.observed(site)) and seen.has_dims):
            return False
        ranks = self.analysis.scalars.ranks(site.receiver)
        if Rank.SCALAR in ranks or names.suggests_scalar(names.name_of(site.receiver)):
            return ranks != {Rank.HIGHER}
        # Old versions gave a Python number for a scalar, which has no tensor's members.
        is_row = any(
            user.kind in (Kind.ATTRIBUTE, Kind.ITEM) and user.args[0] is index
            for user in index.users
        )
        return Rank.HIGHER not in ranks and not is_row
