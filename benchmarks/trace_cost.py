"""Time the workloads with and without `torchmend trace`, and `check` with and without the trace.

python benchmarks/trace_cost.py CORPUS_FOLDER
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import TORCHMEND, in_turn, run_once

WORKLOADS = {"deepspeed": "deepspeed_train.py", "torch_optimizer": "optimizer_steps.py"}


def main():
    for package, script in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as scratch:
            tree = shutil.copytree(Path(sys.argv[1], package), Path(scratch, "tree"))
            workload = [sys.executable, Path(__file__).resolve().parent / "workloads" / script]
            commands = {
                "run": workload,
                "traced": [TORCHMEND, "trace", "-o", "trace.json", "--", *workload],
                "check": [TORCHMEND, "check"],
                "check --trace": [TORCHMEND, "check", "--trace", "trace.json"],
            }
            env = {**os.environ, "PYTHONPATH": str(tree)}
            jobs = {
                name: partial(run_once, words, tree, env=env) for name, words in commands.items()
            }
            seconds = {name: timing.seconds for name, timing in in_turn(jobs, 5).items()}
        listed = ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())
        print(f"{package}: {listed}; tracing costs {seconds['traced'] / seconds['run']:.2f} x")


if __name__ == "__main__":
    main()
