"""Rewrite copies of real packages and check what must hold for any of them.

    python benchmarks/check_corpus.py FOLDER...

With and without --unsafe: no file fails, every result compiles, ruff finds no new undefined name,
no comment is lost, and a second run changes nothing. Also prints each package's counts.
"""

import io
import json
import shutil
import subprocess
import sys
import tempfile
import tokenize
import warnings
from collections import Counter
from pathlib import Path

TORCHMEND = [sys.executable, "-m", "torchmend"]


def run(command, folder):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


def contents(tree):
    return {path: path.read_bytes() for path in tree.rglob("*.py")}


def comments(content):
    tokens = tokenize.tokenize(io.BytesIO(content).readline)
    return Counter(token.string for token in tokens if token.type == tokenize.COMMENT)


def undefined_names(tree):
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821"]
    found = json.loads(run([*ruff, "--output-format", "json", "."], tree).stdout)
    return Counter((each["filename"], each["message"]) for each in found)


def only_python(folder, names):
    return [name for name in names if not name.endswith(".py") and Path(folder, name).is_file()]


def problems(package, flags):
    with tempfile.TemporaryDirectory() as scratch:
        tree = shutil.copytree(package, Path(scratch, package.name), ignore=only_python)
        before, undefined = contents(tree), undefined_names(tree)
        first = run([*TORCHMEND, "fix", "--yes", *flags], tree)
        yield from (line for line in first.stderr.splitlines() if line.startswith("error"))
        for path, content in contents(tree).items():
            if content != before[path]:
                compile(content, str(path), "exec")
                if comments(content) != comments(before[path]):
                    yield f"{path}: the comments changed"
        yield from (f"{path}: {name}" for path, name in undefined_names(tree) - undefined)
        if again := run([*TORCHMEND, "diff", *flags], tree).stdout:
            yield f"a second run changes it again:\n{again}"


def counts(package):
    findings = json.loads(run([*TORCHMEND, "check", "--format", "json"], package).stdout)[
        "findings"
    ]
    data = Counter(f["safety"] for f in findings if f["rule"].startswith("data-"))
    loops = Counter(f["cause"] or f["safety"] for f in findings if f["rule"].startswith("place"))
    unknown = sum(f["rule"] == "unknown-receiver" for f in findings)
    return f".data {dict(data)}, unknown receivers {unknown}, loops {dict(loops)}"


def main():
    warnings.simplefilter("ignore")
    failed = False
    for package in (Path(given).resolve() for given in sys.argv[1:]):
        print(f"{package.name}: {counts(package)}")
        for flags in ([], ["--unsafe"]):
            for problem in problems(package, flags):
                print(f"  {' '.join(flags)} {problem}")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
