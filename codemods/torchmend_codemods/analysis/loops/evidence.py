"""What the code that computes a value shows: its dtype, a leading 1, a gradient, a trace."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from functools import partial

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.calls import results_of
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Key,
    Kind,
    Op,
    definitions,
    identity,
    is_sliced,
    key,
    uses,
)
from torchmend_codemods.analysis.loops import allocations, layers
from torchmend_codemods.analysis.loops.callers import arguments, passed
from torchmend_codemods.analysis.loops.fills import LOOPS, Fill
from torchmend_codemods.analysis.loops.search import is_bookkeeping
from torchmend_codemods.analysis.loops.sizes import Sizes, number
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import words
from torchmend_codemods.analysis.values import (
    NUMBER,
    TENSORS,
    UNKNOWN,
    Inside,
    Instance,
    Is,
    Layer,
    Method,
    Value,
    is_only,
    item,
    kinds,
)

_PARTS = (Kind.ITEM, Kind.UNPACK, Kind.ELEMENT, Kind.NARROW, Kind.STORE_ITEM)
_FILLING = words("update setdefault add")  # Lowering spells out the methods of lists.
_RESHAPING = words("view reshape expand")
_MAKING = torch_ops.FACTORIES | torch_ops.NEW
_LOWERING = words("squeeze flatten view_as expand_as mm gather")
_MOVING = torch_ops.MOVES | words("to type type_as")
_ROW_MAJOR = torch_ops.FACTORIES - {"tensor"} | words("contiguous new_zeros new_ones new_empty")
_ORDER_KEEPING = (
    allocations.CONVERSIONS
    | torch_ops.LIKE
    | torch_ops.REDUCTIONS
    | words(
        "view reshape unsqueeze squeeze detach data requires_grad_ Variable Parameter cat stack "
        "matmul mm bmm softmax log_softmax"
    )
)
_PLAIN_LAYERS = layers.SAME_SHAPE | layers.WEIGHTED
_PRODUCTS = words("matmul mm bmm mv dot addmm linear")
# Their other operands are sizes or indices, or must have the dtype of the first.
_UNPROMOTING = (
    _PRODUCTS
    | _MAKING
    | torch_ops.LIKE
    | words("gather index_select masked_fill repeat pad layer_norm conv1d conv2d conv3d")
)
# Words in a file's path, or in a class's name, for code that nobody trains through.
_UNTRAINED_PATH = re.compile(
    r"(?<![a-z])(?:inference|metrics|quantiz(?:ers|ation|ed)|gguf|gptq|awq|fp[48]|int[48])(?![a-z\d])"
)
_UNTRAINED_CLASS = re.compile(r"Quantized|(?:FP|Fp|Int)[48]|(?:Inference|Stats|Metrics|Meter)$")


class Evidence:
    def __init__(self, program: Program, sizes: Sizes, gradients: Gradients) -> None:
        self._program, self._sizes, self._gradients = program, sizes, gradients

    def origins(self, op: Op) -> list[Op] | None:
        """Where a value that is only handed on comes from; None if that is not all in sight."""
        program = self._program
        if op.kind in (Kind.PHI, Kind.COLLECT):
            return [each for each in op.inputs if each.literal is not None]
        if op.kind in _PARTS:
            is_list = op.kind is Kind.STORE_ITEM and Is.CONTAINER in program.local_value(op.args[0])
            return list(op.args[: 1 + is_list])
        if op.kind is Kind.PARAMETER:
            given = arguments(program, op)
            return list(filter(None, given)) if given and all(given) else None
        if op.kind is Kind.CALL:
            callees = layers.functions(program, self._sizes, op) or []
            return results_of(callees) or None
        source = self._sizes.resolve(op).op
        return None if source is op else [source]

    def has_default_dtype(self, value: Op) -> bool:
        """Whether it is made of nothing but layers' results, default tensors and numbers."""
        program = self._program
        pending, seen = [value], {value}
        for op in pending:
            operation, sources = program.operation(op), None
            if operation and op.kind is not Kind.ITEM:
                sources = self._dtype_sources(op, operation)
            elif chains := self._chains(op):
                if all(any(each.name in layers.WEIGHTED for each in run) for run in chains):
                    sources = []
                elif all(each.name in layers.SAME_SHAPE for run in chains for each in run):
                    sources = list(op.args[1:2])
            elif picked := self._picked_from(op):
                sources = [picked]
            elif not self._is_filled_elsewhere(op):
                sources = self.origins(op)
                if sources and op.kind is Kind.PHI:  # As in `total = 0`.
                    sources = [each for each in sources if type(each.literal) not in (int, float)]
            if sources is None:
                return False
            pending += [each for each in sources if each not in seen]
            seen.update(sources)
        is_given = program.features.has(
            Feature.GIVEN_WEIGHTS, Feature.ARRAYS_AS_TENSORS, Feature.COMPLEX
        )
        return not program.mixes_floats and not is_given

    def may_vary_in_dtype(self, fill: Fill) -> bool:
        """Whether a round may get integers from a branch, or a list of tensors or functions."""
        program, pending = self._program, [fill.looped[0].value]
        for op in pending:
            if op.index not in fill.region:
                continue
            operation, value = program.operation(op), program.known(op)
            if any(map(program.is_module, value)):
                continue
            sources: Iterable[Op] = op.args[:1] if op.kind is Kind.CALL else op.inputs
            if op.kind in (Kind.ITEM, Kind.ELEMENT):
                if Is.CONTAINER in program.known(op.args[0]) and not is_only(value, NUMBER):
                    return True
                sources = op.args[:1]
            elif operation:
                is_fixed = operation.name in torch_ops.CASTS or operation.name in _PRODUCTS
                sources = () if is_fixed else operation.inputs
            elif Is.INTEGER in value:
                return True
            pending += [each for each in sources if each not in pending]
        return False

    def _chains(self, op: Op) -> list[list[Layer]] | None:
        """The layers that compute it, unless a hook may replace what they get or give."""
        program = self._program
        is_call = op.kind is Kind.CALL and not program.features.hooks_layers
        return layers.chains(program, self._sizes, op) if is_call else None

    def _is_filled_elsewhere(self, op: Op) -> bool:
        """Whether it is a list or a dictionary to which other functions may add."""
        program = self._program
        if op.kind is not Kind.COLLECT or op.name == "tuple":
            return False
        return any(program.symbols.loads(op)) or any(
            user.kind is Kind.STORE_ATTRIBUTE or user.name in _FILLING or program.callees(user)
            for user, _ in uses(op)
        )

    def is_row_major(self, value: Op) -> bool:
        """Whether it is made only by operations that keep the usual order of dimensions."""
        program, pending = self._program, [value]
        for op in pending:
            operation = program.operation(op) if op.kind is not Kind.ITEM else None
            sources: Iterable[Op] | None = None
            if is_only(program.local_value(op), NUMBER) or (
                operation and operation.name in _ROW_MAJOR
            ):
                sources = ()
            elif operation and ("e" in operation.letters or operation.name in _ORDER_KEEPING):
                sources = [op for op in operation.inputs if not program.symbols.dotted(op)]
            elif chains := self._chains(op):
                is_plain = all(each.name in _PLAIN_LAYERS for run in chains for each in run)
                is_plain = (
                    is_plain and not self._sizes.resolve(op.args[0]).op.args[5:]
                )  # Batch first?
                sources = op.args[1:2] if is_plain else None
            elif op.kind is Kind.PARAMETER and not program.graph.arguments(op):
                # Nothing in the project permutes it, though indexing an array may.
                is_unseen = program.graph.callers(op.function).is_lost
                sources = (
                    None if is_unseen or program.features.has(Feature.ARRAYS_AS_TENSORS) else ()
                )
            elif not operation:
                sources = self.origins(op)
            if sources is None:
                return False
            pending += [each for each in sources if each not in pending]
        return True

    def _picked_from(self, op: Op) -> Op | None:
        """The x of `values, _ = x.max(1)`."""
        is_first = op.kind in (Kind.UNPACK, Kind.ITEM) and op.name == "0"
        operation = self._program.operation(op.args[0]) if is_first else None
        if operation and operation.name in ("max", "min", "median", "topk", "sort"):
            others = (self._program.local_value(each) for each in operation.inputs[1:])
            is_along = all(is_only(each, NUMBER) for each in others)
            return operation.subject if is_along else None
        return None

    def _dtype_sources(self, op: Op, operation: torch_ops.Operation) -> list[Op] | None:
        name, known = operation.plain_name, partial(passed, self._program)
        if "dtype" in operation.keywords or "**" in operation.keywords:
            return None
        if name in ("zeros", "ones", "empty", "rand", "randn", "eye", "linspace", "float"):
            return []
        if numbers := allocations.written_numbers(self._program, op):
            return [] if any(type(each.literal) is float for each in numbers) else None
        if name in ("cuda", "cpu") or (name == "to" and self._only_moves(op, operation)):
            return list(operation.operands[:1])
        if "k" not in operation.letters or (name in ("type", "view") and self._names_dtype(op)):
            return None
        if "q" in operation.letters and name not in ("chunk", "split", "unbind"):
            return None  # One of the results may be indices.
        if "e" not in operation.letters and ("v" in operation.letters or name in _UNPROMOTING):
            return None if name == "type" else list(operation.inputs[:1])
        if any(Is.COMPLEX in known(self._sizes.resolve(each).op) for each in operation.inputs):
            return None
        return [each for each in operation.inputs if not self._is_number(each)] or None

    def _is_number(self, op: Op) -> bool:
        """Or an option, or a tuple of numbers."""
        op = self._sizes.resolve(op).op
        if op.kind is Kind.OPERATOR or (op.kind is Kind.COLLECT and op.name == "tuple"):
            return all(map(self._is_number, op.args))
        return op.kind is Kind.CONSTANT or is_only(passed(self._program, op), NUMBER)

    def may_be_number(self, value: Op) -> bool:
        """Whether callers, or a callable that they hand in, show a Python number for it."""
        program, found = self._program, set(self._program.known(value))
        for op in definitions(value):
            call = op.args[0] if op.kind is Kind.UNPACK else op
            if call.kind is Kind.CALL and not program.operation(call):
                results = results_of(program.graph.callees(call, self._with_overrides(call)))
                for result in map(program.local_value, results):
                    found |= result if call is op else item(result, op.name)
        return Is.NUMBER in found

    def may_be_flag(self, index: Op) -> bool:
        """Whether it may be a `bool`, which is a mask to a tensor and a position to a list."""
        pending = [index]
        for op in pending:
            is_test = op.kind is Kind.OPERATOR and op.name in torch_ops.COMPARISONS
            if is_test or type(op.literal) is bool or self._program.symbols.callee(op) == "bool":
                return True
            pending += [each for each in self.origins(op) or () if each not in pending]
        return False

    def _with_overrides(self, call: Op) -> Value:
        """What it calls, and what subclasses define in the place of that."""
        classes, called = self._program.classes, self._program.known(call.args[0])
        methods = (atom for atom in called if isinstance(atom, Method))
        bound = (op for each in methods for op in classes.overrides(each.cls, each.function.name))
        return called | {op.function.body.defined[op] for op in bound if op.kind is Kind.DEFINE}

    def may_be_empty_sum(self, value: Op) -> bool:
        """Whether it may be the number that the builtin `sum` starts from, perhaps scaled."""
        pending = [value]
        for op in pending:
            sources: Iterable[Op] = ()
            if self._program.symbols.callee(op) == "sum":
                if op.argument(1, "start") is None:
                    return True
            elif self._program.symbols.callee(op) == "functools.reduce" and op.args[3:]:
                if self._is_number(op.args[3]):
                    return True
            elif op.kind is Kind.OPERATOR:
                # With one tensor among the operands, the result is a tensor.
                operands = op.args[:1] if op.name.startswith("div") else op.args
                others = [each for each in operands if not self._is_number(each)]
                are_sums = all(self._program.symbols.callee(each) == "sum" for each in others)
                sources = others if are_sums or not others[1:] else ()
            elif op.kind in (Kind.PHI, Kind.CALL) and not self._program.operation(op):
                sources = self.origins(op) or ()
            pending += [each for each in sources if each not in pending]
        return False

    def feeders(self, fill: Fill, value: Op) -> frozenset[Key] | None:
        """The layers and tensors that a value is computed from; None if rounds differ in that."""
        program, found, pending = self._program, set(), [identity(value)]
        for op in pending:
            is_field = op.kind is Kind.ATTRIBUTE and not program.operation(next(op.calls(), op))
            if is_field and op.name == ANY:
                return None
            if is_field or op.kind is Kind.FREE or op.index not in fill.region:
                is_fed = op is not fill.made and self._gradients.is_tracked(op)
                found |= {key(op)} if is_fed and not program.symbols.dotted(op) else set()
                continue
            if op.kind is Kind.PHI and not self._carries_its_start(fill, op):
                return None
            is_unseen = op.kind is Kind.CALL and not program.operation(op)
            if is_unseen and not program.symbols.callee(op):
                if any(self._counts_rounds(fill, each) for each in op.inputs):
                    return None
            if op.kind in (Kind.ITEM, Kind.ELEMENT) and op.name in ("", ANY) and not is_sliced(op):
                if self._counts_rounds(fill, op):
                    continue
                if any(op.calls()) or kinds(passed(program, op.args[0])) - TENSORS - UNKNOWN:
                    return None
            pending += [each for each in map(identity, op.inputs) if each not in pending]
        return frozenset(found)

    def _counts_rounds(self, fill: Fill, op: Op) -> bool:
        """Whether it is a number, or a test of one, that may differ from round to round."""
        op = identity(op)
        if op.kind in (Kind.OPERATOR, Kind.OPAQUE) and op.args:
            return any(self._counts_rounds(fill, each) for each in op.args)
        is_bound = op.kind in (Kind.ELEMENT, Kind.UNPACK, Kind.PHI) or op.name == "count"
        return is_bound and op.index in fill.region and allocations.is_integer(self._program, op)

    def _carries_its_start(self, fill: Fill, merge: Op) -> bool:
        """Whether it is a loop's variable, and any graph of its first value goes into the next."""
        if not isinstance(merge.node, LOOPS):
            return False
        sources = list(merge.args[1:])
        for op in sources:
            is_onward = op.index in fill.region and not self._gradients.is_cut(op)
            sources += [each for each in op.inputs if is_onward and each not in sources]
        return merge in sources or not self._gradients.is_tracked(merge.args[0])

    def follows_sequence(self, fill: Fill) -> bool:
        """Whether a model computes each round's value from that round's slot of an input."""
        program, value = self._program, identity(fill.looped[0].value)
        while value.kind is Kind.UNPACK or value.method == "squeeze":
            value = identity(value.receiver if value.method else value.args[0])
        if value.kind is not Kind.CALL or program.operation(value):
            return False
        counter, pending = fill.function.body.at[fill.looped[0].slot.indices[0]], [value]
        for op in pending:
            is_carried = op.kind is Kind.PHI and isinstance(op.node, LOOPS)
            if op.index in fill.region and op.block.loop and not is_carried:
                if is_sliced(op) and counter in op.args[1].args and not op.args[0].block.loop:
                    return True
                pending += [each for each in op.inputs if each not in pending]
        return False

    def _only_moves(self, op: Op, operation: torch_ops.Operation) -> bool:
        made = allocations.converted(self._program, allocations.Allocation(op), operation)
        return made.is_plain and made.dtype == allocations.Target()

    def _names_dtype(self, op: Op) -> bool:
        return any(self._program.symbols.dotted(each) for each in op.args[1:])

    def is_on(self, value: Op, device: allocations.Target) -> bool:
        """Whether the value has met a tensor of that device, and has not moved since."""
        program, wanted = self._program, _device_key(device)
        found: dict[Op, bool] = {}

        def is_there(op: Op) -> bool:
            if (op := identity(op)) not in found:
                found[op] = True  # What holds for a loop's first round may be used for the next.
                earlier = len(found)
                if not settle(op):
                    found[op] = False
                    for each in [each for each in list(found)[earlier:] if found[each]]:
                        del found[each]
            return found[op]

        def settle(op: Op) -> bool:
            operation, made = program.operation(op), allocations.allocation(program, op)
            if _device_key(allocations.Target(op)) == wanted:
                return op.kind is not Kind.ATTRIBUTE or not self._sizes.varies(op)
            if op.kind in (Kind.PHI, Kind.COLLECT):
                return bool(op.args) and all(map(is_there, op.args))
            if op.kind is Kind.UNPACK or op.kind is Kind.ITEM:
                return is_there(op.args[0]) and bool(self._is_tensors(op.args[0]))
            if made and made.is_plain:
                like = made.device.like
                return is_there(like) if like else _device_key(made.device) == wanted
            if operation is None:
                return bool(self._chains(op) and op.args[1:]) and is_there(op.args[1])
            if operation.name in _MOVING or "device" in op.keywords or "d" not in operation.letters:
                return False
            is_joint = "e" in operation.letters or operation.name in _PRODUCTS
            return any(map(is_there, operation.operands[: None if is_joint else 1]))

        return wanted is not None and is_there(value)

    def _is_tensors(self, op: Op) -> bool:
        """Whether all its items are on one device, as those of a list need not be."""
        return Is.CONTAINER not in passed(self._program, op) or identity(op).kind is Kind.CALL

    def may_lead_with_one(self, value: Op) -> bool:
        """Whether something on the way to the value gives it a first dimension of size 1."""
        program, entered = self._program, set[Function]()
        if program.project.mentioning("unsqueeze_") and self._sizes.reshapes(value.function):
            return True
        pending, seen = [value], {value}
        for op in pending:
            operation, sources = program.operation(op), None
            if operation and self._adds_leading_one(op, operation):
                return True
            if operation and op.kind is Kind.ITEM:
                is_row = allocations.is_integer(program, _first(op.args[1])) and op.name == ANY
                sources = [] if is_row else list(op.args[:1])
            elif operation:
                is_lost = operation.name in _RESHAPING | _MAKING | _LOWERING | torch_ops.REDUCTIONS
                is_lost = is_lost and "keepdim" not in operation.keywords
                sources = [] if is_lost else list(operation.inputs)
            elif op.kind is Kind.CALL and not program.callees(op):
                called = [a.name for a in program.local_value(op.args[0]) if isinstance(a, Layer)]
                if not torch_ops.RECURRENT_LAYERS.isdisjoint(called):
                    return True
                sources = list(op.args[1:])
            elif op.kind is Kind.CALL:
                sources = results_of(program.callees(op))
                entered.update(each.function for each in sources)
            elif op.kind is Kind.PARAMETER:
                is_near = op.function is value.function or op.function in entered
                sources = list(filter(None, program.graph.arguments(op))) if is_near else []
            else:
                sources = self.origins(op)
            pending += [each for each in sources or () if each not in seen]
            seen.update(sources or ())
        return False

    def _adds_leading_one(self, op: Op, operation: torch_ops.Operation) -> bool:
        name, given, size = operation.name, operation.inputs, self._sizes.of
        if name == "index":
            first = _first(given[1]) if given[1].name == "tuple" else given[1]
            is_range = first.name == "slice" and len(first.args) == 2
            width = size(first.args[1]) - size(first.args[0]) if is_range else None
            is_head = first.name == "slice" and ast.unparse(first.node) in (":1", "-1:")
            is_listed = first.kind is Kind.COLLECT and len(first.args) == 1
            return first.literal is None or is_head or is_listed or width == number(1)
        if name in ("narrow", "index_select") and given[2:] and size(given[1]) == number(0):
            return name == "index_select" or size(given[-1]) == number(1)
        keeps = name in torch_ops.REDUCTIONS and given[2:]
        if name == "unsqueeze" or keeps or "keepdim" in operation.keywords:
            return any(each.literal == 0 for each in given[1:])
        sizes = given[name in _RESHAPING or name.startswith("new") :]
        is_sized = name in _RESHAPING | _MAKING and sizes
        return bool(is_sized) and size(_first(sizes[0])) == number(1)

    def carries_gradient(self, fill: Fill) -> bool:
        """Whether training may send a gradient through the placeholder."""
        program, gradients = self._program, self._gradients
        is_off = program.operations.is_grad_off
        values = [write.value for write in fill.looped if not is_off(write.op)]
        values = [each for each in values if gradients.is_tracked(each) and not self._is_cut(each)]
        if not values or fill.function.name == "__init__":
            return False
        if Is.INTEGER in program.local_value(fill.made) or is_bookkeeping(fill.name):
            return False
        if _is_named_untrained(fill.function) or all(map(self._is_custom_kernel, values)):
            return False
        if fill.function.owner and program.classes.is_autograd_function(fill.function.owner):
            return False
        is_used = fill.function.outer is None or fill.whole_uses or fill.reads
        if not is_used and not any(w.slot.data or gradients.sinks(w.op) for w in fill.looped):
            if all(write.op.kind is Kind.STORE_ITEM for write in fill.looped):
                return False
        if all(is_bookkeeping(names.name_of(each)) for each in values):
            return False
        if cls := fill.function.owner:
            if not program.classes.is_module(cls):
                return any(map(gradients.is_graph, values))
            called = (op.method for op in fill.ops if op.method)
            runs_layers = any(program.classes.stores(cls, name) for name in called)
            return runs_layers or bool(program.classes.methods(cls, "forward"))
        calls = program.graph.callers(fill.function).calls
        if calls and all(is_off(call.op) for call in calls):
            return False
        # What a caller was given itself may be anything, and asking on could parse the project.
        given = (op for c in calls if c.op.function.body.parameters for op in c.op.inputs[1:])
        if any(map(gradients.is_tracked, given)):
            return True
        return any(gradients.is_tracked(each, by_callers=True) for each in values)

    def _is_custom_kernel(self, value: Op) -> bool:
        """Whether it comes straight from `torch.ops`, where few have a backward pass."""
        callees = map(self._program.symbols.callee, definitions(value))
        return all(each.startswith("torch.ops.") and ".aten." not in each for each in callees)

    def _is_cut(self, value: Op) -> bool:
        """Whether it comes straight from a call under `no_grad`."""
        found = [op.args[0] if op.kind is Kind.UNPACK else op for op in definitions(value)]
        return all(
            op.kind is Kind.CALL and self._program.operations.is_grad_off(op) for op in found
        )

    def is_traced(self, function: Function) -> bool:
        """Whether the project hands `jit.trace` something that runs the function."""
        return self._program.features.has(Feature.TRACING) and function in self._traced()

    @memo
    def _traced(self) -> set[Function]:
        """What is traced, with all that it holds or calls."""
        program = self._program
        found: set[Function] = set()
        pending = [atom for op in self._trace_arguments() for atom in passed(program, op)]
        while pending:
            atom = pending.pop()
            if isinstance(atom, Inside):
                pending.append(atom.atom)
            elif isinstance(atom, (Instance, Method)):
                pending += program.classes.lineage(atom.cls)
            elif isinstance(atom, Function) and atom not in found:
                found.add(atom)
                pending += atom.body.defined.values()
                for op in atom.body.ops:
                    if op.kind is Kind.CALL:
                        pending += program.local_value(op.args[0])
                    elif op.kind is Kind.STORE_ATTRIBUTE and atom.name == "__init__":
                        pending += passed(program, op.args[1])
        return found

    def _trace_arguments(self) -> Iterator[Op]:
        program = self._program
        files = dict.fromkeys(
            f for word in ("jit", "onnx") for f in program.project.mentioning(word)
        )
        for file in files:
            for name in ("trace", "trace_module", "export"):
                if name == "export" and "onnx.export(" not in file.text:
                    continue
                offsets = [
                    at for at in file.offsets(name) if file.text.startswith("(", at + len(name))
                ]
                for function in file.functions_at(offsets):
                    for call in function.body.ops:
                        dotted = program.symbols.callee(call)
                        if dotted in (f"torch.jit.{name}", f"torch.onnx.{name}"):
                            yield from call.inputs[1:2]


def _is_named_untrained(function: Function) -> bool:
    owner, module = function.owner.name if function.owner else "", function.module
    is_named = _UNTRAINED_PATH.search(module.name.lower()) or _UNTRAINED_CLASS.search(owner)
    return bool(is_named) and ".backward(" not in module.text


def _device_key(device: allocations.Target) -> tuple[object, ...] | None:
    if device.like:
        return *key(device.like), "device"
    return key(device.given) if device.given and device.method == "to" else None


def _first(op: Op) -> Op:
    return op.args[0] if op.kind is Kind.COLLECT and op.args else op
