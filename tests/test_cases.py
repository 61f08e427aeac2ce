"""Every case is rewritten, compared with its expected text, and run before and after."""

import ast
import contextlib
import difflib
import io
import os
import sys
import tokenize
from pathlib import Path

import pytest

from cases import CASES, FIXTURES, count, joins, kind_of, lay_out, name_of, sources
from programs import assert_same, call_folder, in_own_process
from torchmend_codemods import migrate


def rewrite(folder, unsafe=False):
    """Rewrite the folder. Returns the new texts, and what a default run leaves in the old ones."""
    done = {p: migrate(t, path=folder / p, unsafe=unsafe) for p, t in sources(folder).items()}
    for path, migration in done.items():
        (folder / path).write_text(migration.source)
    held = [
        f"{path}:{finding.line}: {finding.safety.value}: {finding.cause}"
        for path, migration in done.items()
        for finding in migration.findings
        if not finding.safety.is_default
    ]
    return {path: migration.source for path, migration in done.items()}, list(dict.fromkeys(held))


def comments(texts):
    tokens = (
        t for text in texts.values() for t in tokenize.generate_tokens(io.StringIO(text).readline)
    )
    return sorted(token.string for token in tokens if token.type == tokenize.COMMENT)


def oldest_python(text):
    for minor in range(7, sys.version_info.minor):
        with contextlib.suppress(SyntaxError):
            ast.parse(text, feature_version=(3, minor))
            return minor
    return sys.version_info.minor


def as_diff(title, before, after):
    lines = []
    for path, text in before.items():
        sides = (text.splitlines(), after[path].splitlines())
        changes = list(difflib.unified_diff(*sides, n=0, lineterm=""))[2:]
        lines += [f"=== {path}, {title}", *changes] if changes else []
    return lines


def assert_expected(case, lines):
    expected, text = FIXTURES / "expected" / f"{name_of(case)}.diff", "\n".join([*lines, ""])
    if os.environ.get("UPDATE_EXPECTED"):
        expected.parent.mkdir(exist_ok=True)
        expected.write_text(text) if text else expected.unlink(missing_ok=True)
    assert text == (expected.read_text() if expected.exists() else "")


def assert_complete(case, before, after):
    old, new = "\n".join(before.values()), "\n".join(after.values())
    nodes = (node for text in after.values() for node in ast.walk(ast.parse(text)))
    assert not [ast.unparse(node) for node in nodes if getattr(node, "attr", "") == "data"]
    gains = [
        word
        for line in comments(before)
        if line.startswith("# gains:")
        for word in line.split()[2:]
    ]
    for text in gains:
        assert new.count(text) > old.count(text), f"the rewrite does not add {text}"
    if case.parent.name == "loops":
        assert joins(after) > joins(before), "the rewrite adds no stack or cat"


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_case(case, tmp_path):
    kind = kind_of(case)
    original, default, unsafe = (lay_out(case, tmp_path / name) for name in "abc")
    before, (after, held) = sources(original), rewrite(default)
    opted, _ = rewrite(unsafe, unsafe=True)
    if after != before:
        assert rewrite(default)[0] == after, "a second run changes it again"
    if opted != before:
        assert rewrite(unsafe, unsafe=True)[0] == opted, "a second unsafe run changes it again"
    assert comments(before) == comments(after) == comments(opted)
    assert all(oldest_python(opted[path]) <= oldest_python(text) for path, text in before.items())
    assert count("][...] =", opted) <= count("][...] =", before), "fills a list of placeholders"
    if kind == "other":
        assert opted == before
    elif kind in ("fix", "repair", "optin"):
        assert_complete(case, before, opted if kind == "optin" else after)
    entries = before[Path("main.py")]
    has_verify = "def verify(" in entries

    def assert_returns(result, folder, texts):
        # Stacking changes the order in which gradients are summed.
        tolerance = 1e-6 if joins(texts) > joins(before) else 0.0
        if texts != before:
            assert_same(result, call_folder(folder, "main"), tolerance)

    def run():
        if "def main(" in entries:
            result = call_folder(original, "main")
            assert_returns(result, default, after)
            if kind == "manual" or (kind == "optin" and not has_verify):
                assert_returns(result, unsafe, opted)
            if kind == "loud":
                with contextlib.suppress(RuntimeError):
                    assert_returns(result, unsafe, opted)
        if has_verify:
            with pytest.raises(Exception):  # noqa: B017
                call_folder(original, "verify")
            call_folder(unsafe if kind == "optin" else default, "verify")

    in_own_process(run)
    diffs = as_diff("by default", before, after) + as_diff("then --unsafe", after, opted)
    assert_expected(case, diffs + ["=== held back"] * bool(held) + held)
