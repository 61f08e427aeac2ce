"""What a function writes, and what the graphs that outlive it have saved."""

import pytest

from analysed import Analysed

PROGRAM = """
import torch
import torch.nn.functional as F
def halve(x): x.mul_(0.5)
def square(x): return x * x
def ping(x, n): return pong(x, n) if n else x.zero_()
def pong(x, n): return ping(x, n - 1)
def f(a, b, m):
    {}
a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
f(a, b, torch.nn.Linear(2, 2)).sum().backward()
"""


def summary(lines):
    code = Analysed(PROGRAM.format(lines.replace("\n", "\n    ")))
    effects, function = code.analysis.effects, code.function("f")
    saved = (save.place for save in effects.saved_by(function))
    return names(effects.written_by(function)), names(saved)


def names(places):
    return {".".join([place.root.name, *place.path]) if place else "result" for place in places}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("a.add_(b)", {"a"}),
        ("a[0] = b", {"a"}),
        ("a += b", {"a"}),
        ("a.detach().view(-1)[1:].zero_()", {"a"}),
        ("torch.add(a, 1, out=b)", {"b"}),
        ("F.relu(a, True)", {"a"}),
        ("torch.nn.ReLU(inplace=True)(a)", {"a"}),
        ("torch.nn.init.zeros_(m.weight)", {"m.weight"}),
        ("for p in m.parameters():\n    halve(p)", {"m.*"}),
        ("pong(b, 3)", {"b"}),
        ("F.relu(a)", set()),
        ("a.clone().zero_()", set()),
        ("halve(a + b)", set()),
        ("a.requires_grad_()", set()),
        ("a.data.zero_()", set()),
    ],
)
def test_writes(lines, expected):
    assert summary(lines)[0] == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("return a * b", {"a", "b"}),
        ("return square(a) + b", {"a"}),
        ("return a.exp()", {"result"}),
        ("return m(a)", {"m", "m.*", "a", "result"}),
        ("return F.linear(a, weight=b)", {"a", "b"}),
        ("return a + b", set()),
        ("return a * 2", set()),
        ("with torch.no_grad():\n    c = a * b\nreturn c + a", set()),
        ("(a * b).sum().backward()\nreturn a + b", set()),
        ("print((a * b).sum().item())\nreturn a + b", set()),
    ],
)
def test_saves(lines, expected):
    assert summary(lines)[1] == expected


def test_a_graph_that_an_object_keeps_is_saved_by_that_store():
    code = Analysed("""
        import torch
        class Trainer:
            def compute(self, w: torch.nn.Parameter):
                self.pending = (w * w).sum()
            def finish(self):
                self.pending.backward()
    """)
    saves = code.analysis.effects.saved_by(code.function("compute"))
    assert {(save.place.root.name, save.stash.name) for save in saves} == {("w", "pending")}
