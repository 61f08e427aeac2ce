"""Time torchmend against ruff, and TorchFix on request, on the same trees.

    python benchmarks/speed.py TREE... [--runs N] [--torchfix PATH_TO_TORCHFIX]

TorchFix pins its own libcst, so install it in a virtual environment of its own.
"""

import argparse
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

from timing import BIN, TORCHMEND, in_turn, run_once


def fix_a_copy(tree):
    with tempfile.TemporaryDirectory() as scratch:
        return run_once([TORCHMEND, "fix", "--yes"], shutil.copytree(tree, Path(scratch, "tree")))


def typical_file(tree):
    """Of the files with a write through `.data`, the one of median size."""
    found = (
        path for path in tree.rglob("*.py") if re.search(rb"\.data\.\w+_\(", path.read_bytes())
    )
    by_size = sorted(found, key=lambda path: (path.stat().st_size, path))
    return by_size[len(by_size) // 2].resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trees", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--torchfix")
    options = parser.parse_args()
    commands = {
        "ruff": [BIN / "ruff", "check", "--isolated", "--no-cache", "--exit-zero"],
        "check": [TORCHMEND, "check"],
        "diff": [TORCHMEND, "diff"],
        "preview": [TORCHMEND, "diff", "--color", "always"],
    }
    for tree in options.trees:
        jobs = {name: partial(run_once, command, tree) for name, command in commands.items()}
        jobs["one file"] = partial(run_once, [TORCHMEND, "check", typical_file(tree)], tree)
        timings = in_turn({**jobs, "fix --yes": partial(fix_a_copy, tree)}, options.runs)
        print(tree.name)
        for name, (seconds, megabytes, _) in timings.items():
            ratio = seconds / timings["ruff"].seconds
            print(f"  {name:10} {seconds:7.2f} s {ratio:5.1f} x ruff {megabytes:5.0f} MB")
        if options.torchfix:
            seconds = run_once([options.torchfix, "."], tree).seconds
            print(
                f"  TorchFix   {seconds:7.2f} s {seconds / timings['check'].seconds:5.0f} x check"
            )


if __name__ == "__main__":
    main()
