"""What each sign in a trace does to a finding. test_observations.py checks the signs themselves."""

import ast

import pytest

from torchmend_codemods import engine
from torchmend_codemods.analysis.facts import Analysis
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.edits import splice
from torchmend_codemods.settings import Settings
from torchmend_codemods.trace.verdicts import Observation

LIVE = "y = layer(x); layer.weight.data.mul_(2); y.sum().backward()"
RESIZED = "y = layer(x); layer.weight.data.resize_(2); y.sum().backward()"
WRITE = "layer.weight.data.mul_(2)"
UPDATE = "own = torch.nn.Linear(2, 2); own.weight.data = torch.ones_like(own.weight)"
LATER = "loss = layer.weight.sum().data; return loss[0]"


def traced(body, calls=1, signs=""):
    """The first finding, and the code after a default run, where each site showed the signs."""
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    text = f"import torch\ndef f(layer, x, loss: torch.Tensor):\n{lines}"
    seen = {
        (node.end_lineno, node.end_col_offset): Observation(
            calls, frozenset(signs.split()), isinstance(node.ctx, ast.Store)
        )
        for node in ast.walk(ast.parse(text))
        if getattr(node, "attr", "") == "data"
    }
    found = engine.find(text, "main.py", Analysis(Project()), Settings(), seen)
    fixes = filter(None, (each.chosen_fix() for each in found))
    return found[0], splice(text, engine.apply(text, fixes))


@pytest.mark.parametrize(
    ("body", "calls", "signs", "safety", "rests_on_trace"),
    [
        (LIVE, 1, "", "safe", True),
        (LIVE, 0, "", "unsafe", False),
        (LIVE, 1, "graph-unsettled", "unsafe", False),
        (RESIZED, 1, "", "unsafe", False),
        (WRITE, 1, "", "safe", False),
        (WRITE, 1, "saved", "safe", False),
        (WRITE, 1, "version-conflict", "manual", True),
        (WRITE, 0, "version-conflict", "safe", False),
        ("x.data.mul_(2)", 1, "", "safe", True),
        ("x.data.mul_(2)", 1, "graph-unsettled", "safe", True),
        ("x.data.mul_(2)", 1, "saved", "unsafe", True),
        ("return loss.data[0]", 1, "", "repair", True),
        ("return loss.data[0]", 0, "", "unsafe", False),
        ("total_loss = loss.data + x; return total_loss[0]", 1, "", "unsafe", False),
        (LATER, 1, "", "repair", False),
        (LATER, 1, "has-dims", "safe", False),
    ],
)
def test_verdict(body, calls, signs, safety, rests_on_trace):
    finding, _ = traced(body, calls, signs)
    assert (finding.safety.value, finding.traced) == (safety, rests_on_trace)


@pytest.mark.parametrize(
    ("body", "signs", "expected"),
    [
        (WRITE, "", "layer.weight.mul_(2)"),
        (WRITE, "sparse", "layer.weight.detach().mul_(2)"),
        (UPDATE, "", "own.weight.copy_("),
        (UPDATE, "dtype-differs", "own.weight = torch.nn.Parameter("),
    ],
)
def test_rewrite(body, signs, expected):
    assert expected in traced(body, 1, signs)[1]


@pytest.mark.parametrize(
    ("calls", "signs", "detail"),
    [(1, "not-tensor", "it was not always one"), (0, "", "the code does not show it")],
)
def test_unknown_receiver(calls, signs, detail):
    assert detail in traced("return x.data", calls, signs)[0].message
