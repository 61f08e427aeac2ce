"""The facts about loops, put together."""

from __future__ import annotations

from torchmend_codemods.analysis.effects import Effects
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.loops.aliases import Aliases
from torchmend_codemods.analysis.loops.backprop import Backprop
from torchmend_codemods.analysis.loops.evidence import Evidence
from torchmend_codemods.analysis.loops.fills import Fill, find_fills
from torchmend_codemods.analysis.loops.order import Orders
from torchmend_codemods.analysis.loops.sizes import Sizes
from torchmend_codemods.analysis.loops.trips import Trips
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module


class Loops:
    def __init__(
        self, program: Program, places: Places, gradients: Gradients, effects: Effects
    ) -> None:
        self._program = program
        sizes = self.sizes = Sizes(program)
        self.orders = Orders(program, sizes)
        self.trips = Trips(program, sizes, self.orders)
        self.aliases = Aliases(program, sizes, effects)
        self.evidence = Evidence(program, sizes, gradients)
        self.backprop = Backprop(
            program, places, sizes, effects, gradients, self.evidence, self.aliases
        )

    @memo
    def fills(self, module: Module) -> list[Fill]:
        return list(find_fills(self._program, module))

    @memo
    def cut_fills(self, module: Module) -> list[Fill]:
        """Those that drop a gradient by writing through `.data`."""
        hidden = (f for f in self.fills(module) if any(write.slot.data for write in f.looped))
        return [fill for fill in hidden if self.evidence.carries_gradient(fill)]
