"""Rewrite an RNN with torchmend, and time its forward and backward pass before and after.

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


def unroll(cell, x, hidden):
    steps, batch, _ = x.shape
    out = torch.zeros(steps, batch, hidden)
    h = torch.zeros(batch, hidden)
    for t in range(steps):
        h = cell(x[t], h)
        out[t] = h
    return out
"""


def milliseconds(source, steps):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    torch.set_num_threads(1)
    program = {}
    exec(source, program)
    cell, x, times = torch.nn.RNNCell(FEATURES, HIDDEN), torch.randn(steps, BATCH, FEATURES), []
    for _ in range(4 if steps > 200 else 12):
        started = time.perf_counter()
        program["unroll"](cell, x, HIDDEN).pow(2).sum().backward()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])


def main():
    forms = {"slots": migrate(RNN).source, "append": migrate(RNN, unsafe=True).source}
    assert RNN not in forms.values()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for steps in (50, 200, 1000):
            before = pool.apply(milliseconds, (RNN, steps))
            after = {form: pool.apply(milliseconds, (text, steps)) for form, text in forms.items()}
            gains = (f"{form} {ms:.1f} ms ({before / ms:.1f} x)" for form, ms in after.items())
            print(f"{steps:4} steps: before {before:.1f} ms,", ", ".join(gains))


if __name__ == "__main__":
    main()
