"""What each expression holds, worked out on demand across functions and files."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import islice

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding, How
from torchmend_codemods.analysis.code.imports import imported_name, spelled_import
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Scope, binding_at, definitions, scope_of
from torchmend_codemods.analysis.code.syntax import dotted, parent
from torchmend_codemods.analysis.tensors import conventions, evidence, library, values
from torchmend_codemods.analysis.tensors.annotations import instance_of
from torchmend_codemods.analysis.tensors.callers import Callers, argument_for
from torchmend_codemods.analysis.tensors.classes import Classes
from torchmend_codemods.analysis.tensors.containers import additions
from torchmend_codemods.analysis.tensors.features import Features
from torchmend_codemods.analysis.tensors.memo import REACH, Memo
from torchmend_codemods.analysis.tensors.names import Names
from torchmend_codemods.analysis.tensors.values import Kind, Role, Value, join, made, sequence
from torchmend_codemods.settings import Settings

_RIVALS = (Kind.PACKED, Kind.ARRAY, Kind.DOUBTFUL)
# Types need a sample of the callers, not all of them.
_CALLER_FILES, _CALLERS = 3, 12


class Inference:
    def __init__(self, project: Project, features: Features, settings: Settings) -> None:
        self._names, self._features, self._settings = Names(project), features, settings
        self._memo = Memo()
        self.classes = Classes(self._named)
        self.callers = Callers(project, self.classes, self.glance)

    def value(self, node: ast.expr) -> Value:
        return self._memo.final.get(node) or self._memo.get(node, self._evaluate)

    def glance(self, node: ast.expr) -> Value:
        """What `node` holds, judged by the code close to it."""
        return self._memo.final.get(node) or self._memo.nearby(node, self._evaluate, 1)

    def local(self, node: ast.expr) -> Value:
        """What `node` holds, judged by its own function and by what is already known."""
        return self._memo.final.get(node) or self._memo.nearby(node, self._evaluate, 0)

    def bound(self, binding: Binding) -> Value:
        return self._memo.get(binding, self._bound)

    def _named(self, node: ast.expr) -> Value:
        """A base class, which is the same however far the question has come."""
        return self._memo.get(node, self._evaluate, self._memo.reach - 1)

    def function(self, call: ast.Call) -> Scope | None:
        """The project's function that `call` runs."""
        callee = self.glance(call.func)
        if callee.scope is None or callee.kind is Kind.FUNCTION:
            return callee.scope
        entry = {Kind.CLASS: "__init__", Kind.NETWORK: "forward", Kind.OBJECT: "__call__"}
        return self._member(callee, entry[callee.kind]).scope if callee.kind in entry else None

    def _evaluate(self, node: ast.expr) -> Value:
        if isinstance(node, (ast.Name, ast.Attribute)):
            return self._variable(node)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Subscript):
            return self._subscript(node)
        if isinstance(node, ast.Constant):
            if isinstance(node.value, (int, float)):
                return values.SCALAR
            return values.NOTHING if node.value is None else values.OTHER
        if isinstance(node, ast.BinOp):
            operands = self.value(node.left), self.value(node.right)
            is_unsure = any(operand.is_unknown for operand in operands)
            if is_unsure and self._features.has_arithmetic_wrapper(scope_of(node).module):
                return values.DOUBTFUL
            return _arithmetic(node, *operands)
        if isinstance(node, ast.UnaryOp):
            negated = isinstance(node.op, ast.Not)
            return values.SCALAR if negated else _arithmetic(node, self.value(node.operand))
        if isinstance(node, ast.Compare):
            return _arithmetic(node, self.value(node.left), values.UNKNOWN)
        if isinstance(node, ast.IfExp):
            return join(map(self.value, (node.body, node.orelse)))
        if isinstance(node, ast.BoolOp):
            return join(map(self.value, node.values))
        if isinstance(node, (ast.NamedExpr, ast.Await, ast.Starred)):
            return self.value(node.value)
        if isinstance(node, syntax.DISPLAYS):
            starred = [isinstance(item, ast.Starred) for item in node.elts]
            pairs = zip(map(self.value, node.elts), starred, strict=True)
            items = [item.item() if star else item for item, star in pairs]
            fixed = isinstance(node, ast.Tuple) and not any(starred)
            return values.record(*items) if fixed else sequence(join(items))
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.GeneratorExp)):
            return sequence(self.value(node.elt))
        if isinstance(node, ast.Dict):
            return sequence(join(map(self.value, node.values)), "dict")
        if isinstance(node, ast.DictComp):
            return sequence(self.value(node.value), "dict")
        return values.OTHER if isinstance(node, ast.JoinedStr) else values.UNKNOWN

    def _variable(self, node: ast.Name | ast.Attribute) -> Value:
        key, scope = dotted(node), scope_of(node)
        if declared := self._declared(key or f".{syntax.last_name(node)}"):
            return declared
        tests = scope.type_tests.get(key, ())
        outcomes = [(self._tested(test), evidence.outcome_at(test, node)) for test in tests]
        for tested, outcome in outcomes:
            if outcome and not tested.is_unknown:
                return self._narrowed(node, tested)
            if outcome is False and tested == values.TENSOR:
                defined = self._defined(node)
                return values.DOUBTFUL if defined.may_be_tensor else defined
        value = self._defined(node)
        rivals = [
            tested for tested, outcome in outcomes if outcome is None and tested.kind in _RIVALS
        ]
        if rivals and value.may_be_tensor:
            return values.DOUBTFUL
        if value.kind not in (Kind.UNKNOWN, Kind.DOUBTFUL) and not self._is_unset(node, value):
            return value
        # Where the code asks whether it has a tensor, it may have something else.
        if any(tested == values.TENSOR for tested, _ in outcomes):
            return values.DOUBTFUL
        return self._by_convention(node, value)

    def _is_unset(self, node: ast.expr, value: Value) -> bool:
        """Whether all that is seen of an attribute is None, so that it is set out of sight."""
        unset = value.kind is Kind.NOTHING or value.items == (values.NOTHING,)
        return unset and isinstance(node, ast.Attribute) and self._memo.is_outermost()

    def _declared(self, key: str) -> Value | None:
        for names, value in (
            (self._settings.not_tensors, values.OTHER),
            (self._settings.tensors, values.TENSOR),
        ):
            if names and any(key == name or key.endswith(f".{name}") for name in names):
                return value
        return None

    def _tested(self, test: ast.Call) -> Value:
        name = syntax.last_name(test.func)
        if name == "isinstance" and len(test.args) == 2:
            return self._annotated(test.args[1])
        return {"is_tensor": values.TENSOR, "hasattr": values.DOUBTFUL}.get(name, values.UNKNOWN)

    def _narrowed(self, node: ast.Name | ast.Attribute, tested: Value) -> Value:
        defined = self._defined(node)
        if defined.kind is not tested.kind:
            # An unknown class that a tensor is tested against is a tensor subclass.
            subclass = tested.kind is Kind.DOUBTFUL and defined.role is Role.PARAMETER
            return defined if subclass else tested
        return defined._replace(
            name=tested.name or defined.name, scope=tested.scope or defined.scope
        )

    def _by_convention(self, node: ast.Name | ast.Attribute, value: Value) -> Value:
        name, scope = syntax.last_name(node), scope_of(node)
        named = conventions.named(name)
        if syntax.call_of(node) and not conventions.may_name_layer(name):
            return value
        if named.kind in (Kind.SCALAR, Kind.OTHER):
            return (
                named if value.is_unknown and self._usage(node).kind is not Kind.TENSOR else value
            )
        if not self._features.uses_torch(scope.module):
            return value
        used = self._usage(node)
        if used.kind in (Kind.PACKED, Kind.ARRAY, Kind.NETWORK):
            return used
        if self._features.has_lookalike(scope.module, name):
            return value
        role = named.innermost().role if value.role is Role.ANY else value.role
        if value.kind is Kind.DOUBTFUL:
            return value
        if used.kind is Kind.TENSOR:
            return used._replace(role=role)
        if named.kind is Kind.TENSOR:
            return named._replace(role=role)
        if value.role is Role.INPUT and conventions.is_forward_input(name):
            packs = self._features.packs_sequences(scope.module)
            return value if packs else values.TENSOR._replace(role=role)
        return value if named.is_unknown else named

    def _usage(self, node: ast.expr) -> Value:
        scope, key = scope_of(node), dotted(node)
        found = definitions(node)
        if len(found) > 1:
            return join(self._used_as(binding, scope.readers(binding)) for binding in found)
        if found and scope_of(found[0].node) is scope:
            return self._used_as(found[0], scope.readers(found[0]))
        return self._used_as((scope, key), None)

    def _used_as(self, variable: Binding | tuple[Scope, str], uses: list[ast.expr] | None) -> Value:
        def decide(_: object) -> Value:
            seen = variable[0].loads(variable[1]) if isinstance(variable, tuple) else uses or []
            for shows, value in (
                (evidence.shows_packed, values.PACKED),
                (evidence.shows_array, values.ARRAY),
                (evidence.shows_tensor, values.TENSOR),
                (self._becomes_data, values.TENSOR),
                (evidence.shows_network, values.NETWORK),
            ):
                if any(map(shows, seen)):
                    return value
            return values.UNKNOWN

        return self._memo.get(("usage", variable), decide)

    def _becomes_data(self, use: ast.expr) -> bool:
        statement = parent(use)
        if not isinstance(statement, ast.Assign):
            return False
        target = statement.targets[0]
        is_data = isinstance(target, ast.Attribute) and target.attr == "data"
        return is_data and self.value(getattr(target, "value", use)).kind is Kind.TENSOR

    def _defined(self, node: ast.Name | ast.Attribute) -> Value:
        found = definitions(node)
        if isinstance(node, ast.Attribute):
            if node.attr == "data" and self.value(node.value).innermost().kind is Kind.TENSOR:
                return self._attr(node)
            certain = any(b.when <= syntax.begin(node) and b.dominates(node) for b in found)
            value = join(map(self.bound, found))
            if not certain or value.is_unknown:
                value = join([value if not value.is_unknown else values.NOTHING, self._attr(node)])
            return value
        if found:
            imported = [binding for binding in found if binding.how is How.IMPORTED]
            return join(map(self.bound, imported[:1] or found))
        if name := spelled_import(node):
            return Value(Kind.EXTERNAL, name)
        return self._resolved(self._names.export(scope_of(node).module, node.id))

    def _resolved(self, found: Value | list[Binding]) -> Value:
        return found if isinstance(found, Value) else join(map(self.bound, found))

    def _attr(self, node: ast.Attribute) -> Value:
        name, module = node.attr, scope_of(node).module
        owner = self.value(node.value)
        if owner.kind is Kind.EXTERNAL:
            return self._resolved(self._names.lookup(f"{owner.name}.{name}", module))
        if owner.kind is Kind.MODULE and owner.scope:
            return self._resolved(self._names.lookup(f"{owner.name}.{name}", owner.scope.module))
        if owner.kind is Kind.CONTAINER and owner.item().kind is Kind.TENSOR:
            owner = owner.item()
        if owner.kind is Kind.TENSOR:
            if name in vocab.VIEWS or name == "data":
                return owner if name == "data" else owner.item()
            if name in vocab.METADATA:
                return values.SCALAR if name == "shape" else values.OTHER
        member = self._member(owner, name)
        if not member.is_unknown:
            return member
        if owner.kind in (Kind.OTHER, Kind.PACKED):
            return values.DOUBTFUL if conventions.named(name).kind is Kind.TENSOR else member
        if name == "grad" and owner.may_be_tensor and self._features.uses_torch(module):
            lookalike = self._features.has_lookalike(module, name)
            return member if lookalike else values.GRADIENT._replace(origins=owner.origins)
        if table := library.table(name, syntax.last_name(node.value)):
            return table
        if name == "module" and owner.name.endswith("Parallel"):
            return owner.item()
        if (role := _layer_role(name)) and self._features.uses_torch(module):
            origins = owner.origins if owner.kind is Kind.NETWORK else frozenset()
            return Value(Kind.TENSOR, role=role, member=name, origins=origins)
        if name == "data" or (
            member.kind is Kind.UNKNOWN and owner.scope and owner.kind is Kind.OBJECT
        ):
            return member
        return self._memo.get((module, name), lambda _: self._assigned_anywhere(node), 1)

    def _assigned_anywhere(self, node: ast.Attribute) -> Value:
        """Judge an attribute of an unknown object by the module's attributes of that name."""
        stores = scope_of(node).module.stores(node.attr)[:_CALLERS]
        value = join(self.bound(binding_at(store)) for store in stores)
        if value.innermost().kind not in (Kind.TENSOR, Kind.NETWORK):
            return values.UNKNOWN
        return value._replace(origins=frozenset())

    def _member(self, owner: Value, name: str) -> Value:
        if owner.kind is Kind.ARRAY:
            return owner
        if owner.kind is Kind.PACKED and name == "data":
            return values.TENSOR
        cls = owner.scope
        if cls is None or not cls.is_class:
            return values.UNKNOWN
        fields = self.classes.fields(cls, name)
        is_method = bool(fields) and fields[0].how is How.DEFINED
        return self._memo.get((cls, name), lambda _: self._field(cls, name), not is_method)

    def _field(self, cls: Scope, name: str) -> Value:
        fields = self.classes.fields(cls, name)
        value = join(map(self.bound, fields))
        if value.kind is Kind.FUNCTION and value.scope:
            is_property = any("property" in name for name in value.scope.decorators)
            return self._returned(value.scope) if is_property else value
        if value.is_unknown and (call := self.classes.registration(cls, name)):
            given, how = self.value(call.args[1]), syntax.last_name(call.func)
            if how == "register_module":
                return given
            role = Role.BUFFER if how == "register_buffer" else Role.PARAMETER
            return made(role, call)._replace(origins=given.origins | {call})
        if value.kind is Kind.NOTHING and not name.startswith("__"):
            # A mixin or a base class leaves the attribute to those that derive from it.
            heirs = islice(self.callers.subclasses(cls, f"self.{name} ="), _CALLER_FILES)
            fields = [field for heir in heirs for field in self.classes.fields(heir, name)]
            value = join(map(self.bound, fields))
            value = value if value.innermost().kind is Kind.TENSOR else values.UNKNOWN
        if value.role is Role.CREATED:
            value = value._replace(role=Role.BUFFER)
        return value if fields else values.UNKNOWN

    def _bound(self, binding: Binding) -> Value:
        if isinstance(binding.node, ast.alias):
            module = scope_of(binding.node).module
            return self._resolved(self._names.lookup(imported_name(binding.node), module))
        if isinstance(binding.node, (ast.ExceptHandler, ast.pattern)):
            return values.DOUBTFUL
        if binding.how is How.DEFINED:
            return self._names.definition(binding)
        declared = self._annotated(binding.annotation) if binding.annotation else values.UNKNOWN
        if declared.kind is Kind.TENSOR and declared.role is Role.ANY:
            name = syntax.last_name(binding.node) or getattr(binding.node, "arg", "")
            declared = declared._replace(role=conventions.named(name).innermost().role)
        if isinstance(binding.node, ast.arg) and binding.how is How.PARAMETER:
            return self._parameter(binding.node, declared)
        if binding.value is None or not isinstance(binding.node, ast.expr):
            return declared
        value = self.value(binding.value)
        if binding.how is How.AUGMENTED:
            before = join(map(self.bound, definitions(binding.node)))
            updated = _arithmetic(binding.value, before, value)
            return before if before.kind is Kind.TENSOR else updated
        if binding.how is How.ITERATED:
            value = library.iterate(value)
        for position in binding.path:
            value = sequence(value.item()) if position is None else value.item(position)
        if value.kind is Kind.CONTAINER and binding.how is How.ASSIGNED:
            value = self._filled(binding, value)
        promised = declared.innermost()
        agrees = promised.is_unknown or promised.kind is value.innermost().kind
        return value if agrees or value.kind is Kind.TENSOR else declared

    def _filled(self, binding: Binding, container: Value) -> Value:
        for addition in additions(binding):
            item = self.value(addition.value)
            item = item.item() if addition.spread else item
            for _ in range(addition.depth):
                item = sequence(item)
            container = sequence(
                join([container.item(), item]), "dict" if container.name == "dict" else ""
            )
        return container

    def _annotated(self, annotation: ast.expr) -> Value:
        return instance_of(annotation, self._annotation_name, self._instance)

    def _annotation_name(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return self._resolved(self._names.export(scope_of(node).module, node.value))
        return self.value(node)

    def _instance(self, cls: Scope) -> Value:
        lineage = self.classes.lineage(cls)
        role = Role.PARAMETER if lineage.derives_from("Parameter") else Role.ANY
        return Value(lineage.kind, scope=cls, role=role)

    def _parameter(self, parameter: ast.arg, declared: Value) -> Value:
        function = scope_of(parameter)
        if parameter.arg == function.self_name and function.owner:
            on_class = "classmethod" in function.decorators or function.name == "__new__"
            cls = function.owner
            return Value(Kind.CLASS, scope=cls) if on_class else self._instance(cls)
        signature = parent(parameter)
        assert isinstance(signature, ast.arguments)
        if parameter in (signature.vararg, signature.kwarg):
            return sequence(declared, "dict" if parameter is signature.kwarg else "")
        if function.name == "backward" and "staticmethod" in function.decorators:
            return declared if parameter is function.parameters[0] else values.GRADIENT
        if function.name == "forward" and function.owner:
            is_input = declared.may_be_tensor and "staticmethod" not in function.decorators
            return declared._replace(role=Role.INPUT) if is_input else declared
        if not declared.is_unknown and (declared.kind is not Kind.NETWORK or declared.scope):
            return declared
        if declared.is_unknown and conventions.is_setting(parameter.arg):
            return declared
        passed = self._memo.get(("passed", parameter), lambda _: join(self._passed(parameter)), 1)
        if declared.kind is Kind.NETWORK:
            return passed if passed.kind is Kind.NETWORK else declared
        if passed.kind is Kind.NOTHING:
            default = _default(parameter, signature)
            is_number = default is not None and self.value(default).kind is Kind.SCALAR
            return values.SCALAR if is_number else values.UNKNOWN
        return passed

    def _passed(self, parameter: ast.arg) -> Iterator[Value]:
        # Only the first steps of a question are worth opening other files.
        files = _CALLER_FILES if self._memo.has_reach(REACH - 2) else 0
        references = self.callers.references(scope_of(parameter), files)
        for reference in islice(references, _CALLERS):
            if reference.certain and reference.call:
                if given := argument_for(parameter, reference.call):
                    yield self.value(given)
            elif reference.certain and (call := syntax.call_taking(reference.node)):
                applied = syntax.method_call(call)
                if applied and applied[1] == "apply":
                    yield values.NETWORK._replace(origins=self.value(applied[0]).origins)

    def _subscript(self, node: ast.Subscript) -> Value:
        container, key = self.value(node.value), syntax.literal(node.slice)
        if isinstance(node.slice, ast.Slice):
            if container.kind is Kind.CONTAINER:
                return sequence(container.item())
            return container.item()
        if not isinstance(key, str):
            return container.item(key if isinstance(key, int) else None)
        if container.kind is Kind.CONTAINER and not container.item().is_unknown:
            return container.item()
        named = conventions.named(key)
        trusted = container.is_unknown or container.kind is Kind.CONTAINER
        uses_torch = self._features.uses_torch(scope_of(node).module)
        return named if trusted and uses_torch else values.UNKNOWN

    def _call(self, call: ast.Call) -> Value:
        if dotted(call.func) == "super":
            cls = next(filter(None, (scope.owner for scope in scope_of(call).chain())), None)
            bases = self.classes.lineage(cls).classes[1:] if cls else ()
            return self._instance(bases[0]) if bases else values.OTHER
        method = syntax.method_call(call)
        if method:
            receiver = self.value(method[0])
            static = receiver.kind in (Kind.EXTERNAL, Kind.MODULE)
            is_inherited = (
                receiver.kind is Kind.ARRAY or self._member(receiver, method[1]).is_unknown
            )
            if not static and is_inherited:
                result = library.method_result(receiver, method[1], call, self.value)
                if result.kind is not Kind.UNKNOWN or receiver.kind is not Kind.NETWORK:
                    return result
        callee = self.value(call.func)
        if callee.kind is Kind.EXTERNAL:
            return library.external_call(callee.name, call, self.value)
        if callee.kind is Kind.CLASS and callee.scope:
            return self._construct(callee.scope, call)
        if callee.kind is Kind.OTHER and callee.name == "class":
            return values.OTHER
        if callee.kind is Kind.NETWORK:
            return self._forward(callee, call)
        function = self.function(call)
        return self._returned(function) if function else values.UNKNOWN

    def _construct(self, cls: Scope, call: ast.Call) -> Value:
        instance = self._instance(cls)
        parts = [self.local(given) for given in syntax.arguments(call) if dotted(given)]
        wrapped = [p.origins for p in parts if p.kind in (Kind.NETWORK, Kind.TENSOR, Kind.OBJECT)]
        origins = frozenset([call]).union(*wrapped) if all(wrapped) else frozenset()
        return instance._replace(origins=origins)

    def _forward(self, network: Value, call: ast.Call) -> Value:
        given = self.value(call.args[0]).kind if call.args else Kind.NOTHING
        output = made(Role.COMPUTED, call)
        if network.name in vocab.RECURRENT_LAYERS:
            packs = self._features.packs_sequences(scope_of(call).module)
            sequences = {Kind.TENSOR: output, Kind.PACKED: values.PACKED}
            return values.record(sequences.get(given, values.DOUBTFUL if packs else output), output)
        if given is Kind.PACKED:
            return values.DOUBTFUL
        function = self.function(call) if network.scope else None
        returned = self._returned(function) if function else values.UNKNOWN
        return output if returned.is_unknown else returned

    def _returned(self, function: Scope) -> Value:
        def compute(_: object) -> Value:
            annotation = getattr(function.node, "returns", None)
            declared = self._annotated(annotation) if annotation else values.UNKNOWN
            if not declared.is_unknown:
                return declared
            results = [result for result in function.index.results if result.value]
            produced = [self.value(result.value) for result in results if result.value]
            if any(isinstance(result, ast.Yield) for result in results):
                return sequence(join(produced))
            return join(produced) if produced else values.UNKNOWN

        return self._memo.get(function, compute, 1)


def _arithmetic(node: ast.expr, *operands: Value) -> Value:
    kinds = {operand.kind for operand in operands} - {Kind.NOTHING}
    # A class of its own may overload the operator.
    if kinds & {Kind.OBJECT, Kind.NETWORK} or operands[0].kind is Kind.DOUBTFUL:
        return values.DOUBTFUL
    if Kind.TENSOR in kinds:
        return made(Role.COMPUTED, node)
    if Kind.CONTAINER in kinds:
        return sequence(join(o.item() for o in operands if o.kind is Kind.CONTAINER))
    if Kind.ARRAY in kinds:
        return values.ARRAY if kinds <= {Kind.ARRAY, Kind.SCALAR} else values.DOUBTFUL
    return values.SCALAR if kinds == {Kind.SCALAR} else values.UNKNOWN


def _layer_role(name: str) -> Role | None:
    if name in vocab.PARAMETER_MEMBERS or name.startswith(
        ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    ):
        return Role.PARAMETER
    return Role.BUFFER if name in vocab.BUFFER_MEMBERS else None


def _default(parameter: ast.arg, signature: ast.arguments) -> ast.expr | None:
    positional = [*signature.posonlyargs, *signature.args]
    defaults = [
        *zip(reversed(positional), reversed(signature.defaults), strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    return next((default for named, default in defaults if named is parameter), None)
