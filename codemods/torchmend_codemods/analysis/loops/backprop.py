"""Code that is handed the gradient of a stored value, and needs it to be a copy of its own.

A store gives its value a contiguous copy of the slot's gradient. `stack` gives it a view of the
whole gradient, which another branch may share. A *handler* is a custom backward or a hook.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.callgraph import COMMON_METHODS
from torchmend_codemods.analysis.effects import Effects
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Kind,
    Op,
    definitions,
    identity,
    is_sliced,
    uses,
)
from torchmend_codemods.analysis.loops import layers
from torchmend_codemods.analysis.loops.aliases import Aliases, Does
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.evidence import Evidence
from torchmend_codemods.analysis.loops.sizes import Sizes
from torchmend_codemods.analysis.places import Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import NUMBER, Is, Layer, is_only

RANDOM = re.compile(r"rand\w*_like|[dD]ropout|bernoulli|normal_?$|uniform_|gumbel")
# Besides views, these hand their gradient on to an operand as it is.
_HANDING_ON = torch_ops.words(
    "add sub clone cat concat stack sum pad addcmul addcdiv addmm addmv addr addbmm baddbmm "
    "index_add scatter_add"
)
# A part of a tensor gets its gradient copied into one for the whole.
_PICKING = torch_ops.words("index select narrow")
_HOOKING = ("register_hook", "register_prehook")
_OF_MODULES = tuple(
    f"register_{kind}_hook" for kind in ("backward", "full_backward", "full_backward_pre")
)


class Backprop:
    def __init__(
        self,
        program: Program,
        places: Places,
        sizes: Sizes,
        effects: Effects,
        gradients: Gradients,
        evidence: Evidence,
        aliases: Aliases,
    ) -> None:
        self._program, self._sizes, self._effects = program, sizes, effects
        self._is_leaf = gradients.is_leaf
        self._places, self._evidence, self._aliases = places, evidence, aliases

    def needs_own_gradient(self, value: Op, is_single: bool) -> Op | None:
        """Where a handler writes or views the value's gradient, or a leaf keeps it.

        `is_single` says that the value is used once, and not in every round.
        """
        program, pending, picked = self._program, [value], {value} if is_single else set[Op]()
        seen = {value}
        for op in pending:
            hooking = self._hookings(op)
            if keeper := next(filter(self._may_keep, hooking), None):
                return keeper
            for handler in (*self._backwards(op), *program.callbacks(hooking)):
                if found := self._write(handler) or self._view(handler) or self._draw(handler):
                    return found
            # A leaf that only one round uses takes the gradient as it is. Others sum theirs.
            is_picked = op in picked or any(map(self._is_listed, _owners(op)))
            # Where rounds store different values, a leaf among those may serve only one.
            is_picked = is_picked or (
                op is not value and op in definitions(value) and self._is_leaf(op)
            )
            if is_picked and self._takes_gradient(op):
                return op
            sources = self._sources(op)
            if sources is None and (anyone := self._any_write or self._hooked_output):
                return anyone
            if sources is None and is_picked:
                sources = self._likely_results(op)
            picked.update(sources or () if is_picked else ())
            pending += [each for each in sources or () if each not in seen]
            seen.update(sources or ())
        return None

    def _hookings(self, tensor: Op) -> list[Op]:
        """The calls that hook the tensor or its node, here or in the helpers that get it."""
        holders, found = [tensor], list[Op]()
        for holder in holders:
            for user, used in uses(holder):
                found += user.calls() if user.name in _HOOKING else ()
                calls = self._program.known_callees(user)
                onward = [each for call in calls for each in call.parameters(used)]
                onward += [user] * (user.name == "grad_fn")
                holders += [each for each in onward if each not in holders]
        return found

    def _may_keep(self, hooking: Op) -> bool:
        """Whether the hook may do more with its gradient than read it."""
        hooks = list(self._program.callbacks([hooking]))
        if not hooks:
            return not any(self._program.symbols.dotted(op) == "print" for op in hooking.inputs[1:])
        gradients = (op for hook in hooks for op in self._gradients(hook))
        return any(does is Does.WRITE for op in gradients for _, does in self._aliases.follow(op))

    def _is_listed(self, op: Op) -> bool:
        """Whether it is an item of a container, and no row of a tensor."""
        if op.kind is Kind.ATTRIBUTE:
            return op.name == ANY
        is_item = op.kind in (Kind.ITEM, Kind.ELEMENT) and not is_sliced(op)
        held = passed(self._program, op.args[0]) if is_item else ()
        is_module = is_item and any(user.name in torch_ops.PARAMETER_NAMES for user in op.users)
        return is_module or any(atom is Is.CONTAINER or isinstance(atom, Layer) for atom in held)

    def _takes_gradient(self, op: Op) -> bool:
        """Whether it is a leaf, or looks up one whose sparse gradient keeps what it is handed."""
        program = self._program
        if op.kind is Kind.CALL and program.features.has(Feature.SPARSE):
            called = program.known(op.args[0])
            if any(isinstance(atom, Layer) and "Embedding" in atom.name for atom in called):
                return True
        is_row = op.kind in (Kind.ITEM, Kind.ELEMENT) and not self._is_listed(op)
        return not is_row and (self._is_leaf(op) or (op.kind is Kind.ATTRIBUTE and op.name == ANY))

    def _likely_results(self, call: Op) -> list[Op]:
        """What a call returns if it runs what its callers show, or a method of its name."""
        program = self._program
        if call.kind is not Kind.CALL or program.symbols.callee(call):
            return []
        found = [each.function for each in program.graph.callees(call, program.known(call.args[0]))]
        if not found and call.method and call.method not in COMMON_METHODS:
            found = program.classes.methods_named(call.method)
        return [result for each in found for result in each.results]

    def _sources(self, op: Op) -> Iterable[Op] | None:
        """What may get the same gradient; None if that is not in sight."""
        program = self._program
        if not self._is_listed(op) and (operation := program.operation(op)):
            if "d" not in operation.letters or operation.name in _PICKING:
                return ()
            return operation.operands if operation.plain_name in _HANDING_ON else operation.aliased
        if self._backwards(op):
            return op.args[1:]
        if op.kind is Kind.CALL and (chains := layers.chains(program, self._sizes, op)):
            if any(map(program.project.mentioning, _OF_MODULES)) or self._hooked_output:
                return None
            computes = all(any(each.name in layers.COMPUTING for each in run) for run in chains)
            return () if computes else op.args[1:]
        if op.kind is Kind.OPAQUE or is_only(program.local_value(op), NUMBER | {Is.PARAMETER}):
            return ()
        return self._evidence.origins(op) if op.kind is not Kind.PARAMETER else None

    def _backwards(self, op: Op) -> list[Function]:
        symbols = self._program.symbols
        called = symbols.resolve(op.args[0]) if op.kind is Kind.CALL else ()
        members = (each for each in called if isinstance(each, Op) and each.name == "apply")
        classes = (
            cls for each in members for owner in each.args for cls in symbols.functions(owner)
        )
        methods = self._program.classes.methods
        return [each for cls in classes if cls.is_class for each in methods(cls, "backward")]

    def _gradients(self, handler: Function) -> list[Op]:
        given = list(handler.body.parameters.values())
        return given[bool(handler.owner) :]

    def _write(self, handler: Function) -> Op | None:
        gradients, effects, places = self._gradients(handler), self._effects, self._places
        for op in handler.body.ops:
            targets, operation = list(effects.targets(op)), self._program.operation(op)
            if operation and operation.letters == torch_ops.COLLECTIVE:
                targets += operation.operands[:1]
            written = effects.writes(op).union(*map(places.named, targets))
            if any(place.root in gradients and not place.path for place in written):
                return op
        return None

    def _view(self, handler: Function) -> Op | None:
        gradients = self._gradients(handler)
        views = (op for op in handler.body.ops if op.method in ("view", "view_as"))
        return next((op for op in views if identity(op.receiver) in gradients), None)

    def _draw(self, handler: Function) -> Op | None:
        """Where it draws random numbers, which fall in the order of a gradient's strides."""
        functions = (handler, *self._sizes.helpers(handler.body.ops))
        calls = (op for each in functions for op in each.body.ops if op.kind is Kind.CALL)
        return next((op for op in calls if RANDOM.search(op.args[0].name)), None)

    @cached_property
    def _hooked_output(self) -> Op | None:
        """Where a forward hook gives its layer's result a hook that keeps the gradient."""
        hooks = self._program.hooks("register_forward_hook")
        members = (op for hook in hooks for op in hook.body.named.get("register_hook", ()))
        return next(filter(self._may_keep, (call for op in members for call in op.calls())), None)

    @cached_property
    def _any_write(self) -> Op | None:
        """The first write or draw in any handler, which a call out of sight may set up."""
        program, mentioning = self._program, self._program.project.mentioning
        methods = (
            op.function.body.defined[op]
            for file in mentioning("backward")
            if file.has("def backward(")
            for op in file.named("backward")
            if op.kind is Kind.DEFINE and op.function.is_class
            if program.classes.is_autograd_function(op.function)
        )
        hooks = (
            call
            for word in (*_HOOKING, *_OF_MODULES)
            for call in program.method_calls(word)
            if not is_only(program.local_value(call.receiver), frozenset({Is.PARAMETER}))
        )
        handlers = (*methods, *program.callbacks(hooks))
        return next(filter(None, (self._write(f) or self._draw(f) for f in handlers)), None)


def _owners(op: Op) -> Iterator[Op]:
    """The value, and each object that it is an attribute or a result of."""
    yield op
    while op.kind is Kind.ATTRIBUTE or (op.kind is Kind.CALL and op.method not in torch_ops.TABLE):
        yield (op := identity(op.args[0]))
