"""Every case is rewritten, compared with its expected text, and run before and after."""

import ast
import contextlib
import difflib
import io
import os
import sys
import tokenize

import pytest

from cases import CASES, FIXTURES, kind_of, lay_out, name_of, sources, tolerance_of
from programs import assert_same, call_folder, in_own_process
from torchmend_codemods import migrate


def rewrite(folder, unsafe=False):
    new = {p: migrate(t, path=folder / p, unsafe=unsafe).source for p, t in sources(folder).items()}
    for path, text in new.items():
        (folder / path).write_text(text)
    return new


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
    for text in gains + ["stack("] * (case.parent.name == "loops"):
        assert new.count(text) > old.count(text), f"the rewrite does not add {text}"


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_case(case, tmp_path):
    kind = kind_of(case)
    original, default, unsafe = (lay_out(case, tmp_path / name) for name in "abc")
    before, after, opted = sources(original), rewrite(default), rewrite(unsafe, unsafe=True)
    assert rewrite(default) == after, "a second run changes it again"
    assert rewrite(unsafe, unsafe=True) == opted, "a second unsafe run changes it again"
    assert comments(before) == comments(after) == comments(opted)
    assert all(oldest_python(opted[path]) <= oldest_python(text) for path, text in before.items())
    if kind == "other":
        assert opted == before
    elif kind != "keep":
        assert_complete(case, before, opted if kind == "optin" else after)
    entries = before[min(before, key=lambda path: str(path) != "main.py")]

    def run():
        if "def main(" in entries:
            result = call_folder(original, "main")
            assert_same(result, call_folder(default, "main"), tolerance_of(case))
            if kind == "optin" and "def verify(" not in entries:
                assert_same(result, call_folder(unsafe, "main"), tolerance_of(case))
        if "def verify(" in entries:
            with pytest.raises(Exception):  # noqa: B017
                call_folder(original, "verify")
            call_folder(unsafe if kind == "optin" else default, "verify")

    in_own_process(run)
    assert_expected(
        case, as_diff("by default", before, after) + as_diff("then --unsafe", after, opted)
    )
