"""The commands, their options and their configuration."""

import json
import shutil
import subprocess
import sys

import pytest

from cases import FIXTURES
from commands import LEGACY, LOADING, MENDED, findings, paths, run, write
from programs import assert_same, call_folder, in_own_process


def test_the_demo_project_trains_as_before(tmp_path):
    folder = shutil.copytree(FIXTURES / "legacy", tmp_path / "legacy")
    assert "1 waiting for --unsafe" in run(folder, "fix", "--yes").err
    assert "states.append(state" in (folder / "model.py").read_text()
    results = (
        lambda each=each: call_folder(each, "main") for each in (FIXTURES / "legacy", folder)
    )
    in_own_process(lambda: assert_same(*(result() for result in results), 1e-6))


def test_exit_statuses(tmp_path):
    write(tmp_path, {"a.py": LEGACY, "clean.py": MENDED})
    assert run(tmp_path, "check").returncode == 1
    assert run(tmp_path, "check", "clean.py").returncode == run(tmp_path, "diff").returncode == 0
    done = run(tmp_path, "check", "--format", "json", "missing.py", "a.py")
    report = json.loads(done.out)
    assert done.returncode == 2 and "missing.py: cannot be read" in done.err
    assert len(report["findings"]) == 1 and report["errors"][0]["path"] == "missing.py"


def test_fix_without_a_terminal_only_previews(tmp_path):
    done = run(write(tmp_path, {"a b.py": LEGACY}), "fix", "a b.py")
    assert "+        with torch.no_grad():" in done.out
    assert "Next: torchmend fix --yes 'a b.py'" in done.err
    assert (tmp_path / "a b.py").read_text() == LEGACY


def test_standard_input(tmp_path):
    assert run(tmp_path, "fix", "-", stdin=LEGACY.encode()).out == MENDED
    assert run(tmp_path, "fix", "-", stdin=b"x = 1").out == "x = 1"
    broken = run(tmp_path, "fix", "-", stdin=b"x.data = (")
    assert (broken.returncode, broken.out) == (2, "x.data = (")
    named = run(tmp_path, "check", "-", "--stdin-filename", "a.py", stdin=LEGACY.encode())
    assert "a.py:6:9: data-write [safe]" in named.out


def test_unsafe_and_assign(tmp_path):
    for flags, call in (
        ([], None),
        (["--unsafe"], "set_"),
        (["--unsafe", "--assign", "copy"], "copy_"),
        (["--unsafe", "--assign", "set"], "set_"),
    ):
        result = run(tmp_path, "fix", "-", *flags, stdin=LOADING.encode()).out
        assert f"p.{call}(checkpoint[name])" in result if call else result == LOADING


def test_unknown_receivers_are_counted_and_never_rewritten(tmp_path):
    source = "import torch\ndef f(thing):\n    thing.data.zero_()\n"
    done = run(write(tmp_path, {"a.py": source}), "check")
    assert done.returncode == 0 and "1 unknown receiver" in done.out and "a.py:3" not in done.out
    assert "a.py:3:5: unknown-receiver [manual]" in run(tmp_path, "check", "--show-unknown").out
    assert [f["safety"] for f in findings(tmp_path)] == ["manual"]
    assert run(tmp_path, "diff", "--unsafe").out == ""


def test_discovery(tmp_path):
    skipped = ["build/a.py", "env/lib/a.py", ".git/a.py", "sub/local.py", "old/a.py", "x_pb2.py"]
    files = dict.fromkeys([*skipped, "sub/kept.py", "sub/y_pb2.py"], LEGACY)
    ignores = {
        ".gitignore": "\ufeffbuild/\r\n*_pb2.py\r\n",
        "sub/.gitignore": "local.py\n!y_pb2.py\n",
    }
    write(tmp_path, {**files, **ignores, "env/pyvenv.cfg": ""})
    assert paths(tmp_path, "--exclude", "old") == ["sub/kept.py", "sub/y_pb2.py"]
    assert paths(tmp_path, "--exclude", "old", "old/a.py", "build") == ["build/a.py", "old/a.py"]
    assert paths(tmp_path / "sub") == ["kept.py", "y_pb2.py"]


def test_evidence_comes_from_files_that_were_not_named(tmp_path):
    caller = "from pkg import clip as c\ndef f(m, x):\n    y = m(x)\n    c(m)\n    y.backward()\n"
    files = {"src/pkg/ops.py": LEGACY, "src/pkg/__init__.py": "from .ops import *\n"}
    write(tmp_path, {**files, "scripts/train.py": caller, "pyproject.toml": ""})
    (finding,) = findings(tmp_path / "src", "pkg/ops.py")
    assert finding["safety"] == "unsafe" and "train.py:4" in finding["message"]


