"""Switches off one condition at a time, and lists those that no test notices.

    python benchmarks/mutate_guards.py [MODULE...] [--tests tests/test_hunks.py ...]

A module is a path or a pattern in the library, such as `analysis/views.py`. A mutant makes a test
false, makes a comprehension's filter false or true, or drops one operand of `and` or `or`. It is
noticed if it changes the expected outcome of a case or a guard in fixtures/, crashes or hangs, or
fails one of `--tests`. Only what reaches the condition with a deciding value is run again.
"""

import argparse
import ast
import mmap
import os
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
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
    "analysis/sites.py",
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
        self.mutants.append(f"{self.name}:{node.lineno}: {change}: {ast.unparse(node)}")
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


def fixture_checks(folder):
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

    for at, case in enumerate(CASES):
        yield check(lay_out(case, folder / f"case{at}"), case_outcome)
    for at, guard in enumerate(GUARDS):
        yield check(guard.lay_out(folder / f"guard{at}"), partial(outcome, guard))


def passes(check, seconds):
    for name, module in list(sys.modules.items()):
        if name.startswith((f"{LIBRARY}.analysis", f"{LIBRARY}.planning")):
            for value in vars(module).values():
                getattr(value, "cache_clear", bool)()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("hung"))
    signal.alarm(seconds)
    try:
        return check()
    except (Exception, SystemExit):
        return False
    finally:
        signal.alarm(0)


def survivors(indices, checks, state, reached):
    runs = []
    for check in checks:
        state[:], started = bytes(len(state)), time.perf_counter()
        if not passes(check, 600):
            sys.exit(f"fails without a mutant: {check}")
        runs.append((time.perf_counter() - started, state[:], check))
    runs.sort(key=lambda run: run[0])
    for index in indices:
        state[index] = OFF
        reaching = [(check, 5 + int(10 * cost)) for cost, hits, check in runs if hits[index]]
        reached[index] += len(reaching)
        if all(passes(*each) for each in reaching):
            yield index
        state[index] = 0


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
    arguments = parser.parse_args()
    os.environ.pop("UPDATE_EXPECTED", None)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        mutants, state = instrument(arguments.modules, folder)
        left, reached = list(range(len(mutants))), [0] * len(mutants)

        def narrow(checks):
            left[:] = list(survivors(left, checks, state, reached))

        narrow(fixture_checks(folder))
        if arguments.tests and left:
            run_tests(arguments.tests, narrow)
    for index in left:
        print(f"{mutants[index]}  [reached by {reached[index]}]")
    print(f"{len(mutants) - len(left)} of {len(mutants)} mutants are noticed")


if __name__ == "__main__":
    main()
