"""Times commands in turn, so that a change in the machine's load hits all of them alike."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

BIN = Path(sys.executable).parent
TORCHMEND = str(BIN / "torchmend")


class Timing(NamedTuple):
    seconds: float  # The median.
    megabytes: float  # The largest peak of any one process.
    processor_seconds: float  # The median, of all processes together.


def run_once(command, folder, stdin=os.devnull, env=None):
    with open(stdin) as given, open(os.devnull, "w") as nowhere:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, stdin=given, stdout=nowhere, stderr=nowhere, env=env
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"{command} exited with {process.returncode} in {folder}")
    return Timing(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def in_turn(jobs, runs):
    """`jobs` maps a name to a function that runs one command and returns its timing."""
    # An editable install has no bytecode yet, and the environment may forbid writing it on import.
    for package in ("torchmend", "torchmend_codemods"):
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(runs + 1)][1:]
    return {
        name: Timing(
            statistics.median(each[name].seconds for each in rounds),
            max(each[name].megabytes for each in rounds),
            statistics.median(each[name].processor_seconds for each in rounds),
        )
        for name in jobs
    }
