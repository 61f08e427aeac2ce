"""Whether any code of the project can keep a tensor's storage, other than through that tensor.

The search starts from all that may be the tensor or hold it, and follows every use. Each use must
be one of the few that are known to be harmless. Any other is an *escape*, which ends the search.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.calls import is_spread
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Kind,
    Op,
    before,
    bits,
    definitions,
    identity,
)
from torchmend_codemods.analysis.layouts import Layouts
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.temporaries import CONSUMING, Temporaries, is_seed
from torchmend_codemods.analysis.torch_ops import Operation, words
from torchmend_codemods.analysis.values import (
    TENSORS,
    Instance,
    Is,
    Method,
    Outside,
    is_only,
    kinds,
    leaves,
)

_LOOKING = CONSUMING - {"copy.deepcopy", "type"} | words(
    "torch.is_tensor torch.autograd.grad torch.autograd.backward torch.nn.utils.clip_grad_norm_ "
    "torch.nn.utils.clip_grad_value_"
)
# Their result holds the very objects that they are given, and so sees a new storage too.
_HOLDING = words("copy.deepcopy type super torch.compile") | {
    f"torch.nn.{name}" for name in ("Sequential", "ModuleList", "ModuleDict", "DataParallel")
}
_HOLDING |= {"torch.nn.parallel.DistributedDataParallel"}
# These libraries have no parameters of their own to hand out.
_PLAIN_LIBRARIES = (
    *("math.", "numpy.", "random.", "time.", "os.", "argparse.", "torch.utils.data."),
    *("torchvision.datasets.", "torchvision.transforms."),
)
_HARMLESS_METHODS = (
    torch_ops.MODULE_METHODS - {"share_memory", "flatten_parameters"}
    | library.CONTAINER_METHODS
    | words("step add_param_group append extend insert")
)
_METHODS = {ANY, *torch_ops.MODULE_METHODS, *torch_ops.TABLE}
_KNOWN = _LOOKING | _HOLDING | library.ITERATING
_OF_OPTIMIZERS = words("param_groups state defaults")
_EMPTY_BASES = words("object abc.ABC torch.nn.Module")
_NO_STORAGE = torch_ops.METADATA | words("grad requires_grad is_leaf")
_PASSING = frozenset((Kind.PHI, Kind.NARROW, Kind.COLLECT, Kind.ENTER))
_IDLE = frozenset((Kind.ASSERT, Kind.EXIT, Kind.DEFINE))

# Where a use hands the tensor, or its holder, on to. None for an escape.
_Onward = list[Op] | None


class Escapes:
    def __init__(self, program: Program, layouts: Layouts, temporaries: Temporaries) -> None:
        self._program, self._layouts, self._temporaries = program, layouts, temporaries

    @cached_property
    def ops(self) -> list[Op]:
        modules = self._program.project.modules.values()
        return [op for file in modules for each in file.functions() for op in each.body.ops]

    def is_private_parameter(self, target: Op) -> bool:
        foreign = self._foreign
        return foreign is not None and target not in foreign and target in self._parameters

    def is_private_leaf(self, makers: frozenset[Op], store: Op) -> bool:
        return self._reach(makers, store) is not None

    @cached_property
    def _foreign(self) -> set[Op] | None:
        """What may come from code that is not in sight, and may share storage from the start."""
        return self._reach(filter(self._is_foreign, self.ops))

    def _is_foreign(self, op: Op) -> bool:
        program = self._program
        dotted = program.symbols.callee(op)
        named = program.symbols.dotted(op)
        if named.count(".") > named.startswith("torch.") and _is_handed_on(op):
            dotted = named
        is_known = dotted in _KNOWN or _builds(dotted)
        is_known = (is_known and not _may_adopt(dotted, op)) or dotted.startswith(_PLAIN_LIBRARIES)
        return bool(dotted and not is_known and not program.operation(op)) or op.name == "grad_fn"

    @cached_property
    def _parameters(self) -> set[Op]:
        """All that may be a parameter or hold one; nothing if any escapes."""
        treated = [
            each for op in self.ops for leaf in self._leaves(op) for each in definitions(leaf)
        ]
        made = filter(self._layouts.is_floating, filter(self._layouts.is_dense, treated))
        reached = self._reach([*filter(self._gives_parameters, self.ops), *made]) or set()
        bases = (self._program.classes.outside_bases(f) for f in self._functions if f.is_class)
        is_whole = (
            all(op in reached or op.kind is Kind.CONSTANT for op in treated)
            and all(
                name.startswith(("torch.", "abc.", "object")) for each in bases for name in each
            )
            and not any(map(self._optimises_plain_tensor, self.ops))
            and not any(map(self._hands_on_maker, self.ops))
        )
        return reached if is_whole else set()

    def _hands_on_maker(self, op: Op) -> bool:
        """Whether `nn.Parameter` itself goes somewhere, and so may wrap any tensor unseen."""
        symbols = self._program.symbols
        is_maker = symbols.dotted(op).endswith(".Parameter") and _is_handed_on(op)
        return is_maker and any(symbols.callee(user) != "isinstance" for user in op.users)

    def _leaves(self, op: Op) -> Iterator[Op]:
        """The tensors that an operation makes into parameters, or treats as such."""
        operation = self._program.operation(op)
        if op.kind is Kind.STORE_ATTRIBUTE:
            yield from op.args[:1] * (op.name in ("requires_grad", "grad"))
            yield from op.args[1:] * (op.name in torch_ops.PARAMETER_NAMES)
        elif operation and operation.name == "requires_grad_":
            yield from operation.operands[:1]
        elif operation and (operation.name == "Parameter" or operation.grad_flag):
            yield op

    def _optimises_plain_tensor(self, call: Op) -> bool:
        """Whether an optimizer's "params" may get something that the search did not start from."""
        program, cls = self._program, call.function.owner
        bases = program.classes.outside_bases(cls) if cls and call.method == "__init__" else ()
        built = (program.symbols.callee(call), *bases)
        is_optimizer = any(re.fullmatch(r"torch\.optim\.(optimizer\.)?\w+", name) for name in built)
        given = call.inputs[1:2] if is_optimizer or call.method == "add_param_group" else ()
        for op in given:
            is_unused = op.kind is Kind.PARAMETER and not program.graph.arguments(op)
            held = leaves(program.value(op))
            if not is_unused and not held.isdisjoint(TENSORS - {Is.PARAMETER} | {Is.UNKNOWN}):
                return True
        return False

    def _gives_parameters(self, op: Op) -> bool:
        """Whether it is a class of modules or the like, or something that a library may pass."""
        function = op.function
        if op.kind is Kind.PARAMETER:
            is_unseen = function.name != "forward" and function in self._exposed
            return is_unseen or op is function.this
        symbols, defined = self._program.symbols, function.body.defined.get(op)
        return (
            _builds(symbols.dotted(op))
            or symbols.callee(op) == "super"
            or bool(defined and defined.is_class)
        )

    def _reach(self, sources: Iterable[Op], store: Op | None = None) -> set[Op] | None:
        """All that may be one of the sources or hold one; None if any escapes.

        An escape that can only follow the `store`, in the function that made the tensor, is none.
        """
        if not self._is_readable:
            return None
        pending = list(sources)
        reached, last = set(pending), self._after_last(pending, store)
        for op in pending:
            onward = self._named(op)
            for user in op.users:
                found = None if store and self._gives_away(user, op) else self._use(user, op)
                if found is None and not (
                    store and user.function is store.function and last & user.bit
                ):
                    return None
                onward += found or ()
            pending += [each for each in dict.fromkeys(onward) if each not in reached]
            reached.update(onward)
        return reached

    def _gives_away(self, user: Op, used: Op) -> bool:
        """Whether a library may hand a leaf out, to where only the search for parameters looks."""
        if user.kind in (Kind.RETURN, Kind.YIELD):
            return user.function in self._handed_on
        return _is_super(user) or (user.kind is Kind.STORE_ATTRIBUTE and used is user.args[1])

    def _after_last(self, makers: list[Op], store: Op | None) -> int:
        """The operations that the store cannot follow, unless the tensor is made anew."""
        if store is None or makers != [identity(store.args[0])]:
            return 0
        return ~before([store], bits(makers)) & ~store.bit

    def _named(self, op: Op) -> list[Op]:
        """Where other functions get a value by its variable, or as a default."""
        found = [*self._program.symbols.loads(op), *self._defaults[op]]
        for name in op.function.body.variables.get(op, ()) if op.function.is_class else ():
            found += self._reads[name]
        return found

    def _use(self, user: Op, used: Op) -> _Onward:
        kind = user.kind
        if kind in _PASSING:
            return None if isinstance(user.node, ast.pattern) else [user]
        if kind in (Kind.ELEMENT, Kind.UNPACK, Kind.ITEM):
            if user.args[0] is not used:
                return [] if self._keeps_no_stranger(user.args[0]) else None
            is_keyed = kind is Kind.ITEM and type(user.args[1].literal) is str
            return self._item(user, [] if is_keyed else [used])
        if kind is Kind.ATTRIBUTE:
            return self._member(user) if user.args[0] is used else []
        if kind in (Kind.STORE_ATTRIBUTE, Kind.STORE_ITEM, Kind.STORE_FREE):
            return self._store(user, used)
        if kind in (Kind.RETURN, Kind.YIELD):
            return self._result(user.function)
        if operation := self._temporaries.operation(user, used):
            return self._operand(user, operation, used)
        if kind is Kind.CALL:
            return self._argument(user, used) if used in user.inputs[1:] else self._call(user)
        return [] if kind in _IDLE or (kind is Kind.OPAQUE and user.name != "key") else None

    def _keeps_no_stranger(self, container: Op) -> bool:
        """Whether a key that it is given can be found only where the search looks anyway."""
        return self._is_of_optimizer(container) or is_only(self._program.known(container), TENSORS)

    def _is_of_optimizer(self, op: Op) -> bool:
        return op.kind is Kind.ATTRIBUTE and op.name in self._optimizer_fields

    @cached_property
    def _optimizer_fields(self) -> frozenset[str]:
        """Those of their names that the project gives to nothing else."""
        stored = (op.name for op in self.ops if op.kind is Kind.STORE_ATTRIBUTE)
        declared = (f.body.bindings for f in self._functions if f.is_class)
        return _OF_OPTIMIZERS.difference(stored, *declared)

    def _alias(self, op: Op) -> _Onward:
        return None if self._temporaries.is_kept(op) else []

    def _item(self, op: Op, containers: Iterable[Op]) -> _Onward:
        """The items of a tensor are views of it."""
        for container in containers:
            value = self._program.known(container)
            has_rows = Is.UNKNOWN in value or not kinds(value) or not value.isdisjoint(TENSORS)
            if has_rows and not self._is_of_optimizer(container) and self._alias(op) is None:
                return None
        return [op]

    def _member(self, member: Op) -> _Onward:
        program, name = self._program, member.name
        owner = kinds(program.known(member.args[0]))
        if owner and all(isinstance(a, Instance) and self._defines(a.cls, member) for a in owner):
            return []  # It is followed from where it is stored, or returned.
        if name in _NO_STORAGE or program.symbols.dotted(member):
            return []
        if name in torch_ops.VIEW_ATTRIBUTES:
            return self._alias(member)
        call = next(member.calls(), None)
        if call is None or len(member.users) > 1:
            # A bound method may be called anywhere.
            return None if call or name in _METHODS else [member]
        if operation := program.operation(call):
            return self._operand(call, operation, member.args[0])
        if name == "state_dict" and owner != {Is.RECORD}:
            return None if call.inputs[1:] else self._alias(call)
        return [call] if name in _HARMLESS_METHODS or _is_super(call) else None

    def _defines(self, cls: Function, member: Op) -> bool:
        """Whether it can only be what the project gave the class, and no field of a layer's."""
        classes, name = self._program.classes, member.name
        is_own = any(member.calls()) or _EMPTY_BASES.issuperset(classes.outside_bases(cls))
        return is_own and classes.defines(cls, name)

    def _store(self, store: Op, used: Op) -> _Onward:
        if store.kind is Kind.STORE_FREE:
            return self._program.graph.readers(store)
        container, value = store.args[:2]
        if store.kind is Kind.STORE_ITEM:
            if is_only(self._program.local_value(container), TENSORS):
                return [store] * (used is container)
            is_held = used not in store.args[1:] or isinstance(store.node, _COMPREHENSIONS)
            return [store] if is_held or self._is_of_optimizer(container) else None
        if used is value:
            is_storage = store.name in ("data", "grad", ANY)
            return None if is_storage else [*self._reads[store.name], *self._reads[ANY]]
        if store.name != "data" or store.node is store.statement:  # As for `x.data += v`.
            return []
        layouts = self._layouts
        is_new = layouts.is_update(container, value, trusts_twins=True) or layouts.is_dense(value)
        return [] if is_new and self._temporaries.is_only_for(store) else None

    def _result(self, function: Function) -> _Onward:
        if function.is_wrapped or (function.name.startswith("__") and function.name != "__call__"):
            return None
        if function.has_decorator("property"):
            return self._reads[function.name]
        found = list(self._callers[function])
        if function.name in ("forward", "__call__") or function in self._handed_on:
            # A layer that gets the result next may give a view of it.
            return None if self._keeps_unseen_result else found + self._layer_inputs
        return found + [call for op in self._reads[function.name] for call in op.calls()]

    def _operand(self, op: Op, operation: Operation, used: Op) -> _Onward:
        name = operation.name
        if name == "set_" or operation.letters in (torch_ops.UNKNOWN_FUNCTION, "m"):
            is_known = name in ("backward", "register_hook", *torch_ops.METADATA)
            return [] if is_known and not is_seed(self._program, op, used) else None
        if used not in operation.aliased and used is not operation.adopted:
            return []
        if name in torch_ops.SAME_OR_COPY or name.endswith("_") or "out" in operation.keywords:
            return None if name in torch_ops.RESHAPES else [op]
        return self._alias(op)

    def _call(self, call: Op) -> _Onward:
        """A class gives a holder. A layer gives no parameter, unless the project returns one."""
        value = self._program.known(call.args[0])
        may_build = any(
            atom is Is.UNKNOWN or isinstance(atom, (Outside, Function)) for atom in value
        )
        return [call] * (may_build or not kinds(value))

    def _argument(self, call: Op, used: Op) -> _Onward:
        dotted = self._program.symbols.callee(call)
        if callees := self._temporaries.callees(call):
            return [each for callee in callees for each in callee.parameters(used)] or None
        if is_seed(self._program, call, used):
            return None
        if dotted in _LOOKING or dotted.startswith("math."):
            return []
        if dotted in library.ITERATING:
            return self._item(call, [used] * (used in library.iterated(dotted, call)))
        if dotted in _HOLDING or (dotted.startswith("torch.optim.") and _builds(dotted)):
            return [call]
        if dotted:
            return None
        is_known = call.method in ("format", "append", "extend", "insert") or _is_super(call)
        return [] if is_known or self._temporaries.consumes(call) else None

    @cached_property
    def _layer_inputs(self) -> list[Op]:
        passes = (each for each in self._functions if each.name == "forward")
        return [op for each in passes for op in each.body.parameters.values()]

    @cached_property
    def _keeps_unseen_result(self) -> bool:
        return any(map(self._temporaries.is_kept, filter(self._is_unresolved, self.ops)))

    def _is_unresolved(self, op: Op) -> bool:
        program = self._program
        if op.kind is not Kind.CALL or program.symbols.callee(op) or program.operation(op):
            return False
        return not self._temporaries.callees(op) and op.method not in _HARMLESS_METHODS

    @cached_property
    def _is_readable(self) -> bool:
        return all(file.top and file.is_readable for file in self._program.project.modules.values())

    @cached_property
    def _defaults(self) -> dict[Op, list[Op]]:
        found = defaultdict(list)
        for function in self._functions:
            for name, default in function.defaults.items():
                found[default].append(function.body.parameters[name])
        return found

    @cached_property
    def _functions(self) -> list[Function]:
        return list(dict.fromkeys(op.function for op in self.ops))

    @cached_property
    def _reads(self) -> dict[str, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            if op.kind is Kind.ATTRIBUTE:
                found[op.name].append(op)
        return found

    @cached_property
    def _callers(self) -> dict[Function, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for call in self._temporaries.callees(op):
                found[call.function].append(op)
        return found

    @cached_property
    def _handed_on(self) -> set[Function]:
        """The functions that are used as values."""
        found: set[Function] = set()
        for op in self.ops:
            is_name = op.kind in (Kind.DEFINE, Kind.FREE, Kind.IMPORT, Kind.ATTRIBUTE)
            if is_name and _is_handed_on(op):
                atoms = self._program.local_value(op)
                found |= {
                    a.function if isinstance(a, Method) else a
                    for a in atoms
                    if isinstance(a, (Function, Method))
                }
        return found

    @cached_property
    def _exposed(self) -> set[Function]:
        """The functions that something unseen may call."""
        return self._handed_on | {f for f in self._functions if not self._callers[f]}


_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _builds(dotted: str) -> bool:
    """Whether it is the name of one of torch's layers, optimizers or schedulers."""
    namespace, _, name = dotted.rpartition(".")
    is_ours = namespace in ("torch.nn", "torch.optim", "torch.optim.lr_scheduler")
    return is_ours and name[0].isupper() and name != "Parameter"


def _may_adopt(dotted: str, call: Op) -> bool:
    """Whether a loss or an embedding may keep the very tensor that it is given as its weight."""
    if dotted.endswith("Loss"):
        return any(each.kind is not Kind.CONSTANT for each in call.inputs[1:])
    return "Embedding" in dotted and bool(call.args[4:] or any(map(is_spread, call.args)))


def _is_handed_on(op: Op) -> bool:
    """Whether anything but a call of it, or a look at an attribute, uses it."""
    own = (Kind.CALL, Kind.ATTRIBUTE)
    return any(user.kind not in own or op in user.inputs[1:] for user in op.users)


def _is_super(call: Op) -> bool:
    return call.method == "__init__" and call.receiver.kind is Kind.CALL
