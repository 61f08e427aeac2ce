"""Which expressions may be aliases of each other."""

import pytest

from analysed import Analysed
from torchmend_codemods.analysis.places import overlap

START = """
import torch
def same(x): return x
def fresh(x): return x * 2
class Keeper:
    def __init__(self, given): self.kept = given
def f(m: torch.nn.Linear, other: torch.nn.Linear, flag):
"""


def may_alias(expression, setup="pass"):
    code = Analysed(f"{START}    {setup}\n    one(m.weight)\n    two({expression})")
    return overlap(*(code.analysis.places.of(code.argument(name)) for name in ("one", "two")))


@pytest.mark.parametrize(
    "expression",
    [
        "m.weight.data",
        "m.weight.detach().t()[0]",
        "m.weight.contiguous().float()",
        "torch.reshape(input=m.weight, shape=(-1,))",
        "m.weight.chunk(2)[0]",
        "m.weight.mul_(2)",
        "torch.nn.Parameter(m.weight)",
        "next(m.parameters())",
        "m.state_dict()['weight']",
        "getattr(m, flag)",
        "m.cuda().weight",
        "{'a': [m.weight]}['a'][0]",
        "other.weight if flag else m.weight",
        "same(m.weight)",
        "Keeper(m).kept.weight",
    ],
)
def test_aliases(expression):
    assert may_alias(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "m.bias",
        "m.weight.grad",
        "other.weight",
        "m.weight.clone()",
        "m.weight + 0",
        "fresh(m.weight)",
    ],
)
def test_other_tensors(expression):
    assert not may_alias(expression)


def test_a_store_ties_two_attributes():
    assert may_alias("other.weight", setup="other.weight = m.weight")


@pytest.mark.parametrize(("arguments", "expected"), [("a, a", True), ("a, b", False)])
def test_parameters_meet_where_a_caller_passes_one_object(arguments, expected):
    code = Analysed(f"""
        import torch
        def f(x, y): one(x), two(y)
        def g(x, y): f(x, y)
        a, b = torch.ones(1), torch.ones(1)
        g({arguments})
    """)
    places = code.analysis.places
    (first,), (second,) = (places.named(code.argument(name)) for name in ("one", "two"))
    assert places.may_meet(first, second) == expected


def test_an_endless_path_still_covers_what_lies_deep():
    code = Analysed("""
        def f(node):
            one(node.inner.inner.inner.inner.inner.weight)
            while node.inner:
                node = node.inner
            two(node.weight)
    """)
    assert overlap(*(code.analysis.places.of(code.argument(name)) for name in ("one", "two")))
