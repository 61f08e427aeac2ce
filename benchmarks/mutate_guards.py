"""Switches off one condition at a time, and lists those that no test notices.

    python benchmarks/mutate_guards.py [MODULE...] [--tests tests/test_hunks.py ...]
    python benchmarks/mutate_guards.py --only survivors.txt --since HEAD
    python benchmarks/mutate_guards.py --changed main

A module is a path or a pattern in the library, such as `analysis/views.py`. A mutant makes a test
false, makes a comprehension's filter false or true, or drops one operand of `and` or `or`. It is
noticed if it changes the expected outcome of a case or a guard in fixtures/, crashes or hangs, or
fails one of `--tests`. Only what reaches the condition with a deciding value is run again.

Survivors are printed as they are found. The second form takes such a list, and tries on it only
the guards that are new since a commit. The third takes only the conditions on lines that have
changed since a commit.
"""

import argparse
import ast
import mmap
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
LIBRARY = "torchmend_codemods"
MODULES = [
    *(f"planning/{m}.py" for m in ("loops", "guards", "stacks", "spelling")),
    "rules/placeholder_*.py",
    *(f"analysis/loops/{m}.py" for m in ("order", "trips", "aliases", "evidence", "fills")),
    *(f"analysis/loops/{m}.py" for m in ("allocations", "layers", "surgery", "callers")),
    *(f"analysis/loops/{m}.py" for m in ("sizes", "shapes")),
    "rules/[dguv]*.py",
    *(f"planning/{m}.py" for m in ("assignments", "blocks", "obstacles", "reads", "fresh_tensors")),
    *(f"analysis/{m}.py" for m in ("construction", "agreement", "views", "receivers")),
    *(f"analysis/{m}.py" for m in ("escapes", "temporaries", "holders", "layouts", "sources")),
    *(f"analysis/{m}.py" for m in ("purity", "laziness", "liveness", "effects", "reflection")),
    *(f"analysis/{m}.py" for m in ("sites", "hooks", "patches", "classes", "places", "backward")),
    *(f"analysis/{m}.py" for m in ("gradients", "scalars", "features", "loops/backprop")),
    *(f"analysis/{m}.py" for m in ("records", "activations", "specials", "program", "flags")),
]
# One byte for each mutant, in a file, so that the commands that tests start share them.
REACHED, OFF = 1, 2
SWITCHES = f"""
import mmap, os
state = mmap.mmap(os.open(os.path.dirname(__file__) + "/state", os.O_RDWR), 0)
def force(index, forced, value):
    if bool(value) is forced:
        return value
    state[index] |= {REACHED}
    return forced if state[index] & {OFF} else value
def is_off(index):
    return state[index] & {OFF}
def note(index, value):
    state[index] |= {REACHED}
    return value
"""


def switch(function, *arguments):
    nodes = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name("_switches"), function), nodes, [])


class Instrument(ast.NodeTransformer):
    """Builds all of a module's mutants into it, and describes them in `mutants`."""

    def __init__(self, name, mutants):
        self.name, self.mutants = name, mutants

    def add(self, node, change):
        place = f"{self.name}:{node.lineno}:{node.col_offset + 1}"
        self.mutants.append(f"{place}: {change}: {ast.unparse(node)}")
        return len(self.mutants) - 1

    def forced(self, test, *values):
        # Dropping the operands of such a test asks more than forcing all of it.
        covered = isinstance(test.op, ast.And) if isinstance(test, ast.BoolOp) else None
        indices = {value: self.add(test, value) for value in values if value is not covered}
        test = self.visit(test)
        for value, index in indices.items():
            test = switch("force", index, value, test)
        return test

    def visit_If(self, node):
        if ast.unparse(node.test) == "TYPE_CHECKING":
            return node
        test, node.test = self.forced(node.test, False), ast.Constant(None)
        self.generic_visit(node).test = test
        return node

    visit_IfExp = visit_If

    def visit_comprehension(self, node):
        node.iter = self.visit(node.iter)
        node.ifs = [self.forced(test, False, True) for test in node.ifs]
        return node

    def visit_BoolOp(self, node):
        indices = [self.add(value, "dropped") for value in node.values]
        *first, last = zip(indices, map(self.visit, node.values), strict=True)
        rest = [switch("force", at, isinstance(node.op, ast.And), value) for at, value in first]
        # The last operand is the result, so no constant can stand in for it.
        whole = ast.BoolOp(node.op, [*rest, switch("note", *last)])
        return ast.IfExp(switch("is_off", last[0]), ast.BoolOp(node.op, rest), whole)


def instrument(patterns, folder):
    """Make an instrumented copy of the library the one that is imported."""
    library, mutants = shutil.copytree(TOP / "codemods" / LIBRARY, folder / LIBRARY), []
    for pattern in patterns:
        for path in sorted(library.glob(pattern)) or sys.exit(f"no module matches {pattern}"):
            tree = Instrument(path.relative_to(library), mutants).visit(ast.parse(path.read_text()))
            text = ast.unparse(ast.fix_missing_locations(tree))
            future = "from __future__ import annotations\n"
            path.write_text(f"{future}import _switches\n{text.replace(future, '')}")
    (folder / "_switches.py").write_text(SWITCHES)
    (folder / "state").write_bytes(bytes(len(mutants) + 1))
    sys.path[:0] = [str(folder), str(TOP / "cli"), str(TOP / "tests")]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])
    return mutants, mmap.mmap(os.open(folder / "state", os.O_RDWR), 0)


def is_in(commit, guard):
    return f"### {guard.title}\n{guard.code}" in table_at(commit, guard.table.name)


