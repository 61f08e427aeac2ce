"""Random placeholder loops: no default rewrite may change values, layout or gradients."""

import os
import random
from collections import Counter

import pytest

from programs import assert_same, call_folder
from torchmend_codemods import migrate

PROGRAMS_PER_SEED = int(os.environ.get("PROGRAMS_PER_SEED", "80"))

PROGRAM = """import torch

from engine import run


def fill(x, w, n):
    h = torch.ones({slot})
    kept = []
    out = {allocation}
    {before}
    for {loop}:
        {step}
        {write}
        {after}
    return out, kept


def main():
    x = torch.randn({slot}, requires_grad=True, dtype={dtype})
    w = torch.randn({width}, {width}, dtype={dtype})
    with run():
        out, kept = fill(x, w, {trips})
    if out.requires_grad:
        (out * torch.rand(out.shape)).sum().backward()
    return out, kept, x.grad
"""
ENGINES = [
    *["from contextlib import nullcontext as run\n"] * 2,
    "import torch\n\n\ndef run():\n    return torch.autocast('cpu', dtype=torch.bfloat16)\n",
]
VALUES = [
    "h = x @ w",
    "h = torch.tanh(h @ w + x)",
    "h = (x * t)[None]",
    "h = (x * t).mean(0, keepdim=True)",
    "h = (x * t).mean(0)",
    "h = (x * t).unsqueeze(0) + h",
    "h = h + x",
    "h = h.clone() + x; h.mul_(2)",
    "h = (x * t).permute({order}).contiguous().permute({order})",
    "h = torch.rand({slot})",
    "h = torch.rand({slot}) * 2 + h",
    "h = torch.tanh(h + x)",
    "h = x * t",
    "h = x.sum() * t",
    "h = x.double() + t",
    "h = x > 0",
    "h += 1",
    "h = h",
    "h = torch.rand({slot}).unsqueeze(0)",
    "h = torch.rand({flipped}).permute({order})",
    "h = torch.rand({slot}, dtype=torch.float64)",
    "h = x.new_ones({slot}) * t",
]


def program(draw):
    sizes = [draw.choice("123") for _ in range(draw.randint(0, 4))]
    dim, trips = draw.randint(0, len(sizes)), draw.choice([0, 1, 3, 4])
    count = draw.choice(["n", "n", str(trips), "n + 1"])
    whole = ", ".join([*sizes[:dim], count, *sizes[dim:]])
    names = {
        "slot": f"({''.join(f'{size}, ' for size in sizes)})",
        "flipped": f"({''.join(f'{size}, ' for size in reversed(sizes))})",
        "order": tuple(reversed(range(len(sizes)))),
    }
    index = "..., {}" if dim == len(sizes) and draw.random() < 0.4 else ":, " * dim + "{}"
    slot = f"out[{index.format('t')}]"
    allocations = [
        *[f"torch.zeros({whole})"] * 4,
        f"x.new_zeros({whole})",
        f"torch.full(({whole},), -1.0)",
        f"torch.ones([{whole}], dtype=torch.float64)",
        f"torch.zeros({whole}).to(x.dtype)",
        f"torch.zeros_like(torch.ones(({whole},)[::-1]).permute(*range({len(sizes)}, -1, -1)))",
        f"torch.autograd.Variable(torch.zeros({whole}))",
    ]
    loops = [*[f"t in range({count})"] * 5, "t in range(1, n)", "t in reversed(range(n))"]
    loops += ["t, _ in enumerate([0] * n)", "t, _ in zip(range(n), 'ab')"]
    writes = [*[f"{slot} = h"] * 5, f"{slot}.copy_(h)", f"{slot} += h", f"{slot} = y = h * 1"]
    writes += [f"if t % 2: {slot} = h", f"{slot} = h + out[{index.format('t - 1')}]"]
    afters = [*["pass"] * 6, "if t == 1: break", "h = h.detach(); h.add_(1)", "kept.append(h)"]
    afters += [f"kept.append({slot})", "kept.append(out.sum())", "h.data.zero_()", "h *= 2"]
    return PROGRAM.format(
        slot=names["slot"],
        width=sizes[-1] if sizes else 1,
        allocation=draw.choice(allocations),
        before=draw.choice([*["pass"] * 7, "out += 1", "kept.append(out)", "n = n // 2"]),
        loop=draw.choice(loops),
        step=draw.choice(VALUES).format(**names),
        write=draw.choice(writes),
        after=draw.choice(afters),
        dtype=draw.choice([*["torch.float32"] * 3, "torch.float64"]),
        trips=trips,
    )


@pytest.mark.parametrize("seed", range(8))
def test_default_rewrites_keep_results(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    draw, forms, main = random.Random(seed), Counter(), tmp_path / "main.py"
    (tmp_path / "pyproject.toml").touch()
    for _ in range(PROGRAMS_PER_SEED):
        source, engine = program(draw), draw.choice(ENGINES)
        (tmp_path / "engine.py").write_text(engine)
        main.write_text(source)
        try:
            before = call_folder(tmp_path, "main")
        except (RuntimeError, IndexError):
            continue
        rewritten = migrate(source, path=main).source
        main.write_text(rewritten)
        # Gradients are summed in another order, and bfloat16 shows that early.
        is_mixed = "autocast" in engine and "@" in source
        try:
            *results, gradient = call_folder(tmp_path, "main")
            assert_same(before[:2], results, 1e-5)
            assert_same(before[2], gradient, 0.05 if is_mixed else 1e-5)
            assert migrate(rewritten, path=main).source == rewritten
        except (AssertionError, RuntimeError) as error:
            pytest.fail(f"{error}\n{engine}\n{source}\n{rewritten}", pytrace=False)
        forms.update(form for form in ("out.append(", "out_rows[") if form in rewritten)
    assert forms["out.append("] and forms["out_rows["]
