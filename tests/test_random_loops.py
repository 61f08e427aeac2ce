"""Random placeholder loops: no default rewrite may change values, layout or gradients."""

import os
import random
from collections import Counter

import pytest

from programs import assert_same, call_folder
from torchmend_codemods import migrate

PROGRAMS_PER_SEED = int(os.environ.get("PROGRAMS_PER_SEED", "80"))
FORMS = ("out.append(", "steps.append(", "rows[")
RULES = ["placeholder-loop"]

PROGRAM = """import torch

from engine import run


def fill(x, w, n):
    h = torch.ones({first})
    kept = []
    out = {allocation}
    {before}
    for {loop}:
        {step}
        {write}{after}
    return out, kept{needed}


def main():
    x = torch.randn({given}, requires_grad=True, dtype={dtype})
    w = torch.randn({width}, {width}, dtype={dtype})
    with run():
        out, kept, *_ = fill(x, w, {trips})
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
    "h = (x * t).sum(-1, keepdim=True)",
    "h = (x * t).max(0)[0]",
    "h = (x * t).transpose(0, -1)",
    "h = (x * t).squeeze(0)",
    "h = (x * t).unsqueeze(1).squeeze(1) + h",
    "h = torch.stack([x, x * t], dim=-1).sum(-1)",
    "h = torch.cat([x, x * t], -1).chunk(2, -1)[1]",
    "h = torch.nn.functional.linear(x, w)",
    "h = (x * t)[..., None, :][..., 0, :]",
    "h = x[0] * t",
    "h = (x * t).topk(1, 0)[0]",
    "h = x[..., : 1 + 2 * t] * 2",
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
    ones = [draw.choice([size, "1"]) for size in sizes][draw.randint(0, 1) :]
    narrow = f"({''.join(f'{size}, ' for size in ones)})"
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
        f"torch.zeros([{whole}], dtype=torch.float32, device=x.device, requires_grad=False).cpu()",
        f"(x.sum() * torch.ones({whole})).clone()",
    ]
    loops = [*[f"t in range({count})"] * 5, "t in range(1, n)", "t in reversed(range(n))"]
    loops += ["t, _ in enumerate([0] * n)", "t, _ in zip(range(n), 'ab')"]
    loops += ["t in range(n - 1)", "t in range(2, n)", "t, _ in enumerate([0] * n, 1)"]
    writes = [*[f"{slot} = h"] * 5, f"{slot}.copy_(h)", f"{slot} += h", f"{slot} = y = h * 1"]
    writes += [f"if t % 2: {slot} = h", f"{slot} = h + out[{index.format('t - 1')}]"]
    afters = [*["pass"] * 3, "if t == 1: break", "h = h.detach(); h.add_(1)", "kept.append(h)"]
    afters += [f"kept.append({slot})", "kept.append(out.sum())", "h.data.zero_()", "h *= 2"]
    afters += ["h = h + x", "if t == 1: continue"]
    return PROGRAM.format(
        first=draw.choice([names["slot"], names["slot"], narrow]),
        # Half of the programs hide their arguments from the analysis.
        given=draw.choice([*[names["slot"]] * 3, narrow]) + draw.choice(["", "[:]"]),
        needed=draw.choice([*[""] * 6, ", t", f", out[{index.format(-1)}]"]),
        width=sizes[-1] if sizes else 1,
        allocation=draw.choice(allocations),
        before=draw.choice(
            [*["pass"] * 7, "out += 1", "kept.append(out)", "n = n // 2", "assert n > 0"]
        ),
        loop=draw.choice(loops),
        step=draw.choice(VALUES).format(**names),
        write=draw.choice(writes),
        after=draw.choice([*[""] * 3, *(f"\n        {line}" for line in afters)]),
        dtype=draw.choice([*["torch.float32"] * 3, "torch.float64"]),
        trips=draw.choice([trips, f"int({trips})"]),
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
        except (RuntimeError, IndexError, AssertionError, NameError):
            continue
        rewritten = migrate(source, path=main, select=RULES).source
        main.write_text(rewritten)
        # Gradients are summed in another order, and bfloat16 shows that early.
        is_mixed = "autocast" in engine and "@" in source
        try:
            *results, gradient = call_folder(tmp_path, "main")
            assert_same(before[:2], results, 1e-5)
            assert_same(before[2], gradient, 0.05 if is_mixed else 1e-5)
            assert migrate(rewritten, path=main, select=RULES).source == rewritten
        except (AssertionError, RuntimeError, IndexError) as error:
            pytest.fail(f"{error}\n{engine}\n{source}\n{rewritten}", pytrace=False)
        forms.update(form for form in FORMS if form in rewritten)
    assert forms.keys() == set(FORMS)
