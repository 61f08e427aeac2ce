"""Views that object to a write of their base, or of themselves."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain

from torchmend_codemods.analysis import library, names, torch_ops, tying
from torchmend_codemods.analysis.activations import Activations
from torchmend_codemods.analysis.calls import CONSTRUCTORS, Call, outermost, results_of
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import STORES, Gradients
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Kind,
    Op,
    after,
    before,
    definitions,
    identity,
    is_sliced,
    uses,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import GRAD, Place, Places, in_order, overlap
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search, Solver
from torchmend_codemods.analysis.symbols import position
from torchmend_codemods.analysis.values import (
    NOTHING,
    TENSORS,
    Is,
    classes_in,
    is_only,
    kinds,
    leaves,
)

_NO_VIEWS = torch_ops.SAME_OR_COPY | {"values"}
_OWNING = torch_ops.REDUCTIONS | torch_ops.words("clone cat stack mm bmm softmax log_softmax")
_HOLDING = (Kind.COLLECT, Kind.DEFINE)
_IGNORING_VIEWS = torch_ops.METADATA | {"data", "detach"}
_COLLECTING = library.COLLECTING | library.JOINING
# A function, a place that its callers know too, and whether that gets another storage.
_Written = tuple[Function, Place, bool]


class Views:
    def __init__(
        self, program: Program, places: Places, gradients: Gradients, activations: Activations
    ) -> None:
        self._program, self._places, self._gradients = program, places, gradients
        self._activations = activations
        self._returned: Solver[Function, Op] = Solver(self._find_returned)
        self._upwards = Search(self._step_to_callers)

    def _base(self, op: Op) -> Op | None:
        """What `op` is a view of, where autograd knows that and a gradient may flow."""
        program = self._program
        if op.kind in (Kind.ATTRIBUTE, Kind.ITEM) and program.callees(op):
            return self._base_of_call(op)
        is_row = op.kind in (Kind.ELEMENT, Kind.UNPACK, Kind.ITEM)
        if is_row:
            whole = program.operation(op.args[0])
            if (whole and "q" in whole.letters) or self._is_part_of_result(op):
                return self._base(op.args[0])
            # `items[:]` is how lists are copied.
            is_part = is_sliced(op) and bool(op.args[1].args)
            if op.kind is not Kind.ITEM and self._unbound(op.args[0]):
                return self._base(op.args[0])
            if program.local_value(op.args[0]).isdisjoint(TENSORS) and not is_part:
                return None
            return op.args[0] if self._gradients.is_tracked(op.args[0]) else None
        if op.method == "apply" and op.args[1:] and self._is_custom(op.receiver):
            return op.args[1]
        operation = program.operation(op)
        if whole_tensor := self._unbound(op):
            return whole_tensor
        if not operation and op.kind is Kind.CALL:
            return self._base_of_call(op)
        if not operation or "d" not in operation.letters or self._itself(op):
            return None
        return next(filter(self._gradients.is_tracked, operation.aliased), None)

    def _itself(self, op: Op) -> tuple[Op, ...]:
        """What it may give back as it is, be that a view or not."""
        operation = self._program.operation(op)
        if not operation or "d" not in operation.letters:
            return ()
        name = operation.name
        is_same = name in _NO_VIEWS or name.endswith("_") or "dropout" in name
        return operation.aliased if is_same else ()

    def _callees(self, call: Op) -> list[Call]:
        """Also the method of an object that was handed in, where the function has a site."""
        program, given = self._program, identity(call.receiver) if call.method else call
        is_given = given.kind is Kind.PARAMETER and given is not call.function.this
        is_asked = is_given and "data" in call.function.body.named
        return program.callees(call) or (program.known_callees(call) if is_asked else [])

    def _unbound(self, call: Op) -> Op | None:
        """The tracked tensor whose rows the like of `list(x)` or `zip(names, x)` takes."""
        program = self._program
        dotted = program.symbols.callee(call)
        given = library.iterated(dotted, call) if dotted in _COLLECTING else ()
        tensors = (op for op in given if is_only(program.known(op), TENSORS))
        return next(filter(self._gradients.is_tracked, tensors), None)

    def _is_part_of_result(self, op: Op) -> bool:
        """Whether it is an item of what a function of the project returns or yields."""
        if op.kind is not Kind.UNPACK and op.kind is not Kind.ELEMENT:
            return False
        return bool(self._callees(op.args[0])) or self._is_part_of_result(op.args[0])

    def _base_of_call(self, call: Op) -> Op | None:
        """The view that a helper returns, or the argument that a library's call views."""
        if self._views_arguments(call):
            return next(filter(self._gradients.is_tracked, call.inputs[1:]), None)
        functions = (each.function for each in self._callees(call))
        returned = (view for each in functions for view in self._returned.ask(each))
        return min(returned, key=position, default=None)

    def _views_arguments(self, call: Op) -> bool:
        """Whether it builds a distribution, which broadcasts, or runs layers that only reshape."""
        program = self._program
        if dotted := program.symbols.callee(call):
            namespace, _, name = dotted.rpartition(".")
            return namespace.startswith("torch.distributions") and name[0].isupper()
        return call.kind is Kind.CALL and library.may_alias_input(program.local_value(call.args[0]))

    def _find_returned(self, function: Function) -> Iterator[Op]:
        """The views that it returns, of a parameter or of a leaf that its callers know."""
        for result in function.results:
            for view in self._views_in(result):
                if self._is_of_parameter(view) or self._is_of_given_leaf(view):
                    yield view

    def _is_of_given_leaf(self, view: Op) -> bool:
        given = (op for op in self._bases(view) if op.kind in (Kind.PARAMETER, Kind.ATTRIBUTE))
        return any(map(self._gradients.is_leaf, given))

    def _is_of_parameter(self, view: Op) -> bool:
        is_part = view.kind in (Kind.UNPACK, Kind.ELEMENT)
        operation = self._program.operation(view.args[0] if is_part else view)
        if operation:
            is_off = self._program.operations.is_grad_off(view)
            is_kept = any(user.kind is Kind.STORE_ATTRIBUTE for user in view.users)
            value = self._program.known if is_off or is_kept else self._program.local_value
            return any(
                Is.PARAMETER in value(op) or self._is_of_parameter(op)
                for op in map(identity, operation.aliased)
            )
        is_row = is_part and kinds(self._program.local_value(view.args[0])) == {Is.PARAMETER}
        return is_row or view.kind is Kind.CALL

    def _is_custom(self, cls: Op) -> bool:
        """Whether it is an `autograd.Function` that may return its input, or a view of that."""
        classes, named = self._program.classes, self._places.named
        found = (each for each in self._program.symbols.functions(cls) if each.is_class)
        forwards = (method for each in found for method in classes.methods(each, "forward"))
        results = (result for method in forwards for result in method.results)
        return any(
            place.root.kind is Kind.PARAMETER and not place.path
            for op in results
            for place in named(op)
        )

    def chain(self, target: Op) -> Iterator[Op]:
        """The views that lead from a tracked tensor to `target`."""
        found = definitions(target)
        for op in found:
            if base := self._base(op):
                yield op
            for source in (base,) if base else self._itself(op):
                found += [each for each in definitions(source) if each not in found]

    def behind(self, target: Op) -> Iterator[Op]:
        """Like `chain`, for an activation that came through fields, containers and calls."""
        history, has_node = self._activations.history(target), self._activations.has_node
        return (op for op in history if self._base(op) and has_node(op))

    def computed_as_view(self, target: Op) -> Op | None:
        """What may have given it as a view of its own result, as `einsum` and `Linear` do."""
        program = self._program
        found = list(dict.fromkeys((*definitions(target), *self._activations.history(target))))
        for op in found:
            operation, sources = program.operation(op), list[Op]()
            if operation:
                is_own = "e" in operation.letters or operation.name in _OWNING
                if "d" in operation.letters and not is_own and not operation.aliases:
                    is_tracked = any(map(self._gradients.is_tracked, operation.inputs))
                    if is_tracked and operation.name != "index":
                        return op
                sources += operation.aliased if "d" in operation.letters else ()
            elif op.kind is Kind.CALL and not program.operations.is_grad_off(op):
                callees = program.known_callees(op)
                sources += results_of(callees)
                if not callees and op.inputs[1:] and self._activations.runs_layer(op):
                    return op
            elif op.kind is Kind.UNPACK or op.name == "tuple":
                sources += op.args
            found += [e for each in sources for e in definitions(each) if e not in found]
        return None

    def is_brittle(self, view: Op) -> bool:
        """Whether autograd refuses the view once its base has been written."""
        if self._is_part_of_result(view):
            return self.is_brittle(view.args[0])
        is_row = view.kind in (Kind.ELEMENT, Kind.UNPACK) or self._unbound(view)
        operation = self._program.operation(view.args[0] if view.kind is Kind.ITEM else view)
        is_one_of_several = is_row or bool(operation and "q" in operation.letters)
        is_custom = view.method == "apply"
        if is_one_of_several or is_custom or self._program.operations.is_grad_off(view):
            return True
        functions = (call.function for call in self._callees(view))
        inner = (each for function in functions for each in self._returned.ask(function))
        return any(self.is_brittle(each) for each in inner if not self._program.callees(each))

    def is_rebuilt(self, view: Op, target: Op | None) -> bool:
        """Whether a write to `target` gives the view a graph that may differ from its old one.

        The new one leads straight to the base, as that requires grad at the time, and may sum in
        another order. An activation that is only the target itself loses nothing by that.
        """
        if any(map(self._gradients.is_leaf, self._bases(view))):
            return True
        is_own = target is not None and view in self.chain(target)
        return not is_own and self._activations.has_node(view)

    def is_of_flagged(self, view: Op) -> bool:
        """Whether it views a leaf that is no parameter, and so may be a view itself."""
        leaves = filter(self._gradients.is_leaf, self._bases(view))
        return any(Is.PARAMETER not in self._program.known(each) for each in leaves)

    def _bases(self, view: Op) -> Iterator[Op]:
        bases = filter(None, map(self._base, self.chain(view)))
        return (each for base in bases for each in definitions(base))

    @memo
    def _named_views(self, function: Function) -> dict[Op, list[tuple[Op, int]]]:
        """By root: the views that a variable holds, with the operations that they outlast."""
        found: dict[Op, list[tuple[Op, int]]] = {}
        for holder in function.body.variables:
            for view in self._held_views(holder) if holder.function is function else ():
                later = [each for each in holder.users if each.name not in _IGNORING_VIEWS]
                is_captured = any(self._program.symbols.loads(holder))
                during = after(holder) if is_captured else before(later, holder.bit)
                for root in {place.root for place in self._viewed(view)}:
                    found.setdefault(root, []).append((view, during))
        return found

    def _viewed(self, view: Op) -> frozenset[Place]:
        if view.method == "apply":
            return self._places.named(view.args[1])
        if self._is_part_of_result(view):
            return self._viewed(view.args[0])
        is_collected = self._program.symbols.callee(view) in _COLLECTING
        is_run = view.kind is Kind.CALL or self._program.callees(view)
        if not is_run or self._program.operation(view) or is_collected:
            return self._places.named(view)
        if self._views_arguments(view):
            return frozenset().union(*map(self._places.named, view.inputs[1:]))
        return frozenset(
            alias
            for call in self._callees(view)
            for inner in self._returned.ask(call.function)
            for place in self._viewed_in(inner)
            for outer in self._at_caller(place, call)
            for alias in self._places.aliases(outer)
        )

    def _at_caller(self, place: Place, call: Call) -> set[Place]:
        """Also what the function has made, and returns along with its view."""
        returned = (each for op in call.function.results for each in self._places.named(op))
        is_returned = not place.outlives(call.function) and Place(place.root) in returned
        return {Place(call.op, place.path)} if is_returned else self._places.at_caller(place, call)

    def _viewed_in(self, view: Op) -> Iterable[Place]:
        is_nested = view.kind is Kind.CALL and self._program.callees(view)
        return self._places.of(view) if is_nested else self._viewed(view)

    def _held_views(self, holder: Op) -> list[Op]:
        """The value if it is a view, and the views that it puts into a container or an object."""
        program, found = self._program, [holder]
        for op in found:
            is_container = op.kind in _HOLDING or (op.kind is Kind.PHI and op is not holder)
            is_container = is_container or program.symbols.callee(op) in _COLLECTING
            is_container = is_container or program.builds_object(op)
            parts = (op.stored,) if op.kind is Kind.STORE_ITEM else op.inputs * is_container
            same = (each for source in self._itself(op) for each in definitions(source))
            found += [each for each in dict.fromkeys((*parts, *same)) if each not in found]
        return [op for op in found if self._base(op)]

    def used_across(self, write: Op, target: Op) -> Iterator[Op]:
        """The views of `target` that are made before the write, and used after it."""
        roots = (each for each in self._places.of(target) if not each.path)
        leaves = (each for each in roots if self._gradients.is_leaf(each.root))  # An optimizer's.
        return self._across(write, self._places.named(target).union(leaves))

    def _across(self, write: Op, own: Collection[Place]) -> Iterator[Op]:
        function = write.function
        views = self._named_views(function)
        for root in sorted(views.keys() & {place.root for place in own}, key=position):
            for view, during in views[root]:
                if during & write.bit and overlap(self._viewed(view), own):
                    yield view
        for home in dict.fromkeys(place.root.function for place in in_order(own)):
            shared = self._views_of_scope(home) if home is not function else ()
            yield from (view for view in shared if overlap(self._viewed(view), own))
        for start, view, viewed in (*self._stashed.get(function, ()), *self._lent(function)):
            if overlap(viewed, own) and after(start) & write.bit:
                yield view

    @memo
    def _views_of_scope(self, scope: Function) -> list[Op]:
        """Those that its variables hold. An inner function may run while any of them does."""
        named = (each for views in self._named_views(scope).values() for each in views)
        declared = scope.module.declared.values()
        inner = scope.body.defined.values() if any(declared) else ()
        stored = (view for each in inner for view in self._stored_views(each))
        return [*(view for view, during in named if during), *stored]

    @memo
    def _lent(self, function: Function) -> list[tuple[Op, Op, frozenset[Place]]]:
        """Its calls that hand over a parameter, of which the callee keeps a view."""
        program, found = self._program, []
        for op in function.body.ops:
            given = op.inputs[1:] if op.kind is Kind.CALL and not program.operation(op) else ()
            if any(Is.PARAMETER in program.local_value(each) for each in given):
                for call in program.callees(op):
                    closures = map(self._held_views, call.function.body.defined)
                    for view in chain(self._stored_views(call.function), *closures):
                        places = (self._places.at_caller(e, call) for e in self._viewed(view))
                        found.append((op, view, frozenset().union(*places)))
        return found

    @cached_property
    def _stashed(self) -> dict[Function, list[tuple[Op, Op, frozenset[Place]]]]:
        """By function: what leaves a view of a weight in some object, as tying does."""
        program, pending = self._program, []
        for file, offsets in tying.candidates(program.project):
            for function in file.functions_at(offsets):
                views = filter(self._is_of_parameter, self._stored_views(function))
                pending += [(view, view, self._viewed(view)) for view in views]
        found: dict[Function, list[tuple[Op, Op, frozenset[Place]]]] = {}
        for entry in pending:
            start, view, viewed = entry
            if entry in found.setdefault(start.function, []):
                continue
            found[start.function].append(entry)
            outer = _given(viewed, start.function)
            for call in program.graph.callers(start.function, False).calls if outer else ():
                places = (each for place in outer for each in self._places.at_caller(place, call))
                pending.append((call.op, view, frozenset(places)))
        return found

    def askers(self, view: Op) -> Iterator[Op]:
        """Each `autograd.grad` that differentiates by it. A write gives it a new node."""
        program, holders = self._program, [view]
        for holder in holders if program.features.has(Feature.ASKED_GRADIENTS) else ():
            for user, used in uses(holder):
                if self._gradients.is_backward(user) and used is user.argument(1, "inputs"):
                    yield user
                onward = [each for call in program.callees(user) for each in call.parameters(used)]
                is_joined = user.name == "add" and Is.CONTAINER in program.local_value(user)
                onward += [user] * (user.kind is Kind.COLLECT or is_joined)
                if user.kind in STORES and user.stored is used:
                    onward += [user, *program.graph.readers(user)]
                holders += [each for each in onward if each not in holders]

    def in_callers(self, target: Op, is_repointed: bool) -> Op | None:
        """A caller's view that objects. Any does to `set_`; to a write, a brittle or hooked one."""
        given = _given(self._places.named(target), target.function)
        return self._upwards.nearest(*((target.function, place, is_repointed) for place in given))

    def _step_to_callers(self, written: _Written) -> tuple[Op | None, list[_Written]]:
        function, place, is_repointed = written
        following, is_hooked = [], self._gradients.is_hooked
        # A method's name says enough. A function may be called through any variable.
        for call in self._program.graph.callers(function, not function.owner).calls:
            own, caller = self._places.at_caller(place, call), call.op.function
            is_passed = place.root.function is function and not place.path
            given = call.argument(place.root) if is_passed else None
            # Going up, the search meets the object again where it is built.
            made = (each for each in own if each.root.kind is Kind.CALL)
            held = {alias for each in made for alias in self._places.aliases(each)}
            built = (each for each in held if each.root.kind is Kind.CALL)
            # So it does in the constructor, where the search ends.
            new = [each for each in own if each.root is caller.this and caller.name in CONSTRUCTORS]
            older = [*self._across(call.op, own), *self._kept(built)]
            older += (
                view
                for view in (self._stored_views(caller) if new else ())
                if after(view) & call.op.bit and overlap(self._viewed(view), new)
            )
            views = [*older, *(self.chain(given) if given else ())]
            objecting = chain(
                (e for e in views if is_repointed or self.is_brittle(e) or is_hooked(e)),
                (each for each in older if self.is_rebuilt(each, given)),
                filter(self.is_of_flagged, views),
            )
            if view := next(objecting, None):
                return view, []
            if given and is_repointed and (view := self.computed_as_view(given)):
                return view, []
            following += [(caller, each, is_repointed) for each in _given(own, caller)]
        return None, following

    def kept(self, target: Op) -> Iterator[Op]:
        """The views of the tensor that its module, or one around that, stores."""
        return self._kept(self._places.named(target))

    def _kept(self, places: Iterable[Place]) -> Iterator[Op]:
        for root, path in in_order(places):
            atoms = self._program.known(root) if path and GRAD not in path else NOTHING
            for cls in sorted(classes_in(leaves(atoms)), key=repr):
                yield from self._kept_in(cls, path)

    @memo
    def _kept_in(self, cls: Function, path: tuple[str, ...]) -> list[Op]:
        classes, found, owners = self._program.classes, [], [(cls, path)]
        for owner, (name, *rest) in owners:
            inherited = (
                each for base in classes.lineage(owner) for each in base.body.defined.values()
            )
            methods = (
                list(inherited)
                if name == ANY
                else [op.function for op in classes.fields(owner, name)]
            )
            for method in dict.fromkeys(methods):
                mine = [Place(method.this, (name, *rest))] if method.this else []
                found += [
                    view
                    for view in self._stored_views(method)
                    if (name != ANY or self._is_of_parameter(view))
                    and overlap(self._viewed(view), mine)
                ]
                for store in _stores(method) if name == ANY or rest else ():
                    atoms = (
                        leaves(self._program.local_value(store.stored))
                        if name in (ANY, store.name)
                        else ()
                    )
                    parts = sorted(classes_in(atoms), key=repr)
                    inner = [(each, (ANY,) if name == ANY else tuple(rest)) for each in parts]
                    owners += [each for each in inner if each not in owners]
        return found

    @memo
    def _stored_views(self, method: Function) -> list[Op]:
        """Those that go into an attribute or an outer variable, alone or in a container."""
        stored = (store.stored for store in _stores(method) if store.name != "data")
        return [view for op in stored for view in self._views_in(op)]

    def _views_in(self, variable: Op) -> list[Op]:
        """What it, or any of its definitions, is or holds."""
        holders = dict.fromkeys((variable, *definitions(variable)))
        return [view for each in holders for view in self._held_views(each)]

    @cached_property
    def freed(self) -> set[str]:
        """The names of the tensors whose storage is resized, by themselves or by a helper."""
        program, found = self._program, []
        for file in program.project.mentioning("resize_"):
            for member in file.named("resize_") if "storage().resize_" in file.text else ():
                if member.args and member.args[0].method.endswith("storage"):
                    found.append(identity(member.args[0].receiver))
        for op in found:
            given = program.graph.arguments(op) if op.kind is Kind.PARAMETER else ()
            found += [each for each in map(identity, filter(None, given)) if each not in found]
        return {names.name_of(op) for op in found if op.kind is not Kind.PARAMETER}


def _stores(function: Function) -> Iterator[Op]:
    for op in function.body.ops:
        is_outer = op.kind is Kind.STORE_ITEM and outermost(op.args[0]).kind in (
            Kind.ATTRIBUTE,
            Kind.FREE,
        )
        if is_outer or op.kind in (Kind.STORE_ATTRIBUTE, Kind.STORE_FREE):
            yield op


def _given(places: Iterable[Place], function: Function) -> list[Place]:
    """Those that callers may have a view of. Nobody has one of an object under construction."""
    new = function.this if function.name in CONSTRUCTORS else None
    outer = (each for each in places if each.outlives(function) and each.root is not new)
    return in_order({each.coarse for each in outer if not each.is_gradient})