@cache
def table_at(commit, name):
    command = ["git", "show", f"{commit}:fixtures/guards/{name}"]
    return subprocess.run(command, cwd=TOP, capture_output=True, text=True).stdout


def is_changed(commit, mutant):
    module, line, _ = mutant.split(":", 2)
    return int(line) in changed_lines(commit, module)


@cache
def changed_lines(commit, module):
    command = ["git", "diff", "-U0", commit, "--", f"codemods/{LIBRARY}/{module}"]
    diff = subprocess.run(command, cwd=TOP, stdout=subprocess.PIPE, text=True, check=True).stdout
    hunks = re.findall(r"^@@ \S+ \+(\d+),?(\d*)", diff, flags=re.MULTILINE)
    return {int(start) + at for start, count in hunks for at in range(int(count or 1))}


def fixture_checks(folder, since):
    """For each case and guard, a function that tells whether its outcome is still the same."""
    from cases import CASES, lay_out, sources
    from guards import GUARDS, outcome
    from torchmend_codemods import engine, migrate
    from torchmend_codemods.analysis.facts import Analysis
    from torchmend_codemods.analysis.project import Project
    from torchmend_codemods.settings import Settings

    def findings(root, texts):
        return [
            engine.find(text, str(root / path), Analysis(Project(str(root))), Settings())
            for path, text in texts.items()
        ]

    def case_outcome(root):
        for path, text in sources(root).items():
            default, found = migrate(text, path=root / path)
            yield default, migrate(text, path=root / path, unsafe=True).source
            yield {(f.line, f.safety, f.cause) for f in found if not f.safety.is_default}

    def check(root, slow):
        quick = partial(findings, root, sources(root))
        found, expected = quick(), list(slow(root))
        return lambda: quick() == found or list(slow(root)) == expected

    for at, case in enumerate([] if since else CASES):
        yield check(lay_out(case, folder / f"case{at}"), case_outcome)
    for at, guard in enumerate(GUARDS):
        if not (since and is_in(since, guard)):
            yield check(guard.lay_out(folder / f"guard{at}"), partial(outcome, guard))


def passes(check, seconds):
    for name, module in list(sys.modules.items()):
        if name.startswith((f"{LIBRARY}.analysis", f"{LIBRARY}.planning")):
            for value in vars(module).values():
                getattr(value, "cache_clear", bool)()
    # Processor time, so that a busy machine is no hang. The clock is for the commands of tests.
    for each in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(each, lambda *_: sys.exit("hung"))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.alarm(seconds + 300)
    try:
        return check()
    except (Exception, SystemExit):
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


class Suite:
    """Checks, and the mutants that each of them reaches."""

    def __init__(self, checks, state):
        self.state, self.runs = state, []
        for check in checks:
            state[:], started = bytes(len(state)), time.process_time()
            if not passes(check, 600):
                sys.exit(f"fails without a mutant: {check}")
            self.runs.append((time.process_time() - started, state[:], check))
        self.runs.sort(key=lambda run: run[0])
        seconds = sum(run[0] for run in self.runs)
        print(f"{len(self.runs)} checks take {seconds:.0f} s", file=sys.stderr, flush=True)

    def reaching(self, index):
        return [run for run in self.runs if run[1][index]]

    def notices(self, index):
        self.state[index] = OFF
        runs = self.reaching(index)
        failed = next((run for run in runs if not passes(run[2], 3 + int(10 * run[0]))), None)
        self.state[index] = 0
        if failed:  # It is likely to notice the next mutant too.
            self.runs.sort(key=lambda run: run is not failed)
        return bool(failed)


def report(mutants, indices, suites):
    left = 0
    for index in indices:
        if not any(suite.notices(index) for suite in suites):
            left += 1
            reached = sum(len(suite.reaching(index)) for suite in suites)
            print(f"{mutants[index]}  [reached by {reached}]", flush=True)
    print(f"{len(indices) - left} of {len(indices)} mutants are noticed")


def run_tests(files, use):
    """Call `use` with a check for each test in the files."""
    import pytest
    from _pytest.runner import runtestprotocol

    def check(item):
        return not any(report.failed for report in runtestprotocol(item, log=False))

    class Plugin:
        def pytest_runtestloop(self, session):
            use([partial(check, item) for item in session.items])
            return True

    if pytest.main(["-qq", "-p", "no:cacheprovider", *files], [Plugin()]):
        sys.exit("the tests did not run")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("--tests", nargs="+", help="pytest files to try on what is left")
    parser.add_argument("--only", type=Path, help="a list of survivors, to try only those")
    parser.add_argument("--since", metavar="COMMIT", help="try only the guards that it lacks")
    parser.add_argument("--changed", metavar="COMMIT", help="mutate only lines changed since")
    arguments = parser.parse_args()
    os.environ.pop("UPDATE_EXPECTED", None)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        mutants, state = instrument(arguments.modules, folder)
        indices = range(len(mutants))
        if arguments.only:
            lines = arguments.only.read_text().splitlines()
            listed = {line.rpartition("  [reached by ")[0] for line in lines}
            indices = [index for index in indices if mutants[index] in listed]
        if arguments.changed:
            indices = [index for index in indices if is_changed(arguments.changed, mutants[index])]
        fixtures = Suite(fixture_checks(folder, arguments.since), state)

        def with_tests(checks):
            report(mutants, indices, [fixtures, Suite(checks, state)])

        if arguments.tests:
            run_tests(arguments.tests, with_tests)
        else:
            report(mutants, indices, [fixtures])


if __name__ == "__main__":
    main()
