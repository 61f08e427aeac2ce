"""The operation table agrees with the installed torch."""

import inspect
import warnings
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from derive_operations import NOT_TRIED, argument_lists, derive, storages, tensors_in
from torchmend_codemods.analysis.torch_ops import (
    GROWING,
    RESHAPES,
    TABLE,
    UNKNOWN_FUNCTION,
    Operation,
)

# They change a flag or where the storage lives, and no value or shape.
NO_WRITES = {"requires_grad_", "detach_", "share_memory_"}
# They write values, and the version counter does not see it.
NO_WRITES |= {"apply_", "map_", "map2_"}


def operation(name, arguments):
    """What the analysis answers for a call whose numbers and flags are spelled out."""
    operands = tuple(
        SimpleNamespace(given=each, literal=... if tensors_in(each) else each) for each in arguments
    )
    return Operation(name, TABLE.get(name, UNKNOWN_FUNCTION), operands, {})


def behind(operands):
    return storages([each.given for each in operands])


def test_the_table_is_what_torch_gives():
    assert derive() == TABLE, "run tests/derive_operations.py"


def test_every_in_place_method_is_a_write():
    names = {name for name in dir(torch.Tensor) if name.endswith("_") and name[0] != "_"}
    assert len(names) > 100
    ignored = {
        name
        for name in names
        if "m" not in TABLE.get(name, "") or not operation(name, [torch.ones(1)]).written
    }
    assert ignored == NO_WRITES


@pytest.mark.filterwarnings("ignore")
def test_no_other_in_place_method_changes_a_shape():
    # Through `.data` such a change is lost, and in a `no_grad` block it would take effect.
    names = {name for name in TABLE if name.endswith("_") and hasattr(torch.Tensor, name)}
    operands = [0, torch.ones(2), torch.ones(2, 2), torch.ones(2, 2, 2)]
    lists = [each for count in range(3) for each in product(operands, repeat=count)]
    changing = set()
    for name, arguments in product(names - RESHAPES - NO_WRITES, lists):
        subject = torch.ones(1)
        with suppress(RuntimeError, TypeError, IndexError, ValueError):
            getattr(subject, name)(*arguments)
        changing |= {name} if subject.shape != (1,) else set()
    assert changing == GROWING


def omissions(name, function, arguments):
    """What one call does to its operands, and the analysis does not expect."""
    saved, given, answer = [], tensors_in(arguments), operation(name, arguments)
    versions = [tensor._version for tensor in given]

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    try:
        if inspect.isfunction(function):
            flag = inspect.signature(function).bind(*arguments).arguments.get("inplace", False)
            if not isinstance(flag, bool):
                return None
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = function(*arguments)
    except Exception:
        return None
    written = [t for t, version in zip(given, versions, strict=True) if t._version != version]
    operands, results = storages(given), storages(result)
    expected = operands if "s" in answer.letters else set()
    expected = expected | results if "r" in answer.letters else expected
    missed = {
        "alias": results & operands - behind([*answer.aliased, *filter(None, [answer.adopted])]),
        "write": storages(written) - behind(answer.written) and name not in NO_WRITES,
        "save": storages(saved) & (operands | results) - expected,
    }
    return {kind for kind, is_missed in missed.items() if is_missed}


def calls():
    """The table's own probes, and others with flags, that it was not derived from."""
    yield from argument_lists(torch.float32)
    for shapes in ([(1, 3)], [(3,), (3,)], [(1, 1), (1, 1)], [(3, 3), (3, 3), (3, 3)]):
        for flags in ((), (True,), (0.5, True), (0.5, True, True), (0.5, False)):
            yield [*(torch.rand(shape).requires_grad_().clone() for shape in shapes), *flags]


@pytest.mark.parametrize("owner", [torch.Tensor, torch, F], ids=lambda owner: owner.__name__)
def test_each_alias_write_and_save_is_expected(owner):
    names = [n for n in TABLE if callable(getattr(owner, n, None)) and not NOT_TRIED.search(n)]
    missed, tried = set(), set()
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        for name in names:
            for arguments in calls():
                kinds = omissions(name, getattr(owner, name), arguments)
                tried |= set() if kinds is None else {name}
                missed |= {f"{kind} by {name}" for kind in kinds or ()}
    assert len(tried) > len(names) // 2
    assert not missed, ", ".join(sorted(missed))
