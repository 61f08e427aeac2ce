"""What a real traced run says about each site, and which edits that outlives.

TORCHMEND_TEST_PYTHONS may list more interpreters, with other versions of torch, like PATH.
"""

import ast
import os
import random
import shutil
import subprocess
import sys

import pytest

from cases import FIXTURES
from commands import run, write
from torchmend_codemods.trace.evidence import load

PYTHONS = [sys.executable, *filter(None, os.getenv("TORCHMEND_TEST_PYTHONS", "").split(os.pathsep))]


def record(folder, source, python=sys.executable):
    write(folder, {"main.py": source})
    done = run(folder, "trace", "-o", "trace.json", "--", python, "main.py")
    assert done.returncode == 0, done.err
    return load([folder / "trace.json"])


def by_line(evidence, path, source):
    found = {}
    for (line, _), seen in sorted(evidence.observations(str(path), source).items()):
        found.setdefault(line, []).append(seen)
    return found


def word(seen):
    if seen.conflict:
        return seen.conflict.kind
    if not seen.always_tensor:
        return ("mixed" if seen.calls else "other") if seen.sometimes_other else "never"
    if not seen.graph_free:
        return "open"
    is_free = seen.is_plain and seen.same_dtype_and_device == seen.is_assignment
    return "free" if is_free else "unusual" if seen.sparse_or_inference else "unknown"


@pytest.mark.parametrize("python", PYTHONS)
def test_each_site_gets_its_verdict(tmp_path, python):
    source = (FIXTURES / "traces/observed.py").read_text()
    found = by_line(record(tmp_path, source, python), tmp_path / "main.py", source)
    lines = dict(enumerate(source.splitlines(), 1))
    expected = {at: line.split("  #: ")[1] for at, line in lines.items() if "  #: " in line}
    assert {at: " ".join(map(word, each)) for at, each in found.items()} == expected
    casts = [seen.conflict.text for each in found.values() for seen in each if word(seen) == "cast"]
    assert casts[0] == "the assignment changed the dtype from float32 to float64"


STEPS = [
    ("a.data.mul_(1.5)", "with torch.no_grad(): a.mul_(1.5)"),
    ("a.data = torch.rand(2)", "v = torch.rand(2)\n    with torch.inference_mode(): a.set_(v)"),
    ("c = a.data", "c = a.detach()"),
    *[("loss = loss + (a * x).sum()",) * 2] * 2,
    *((step, step) for step in ("c = a.detach()", "c.add_(1)", "loss = loss + (c * x).sum()")),
    *((step, step) for step in ("a, b = b, a", "loss = loss + (a + 1).sum()")),
    ("loss.backward(); loss = x.sum()",) * 2,
]


