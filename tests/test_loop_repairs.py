"""A loop's fix is a repair where a step saves a slot, so that the old backward pass raises."""

import pytest

from programs import call_source
from torchmend_codemods import migrate

PROGRAM = """
import torch

def main():
    w, layer = torch.ones(3, requires_grad=True), torch.nn.Linear(3, 3)
    out = torch.zeros(4, 3)
    out[0] = w
    for t in range(1, 4):
        out[t] = {step}
    out.sum().backward()
"""


@pytest.mark.parametrize(
    ("step", "safety"),
    [
        ("out[t - 1] * w", "repair"),
        ("layer(out[t - 1])", "repair"),
        ("out[t - 1] + w", "safe"),
        ("torch.neg(out[t - 1]) + w", "safe"),
        ("(out[t - 1] if t else w) + w", "safe"),
    ],
)
def test_a_saved_slot_makes_a_repair(step, safety):
    before = PROGRAM.format(step=step)
    after, (finding,) = migrate(before)
    assert finding.safety.value == safety
    assert ("overwrites" in finding.message) == (safety == "repair")
    call_source(after)
    if safety == "repair":
        with pytest.raises(RuntimeError, match="inplace operation"):
            call_source(before)
    else:
        call_source(before)
