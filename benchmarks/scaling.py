"""Time small inputs through each interface, and how time grows with ten times the input.

python benchmarks/scaling.py
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import TORCHMEND, in_turn, run_once

ORDINARY = Path(__file__).parent.parent / "fixtures/legacy"
FUNCTION = """
def update_{n}(model, lr):
    for p in model.parameters():
        p.data.add_(p.grad.data, alpha=-lr)
        p.data = p.data.clamp(-1, 1)
    out = torch.zeros(4, 2)
    for t in range(4):
        out[t] = model(torch.rand(2))
    return out.data


def train_{n}(model, x):
    model(x).sum().backward()
    update_{n}(model, 0.1)
"""
SITES = """    loss = model(x).sum()
    loss.backward()
    model.weight.data.mul_(0.9)
    model.bias.data = model.bias.data * 0.5
    log.append(loss.data)
"""


def functions(numbers):
    return "import torch\n" + "".join(FUNCTION.format(n=n) for n in numbers)


def chain(size):
    calls = (f"def level_{n}(model):\n    level_{n - 1}(model)\n" for n in range(1, size))
    write = "def level_0(model):\n    model.weight.data.mul_(0.5)\n"
    return "import torch\n" + write + "".join(calls)


def lineage(size):
    body = "    def reset_{n}(self):\n        self.scale.data.zero_()\n"
    below = (f"class C{n}(C{n - 1}):\n" + body.format(n=n) for n in range(1, size))
    base = "class C0(torch.nn.Module):\n    def __init__(self):\n"
    base += "        self.scale = torch.nn.Parameter(torch.ones(1))\n"
    return "import torch\n" + base + "".join(below)


def notebook(source):
    parts = source.split("\n\n\n")
    cells = [{"cell_type": "code", "source": part.splitlines(True)} for part in parts]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1)


GROWING = {
    "files": lambda size: {f"m{n}.py": f"import m{n // 2}\n" + functions([n]) for n in range(size)},
    "length of a file": lambda size: {"a.py": functions(range(size))},
    "training rounds": lambda size: {
        "a.py": "import torch\ndef f(model, x, log):\n" + SITES * size
    },
    "call depth": lambda size: {"a.py": chain(size)},
    "class depth": lambda size: {"a.py": lineage(size)},
    "shell lines": lambda size: {"a.ipynb": notebook("!ls\n" * 10 * size + functions([0]))},
    "cells of a notebook": lambda size: {"a.ipynb": notebook(functions(range(size)))},
}


def laid_out(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def small(scratch):
    source = ORDINARY / "main.py"
    folder = laid_out(scratch / "small", {"a.ipynb": notebook(source.read_text())})
    for path in ORDINARY.glob("*.py"):
        (folder / path.name).write_text(path.read_text())
    api = "from torchmend_codemods import migrate; migrate(open('main.py').read())"
    commands = {
        "import click, rich": [sys.executable, "-c", "import click, rich.console"],
        "--help": [TORCHMEND, "--help"],
        "check": [TORCHMEND, "check", "main.py"],
        "diff": [TORCHMEND, "diff", "main.py"],
        "preview": [TORCHMEND, "diff", "--color", "always", "main.py"],
        "fix -": [TORCHMEND, "fix", "-"],
        "check a notebook": [TORCHMEND, "check", "a.ipynb"],
        "Python API": [sys.executable, "-c", api],
    }
    jobs = {name: partial(run_once, words, folder, source) for name, words in commands.items()}
    timings = in_turn(jobs, 15)
    for name, (seconds, *_) in timings.items():
        ratio = seconds / timings["import click, rich"].seconds
        print(f"{name:22} {seconds * 1000:5.0f} ms {ratio:4.1f} x")


def growth(scratch):
    for name, make in GROWING.items():
        folders = {size: laid_out(scratch / f"{name} {size}", make(size)) for size in (100, 1000)}
        jobs = {size: partial(run_once, [TORCHMEND, "diff"], at) for size, at in folders.items()}
        once, tenfold = (timing.processor_seconds for timing in in_turn(jobs, 2).values())
        print(f"{name:22} {once:5.2f} s, tenfold {tenfold:5.2f} s: {tenfold / once:4.1f} x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        small(Path(scratch))
        growth(Path(scratch))