def test_findings_do_not_depend_on_jobs():
    one, two = (findings(FIXTURES, "cases", "--jobs", jobs) for jobs in (1, 3))
    assert one == two and len(one) > 200


def test_configuration(tmp_path):
    source = "import torch\ndef f(thing, weight):\n    thing.data.zero_()\n    return weight.data\n"
    table = '\ufeff[tool.torchmend]\r\ntensors = ["thing"]\r\nnot-tensors = ["weight"]\r\n'
    table += 'exclude = ["old/"]\r\n'
    write(tmp_path, {"a.py": source, "old/a.py": LEGACY, "b.py": LOADING, "pyproject.toml": table})
    assert [(f["path"], f["rule"]) for f in findings(tmp_path)] == [
        ("a.py", "data-write"),
        ("b.py", "data-assignment"),
    ]
    assert paths(tmp_path, "--select", "data-read,data-write") == ["a.py"]
    write(tmp_path, {"pyproject.toml": table + 'ignore = ["data-write"]'})
    assert paths(tmp_path) == ["b.py"] and paths(tmp_path, "--ignore", "data-assignment") == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("exlude = []", "unknown key 'exlude'; did you mean 'exclude'?"),
        ('select = ["data-red"]', "unknown rule 'data-red'; did you mean 'data-read'?"),
        ('select = "data-read"', "'select' must be a list of strings"),
        ("select = [", "pyproject.toml: "),
    ],
)
def test_bad_configuration(tmp_path, line, message):
    done = run(
        write(tmp_path, {"a.py": LEGACY, "pyproject.toml": f"[tool.torchmend]\n{line}"}), "check"
    )
    assert done.returncode == 2 and "pyproject.toml: " in done.err and message in done.err


@pytest.mark.parametrize(
    ("text", "is_ignored"),
    [
        ("  # torchmend: ignore", True),
        ("  # noqa  # torchmend: ignore[data-read, data-write] why", True),
        ("  # torchmend: ignore[data-read]", False),
        ("\n# torchmend: ignore-file", True),
        ("\n# torchmend: ignore-file[data-read]", False),
        ("; '# torchmend: ignore'", False),
    ],
)
def test_ignore_comments(tmp_path, text, is_ignored):
    assert (not findings(write(tmp_path, {"a.py": LEGACY.rstrip() + text}))) == is_ignored


def test_add_ignores_keeps_only_new_sites_out(tmp_path):
    continued = LOADING.replace("= checkpoint", "= \\\n            checkpoint")
    assert run(write(tmp_path, {"a.py": continued}), "check", "--add-ignores").returncode == 0
    marked = (tmp_path / "a.py").read_text()
    assert "  # torchmend: ignore[data-assignment] " in marked.splitlines()[-3]
    assert run(tmp_path, "check").returncode == 0
    assert run(write(tmp_path, {"a.py": marked + LEGACY}), "check").returncode == 1


def test_explain_version_and_completion(tmp_path):
    assert "placeholder-loop" in run(tmp_path, "explain").out
    page = run(tmp_path, "explain", "data-write").out
    assert all(part in page for part in ("Before", "After", "Held back", "p.data.add_"))
    assert "did you mean 'data-write'" in run(tmp_path, "explain", "data-writ").err
    assert run(tmp_path, "--version").out.startswith("torchmend 0.")
    words = {
        "_TORCHMEND_COMPLETE": "bash_complete",
        "COMP_WORDS": "torchmend explain gr",
        "COMP_CWORD": "2",
    }
    assert run(tmp_path, "explain", env=words).out == "plain,graph-constant\n"


def test_libcst_tool(tmp_path):
    write(tmp_path, {"a.py": LEGACY, ".libcst.codemod.yaml": "modules: [torchmend]\n"})
    command = ["-m", "libcst.tool", "codemod", "codemod.MigrateCommand", "--no-format", "a.py"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "a.py").read_text() == MENDED


def test_the_library_needs_neither_torch_nor_the_command_line():
    script = f"import sys, torchmend_codemods as t; t.migrate({LEGACY!r}); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.split()
    assert "torchmend_codemods" in loaded and not {"torch", "click", "rich", "torchmend"} & set(
        loaded
    )
