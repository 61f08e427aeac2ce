"""The lattice of values, and what expressions are found to hold."""

from itertools import combinations, permutations

import pytest

from analysed import Analysed
from torchmend_codemods.analysis.values import (
    NOTHING,
    NUMBER,
    TENSOR,
    TENSORS,
    UNKNOWN,
    Is,
    arithmetic,
    holding,
    is_only,
    is_open,
    item,
    kinds,
)

ARRAY = frozenset({Is.ARRAY})
SAMPLES = [NOTHING, UNKNOWN, TENSOR, NUMBER, ARRAY, TENSOR | {Is.INTEGER}, TENSOR | UNKNOWN]
SAMPLES += [frozenset(holding(TENSOR)), frozenset({Is.PARAMETER, Is.SPARSE})]


def test_arithmetic_is_commutative():
    for left, right in combinations(SAMPLES, 2):
        assert arithmetic(left, right) == arithmetic(right, left)


def test_a_larger_operand_never_gives_a_smaller_result():
    for left, more, right in permutations(SAMPLES, 3):
        assert arithmetic(left, right) <= arithmetic(left | more, right)
        assert item(left) <= item(left | more)


def test_a_tensor_wins_in_arithmetic_and_an_array_over_a_number():
    assert arithmetic(TENSOR, NUMBER) == TENSOR
    assert arithmetic(ARRAY, NUMBER) == ARRAY
    assert arithmetic(TENSOR, ARRAY) == {Is.TENSOR, Is.FOREIGN}


def test_unknown_stays():
    assert Is.UNKNOWN in arithmetic(UNKNOWN, NUMBER)
    assert Is.UNKNOWN in item(UNKNOWN) & item(holding(TENSOR | UNKNOWN))
    assert is_open(TENSOR | UNKNOWN) and not is_only(TENSOR | UNKNOWN, TENSORS)


def test_nothing_proves_nothing():
    assert is_open(NOTHING) and not is_only(NOTHING, TENSORS)


def test_a_container_keeps_its_keys_apart_and_shows_traits():
    pair = holding(TENSOR | {Is.SPARSE}, "0") | holding(NUMBER, "1")
    assert Is.SPARSE in pair
    assert kinds(frozenset(item(pair, "0"))) == TENSOR
    assert kinds(frozenset(item(pair))) == TENSOR | NUMBER


def test_endless_nesting_ends_in_unknown():
    value = set(TENSOR)
    for _ in range(20):
        value, earlier = value | holding(value), value
    assert value == earlier
    assert Is.UNKNOWN in item(item(value))


def value_of(lines):
    code = Analysed(f"import numpy, torch\ndef f(flag, other):\n    {lines}\n    use(x)")
    return code.program.value(code.argument("use"))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("torch.ones(2)", Is.TENSOR),
        ("torch.ones(2).sum().item()", Is.NUMBER),
        ("torch.nn.Linear(1, 1).weight", Is.PARAMETER),
        ("{'a': torch.ones(2), 'b': 1}['b']", Is.NUMBER),
        ("numpy.ones(2) * 2", Is.ARRAY),
        ("other()", Is.UNKNOWN),
    ],
)
def test_what_an_expression_holds(expression, expected):
    assert kinds(value_of(f"x = {expression}")) == {expected}


@pytest.mark.parametrize(
    ("one", "other"), list(combinations(["torch.ones(2)", "numpy.ones(2)", "other()", "1"], 2))
)
def test_a_merge_is_the_join_in_either_order(one, other):
    joined = value_of(f"x = {one}") | value_of(f"x = {other}")
    assert value_of(f"x = {one} if flag else {other}") == joined
    assert value_of(f"x = {other} if flag else {one}") == joined


def test_a_parameter_holds_what_all_of_its_callers_pass():
    calls = "f(torch.ones(2))\n" * 30 + "f(numpy.ones(2))"
    code = Analysed(f"import numpy, torch\ndef f(x):\n    use(x)\n{calls}")
    assert kinds(code.program.value(code.argument("use"))) >= {Is.TENSOR, Is.ARRAY}