@pytest.mark.parametrize("python", PYTHONS)
def test_a_conflict_is_seen_exactly_where_the_rewrite_raises(tmp_path, python):
    chance = random.Random(0)
    programs = [chance.choices(STEPS, k=7) for _ in range(300)]
    start = (
        "a, b, x = (torch.rand(2, requires_grad=True) for _ in 'abx'); c = x * 0; c = c.detach()"
    )

    def source(side):
        return "import torch\n" + "".join(
            f"def f{n}():\n    {start}; loss = x.sum()\n"
            + "".join(f"    {step[side]}\n" for step in steps)
            + f"    loss.backward()\ntry: f{n}()\nexcept RuntimeError: print({n})\n"
            for n, steps in enumerate(programs)
        )

    old, new = (
        set(map(int, subprocess.check_output([python, "-c", source(side)]).split()))
        for side in (0, 1)
    )
    found = by_line(
        record(tmp_path / "old", source(0), python), tmp_path / "old/main.py", source(0)
    )
    conflicts = {(line - 2) // 12 for line, each in found.items() if each[0].conflict}
    assert conflicts - old == new - old and len(new - old) > 30


def test_the_input_of_an_activation_checkpoint_is_saved(tmp_path):
    source = """import torch
from torch.utils.checkpoint import checkpoint

x = torch.ones(2, requires_grad=True)
loss = checkpoint(torch.sin, x, use_reentrant=False).sum()
x.data.mul_(2)
loss.backward()
x.data.mul_(2)
"""
    found = by_line(record(tmp_path, source), tmp_path / "main.py", source)
    assert [seen.graph_free for (seen,) in found.values()] == [False, True]
    assert [seen.met_live_graph for (seen,) in found.values()] == [True, False]


def test_a_call_that_cannot_be_inspected_is_no_evidence(tmp_path):
    source = """import torch

def load(w, value):
    w.data = value

load(torch.tensor(1.0), torch.tensor(2.0))
torch.Tensor.is_conj = None
load(torch.tensor(1.0), torch.tensor(2.0))
"""
    ((seen,),) = by_line(record(tmp_path, source), tmp_path / "main.py", source).values()
    assert seen.calls == 2 and seen.always_tensor and not seen.conflict
    assert not any((seen.graph_free, seen.same_dtype_and_device, seen.is_plain, seen.is_scalar))


BEFORE = """import torch

def step(w, loss, other, early):
    if early:
        w.data.mul_(2)
    w.data.mul_(2)
    if loss is not None:
        w.data.mul_(2)
    w.data = torch.ones(2) * other.data
    print(other.data[0], w.data.sum(), 'x')

w = torch.ones(2, requires_grad=True)
step(w, None, torch.ones(2), True)
step(w, None, torch.ones(2), False)
"""
AFTER = """import torch


def step(w, loss, other, early):
    # Two writes and the assignment are fixed, and the rest is formatted.
    with torch.no_grad():
        if early:
            w.mul_(2)
        w.mul_(2)
    if loss is not None:
        w.data.mul_(2)
    with torch.inference_mode():
        w.set_(torch.ones(2) * other.data)
    print(
        (other).data[0],
        w.detach().sum(),
        "x",
    )
"""


def test_evidence_outlives_fixes_and_formatting_but_no_real_change(tmp_path):
    evidence, path = record(tmp_path, BEFORE), tmp_path / "main.py"

    def calls(source):
        return {line: each[0].calls for line, each in by_line(evidence, path, source).items()}

    assert calls(BEFORE) == {5: 1, 6: 2, 8: 0, 9: 2, 10: 2}
    assert calls(AFTER) == calls(AFTER.replace("\n", "\r\n")) == {11: 0, 13: 2, 15: 2}
    assert calls(ast.unparse(ast.parse(BEFORE))) == calls(BEFORE)
    assert not evidence.is_stale(str(path), AFTER)
    changed = AFTER.replace("ones(2) *", "ones(2).half() *")
    assert calls(changed) == {11: 0, 15: 2} and evidence.is_stale(str(path), changed)
    assert calls(AFTER.replace("def step", "def other_step")) == {}
    assert evidence.observations(str(tmp_path / "other.py"), BEFORE) == {}


def test_format_1_opens_whole_and_follows_edits_through_git(tmp_path):
    source = (FIXTURES / "traces/recorded.py").read_text()
    path, edited = write(tmp_path, {"recorded.py": source}) / "recorded.py", "# New.\n" + source
    shutil.copy(FIXTURES / "traces/version-1.json", tmp_path / "trace.json")
    evidence = load([tmp_path / "trace.json"])
    ((seen,),) = by_line(evidence, path, source).values()
    assert seen.calls == 2 and seen.always_tensor and seen.same_dtype_and_device and seen.is_plain
    assert not seen.graph_free, "it could not tell a related backward pass from any other"
    assert evidence.is_stale(str(path), edited)

    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(git, shell=True, cwd=tmp_path, check=True)
    assert by_line(load([tmp_path / "trace.json"]), path, edited) == {10: [seen]}

    again = ["-c", "import recorded; recorded.main()"]
    assert run(tmp_path, "trace", "-o", "trace.json", "--", sys.executable, *again).returncode == 0
    ((both,),) = by_line(load([tmp_path / "trace.json"]), path, edited).values()
    assert both.calls == 4 and both.signs >= seen.signs
