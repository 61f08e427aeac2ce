"""The fixed point, and the search for the nearest find."""

import random
from collections import Counter

import pytest

from torchmend_codemods.analysis.solver import Search, Solver


def reachability(edges, asked=None):
    def question(node):
        if asked is not None:
            asked[node] += 1
        return {node}.union(*(solver.ask(each) for each in edges[node]))

    solver = Solver(question)
    return solver


def reachable(edges, start):
    found = [start]
    for node in found:
        found += [each for each in set(edges[node]) if each not in found]
    return set(found)


@pytest.mark.parametrize("size", [6, 150])
@pytest.mark.parametrize("seed", range(10))
def test_answers_do_not_depend_on_the_order_of_asking(seed, size):
    draw = random.Random(seed)
    edges = {node: draw.choices(range(size), k=draw.randint(0, 3)) for node in range(size)}
    solver = reachability(edges)
    for node in draw.sample(range(size), size):
        assert solver.ask(node) == reachable(edges, node)


def test_a_member_of_a_cycle_keeps_no_early_answer():
    solver = reachability({"a": ["b", "c"], "b": ["a"], "c": []})
    solver.ask("a")
    assert solver.ask("b") == {"a", "b", "c"}


def test_a_chain_may_be_deeper_than_the_stack():
    solver = Solver(lambda depth: solver.ask(depth - 1) if depth else {"bottom"})
    assert solver.ask(20_000) == {"bottom"}


def test_a_question_outside_a_cycle_is_put_once():
    asked = Counter()
    solver = reachability({"a": ["b", "c"], "b": ["d"], "c": ["d"], "d": []}, asked)
    for node in "abcda":
        solver.ask(node)
    assert asked == Counter("abcd")


def test_an_error_leaves_no_partial_answer():
    edges = {"a": ["b", "c"], "b": ["a"]}
    solver = reachability(edges)
    with pytest.raises(KeyError):
        solver.ask("a")
    edges["c"] = []
    assert solver.ask("b") == {"a", "b", "c"}


def searching(edges, goals, steps=None):
    def step(node):
        if steps is not None:
            steps[node] += 1
        return (node if node in goals else None), edges.get(node, ())

    return Search(step)


def test_a_search_finds_the_nearest():
    search = searching({"a": ["b", "near"], "b": ["far"]}, {"near", "far"})
    assert [search.nearest(start) for start in ("a", "b", "c")] == ["near", "far", None]
    assert search.nearest("c", "b") == "far"


def test_a_search_has_no_limit_of_depth():
    assert searching({n: [n + 1] for n in range(20_000)}, {20_000}).nearest(0) == 20_000


def test_searches_share_their_steps_and_end_in_a_cycle():
    steps = Counter()
    search = searching({"a": ["b"], "b": ["a"], "c": ["a", "goal"]}, {"goal"}, steps)
    assert [search.nearest(start) for start in "abcc"] == [None, None, "goal", "goal"]
    assert set(steps.values()) == {1}
