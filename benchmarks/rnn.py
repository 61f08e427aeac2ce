"""Rewrite an RNN with torchmend, and compare its training time and inference memory.

    python benchmarks/rnn.py

Each measurement has a process of its own under a memory cap, because the original's backward
pass can fragment the heap without bound.
"""

import multiprocessing
import resource
import statistics
import time

import torch

from torchmend_codemods import migrate

MEMORY_CAP = 12 << 30
BATCH, FEATURES, HIDDEN = 32, 32, 256
RNN = """import torch
from torch import nn


class Unrolled(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.hidden = hidden
        self.cell = nn.RNNCell(features, hidden)

    def forward(self, x):
        steps, batch, _ = x.shape
        out = torch.zeros(steps, batch, self.hidden)
        h = torch.zeros(batch, self.hidden)
        for t in range(steps):
            h = self.cell(x[t], h)
            out[t] = h
        return out
"""
# The same steps, with a running sum in place of a tensor of them: what no rewrite can save.
CELL = RNN.replace("torch.zeros(steps, batch, self.hidden)", "0").replace("out[t] =", "out = out +")


def build(source, steps):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    torch.set_num_threads(1)
    program = {}
    exec(source, program)
    return program["Unrolled"](FEATURES, HIDDEN), torch.randn(steps, BATCH, FEATURES)


def training_milliseconds(source, steps):
    """The median CPU time of a forward and a backward pass, after one to warm up."""
    (model, x), times = build(source, steps), []
    for _ in range(max(8, 2000 // steps)):
        started = time.process_time()
        model(x).pow(2).sum().backward()
        times.append(time.process_time() - started)
    return 1000 * statistics.median(times[1:])


def inference_megabytes(source, steps):
    """What one pass adds to the peak of the process, and that peak."""
    model, x = build(source, steps)
    with torch.no_grad():
        model(x[:2])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model(x)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak - before) / 1024, peak / 1024


def main():
    sources = RNN, migrate(RNN).source
    assert "stack(" in sources[1]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for steps in (10, 100, 1000):
            old, new = (pool.apply(training_milliseconds, (each, steps)) for each in sources)
            print(f"training, {steps:4} steps: {old:.2f} ms, then {new:.2f} ms ({old / new:.1f} x)")
        print(
            f"the cell alone, 1000 steps: {pool.apply(training_milliseconds, (CELL, 1000)):.2f} ms"
        )
        old, new = (pool.apply(inference_megabytes, (each, 4000)) for each in sources)
        for title, a, b in zip(("growth", "peak"), old, new, strict=True):
            print(f"inference, 4000 steps, {title}: {a:.0f} MB, then {b:.0f} MB ({b / a:.2f} x)")


if __name__ == "__main__":
    main()
