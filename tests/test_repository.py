"""Which files are searched, which serve as evidence, and where a patch applies."""

import os
import random
import shlex
from pathlib import Path

import pytest

from commands import LEGACY, PLAIN, findings, git, paths, repository, run, write
from torchmend_codemods.repository import find_root, forget, project_files

CALLER = """from inner.ops import clip
def step(model, x):
    loss = model(x).sum()
    clip(model)
    loss.backward()
"""
PROJECT = {"train.py": CALLER, "inner/ops.py": LEGACY}


def verdict(folder, *words, **options):
    (finding,) = findings(folder, *words, **options)
    return finding["safety"]


@pytest.mark.parametrize("kind", ["git", "hg", "marker", "bare", "submodule", "ignored"])
def test_one_verdict_however_the_file_is_reached(tmp_path, kind):
    top, other = tmp_path / "top", repository(tmp_path / "other", {"README": ""})
    nested = {**PROJECT, "inner/pyproject.toml": ""}
    if kind == "submodule":
        repository(top, {"train.py": CALLER})
        git(top, "submodule", "add", repository(tmp_path / "lib", {"ops.py": LEGACY}), "inner")
    elif kind in ("git", "ignored"):
        repository(top, nested | {".gitignore": "inner/" * (kind == "ignored")})
    else:
        files = {"hg": nested | {".hg/requires": ""}, "marker": nested | {"setup.py": ""}}
        write(top, files.get(kind, PROJECT))
    (other / "folder").symlink_to(top / "inner")
    (other / "file.py").symlink_to(top / "inner/ops.py")
    ways = [(top, "inner"), (top, "inner/ops.py"), (top / "inner", "ops.py"), (tmp_path, "other")]
    ways += [(other, "folder"), (other, "folder/ops.py"), (other, "file.py")]
    assert {verdict(*way) for way in ways} == {"unsafe"}
    (top / "train.py").unlink()
    assert verdict(top, "inner/ops.py") == "safe"


def test_the_neighbours_of_an_ignored_file_are_evidence(tmp_path):
    repository(tmp_path, {".gitignore": "old/", **{f"old/{k}": v for k, v in PROJECT.items()}})
    assert verdict(tmp_path, "old/inner/ops.py") == "unsafe" and paths(tmp_path) == []


def test_a_home_folder_under_version_control(tmp_path, monkeypatch):
    repository(tmp_path, {".gitignore": "*\n!.gitignore", "setup.py": ""})
    write(tmp_path, {"work/a.py": PLAIN, "work/setup.py": "", "else/b.py": ""})
    monkeypatch.setenv("HOME", str(tmp_path))
    assert paths(tmp_path / "work") == ["a.py"]
    assert find_root(str(tmp_path / "work")) == str(tmp_path / "work")
    git(tmp_path, "add", "-f", "work")
    forget()
    assert find_root(str(tmp_path / "work")) == str(tmp_path)
    assert project_files(str(tmp_path)) == [str(tmp_path / f"work/{n}.py") for n in ("a", "setup")]


def test_a_script_in_the_home_folder_counts_for_what_it_imports(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write(tmp_path, PROJECT | {"else/a.py": ""})))
    assert verdict(tmp_path) == verdict(tmp_path / "inner") == "unsafe"
    assert project_files(str(tmp_path)) == [str(tmp_path / name) for name in sorted(PROJECT)]


def test_git_says_which_files_count(tmp_path):
    top = repository(tmp_path / "top", dict.fromkeys(["old/tracked.py", "gone.py"], PLAIN))
    git(top, "submodule", "add", repository(tmp_path / "lib", {"a.py": PLAIN}), "lib")
    repository(top / "clone", {"a.py": PLAIN})
    others = ["new é\t.py", "old/ignored.py", "private.py", "env/a.py"]
    write(top, dict.fromkeys(others, PLAIN) | {"env/pyvenv.cfg": "", ".gitignore": "old/"})
    write(top, {".git/info/exclude": "private.py"})
    (top / "gone.py").unlink()
    own = ["lib/a.py", "new é\t.py", "old/tracked.py"]
    assert project_files(str(top)) == [str(top / name) for name in own]
    assert paths(top) == ["clone/a.py", *own] and run(top, "check").returncode == 1
    hook = {"GIT_DIR": str(tmp_path / "lib/.git"), "GIT_INDEX_FILE": ".git/index"}
    assert paths(top, env=hook) == ["clone/a.py", *own]


@pytest.mark.parametrize("where", ["git", "no repository", "no git"])
def test_an_allow_list(tmp_path, where):
    files = {".gitignore": "*\n!*/\n!*.py\nskipped.py", "a.py": PLAIN, "sub/b.py": PLAIN}
    (write if where == "no repository" else repository)(tmp_path, files | {"sub/skipped.py": PLAIN})
    env = {"PATH": str(tmp_path)} if where == "no git" else {}
    assert paths(tmp_path, env=env) == ["a.py", "sub/b.py"]


def test_ignore_files_outside_a_repository_mean_what_they_mean_to_git(tmp_path):
    generator = random.Random(0)
    names = [f"{folder}{name}.py" for folder in ("", "a/", "b/", "a/b/", "b/a/a/") for name in "ax"]
    parts = ["a", "b", "*", "**", "*.py", "x.py", "[ab]", "?.py"]

    def pattern():
        start, end = generator.choice(["", "", "!", "/", "!/"]), generator.choice(["", "", "/"])
        return start + "/".join(generator.choices(parts, k=generator.choice([1, 1, 2, 3]))) + end

    plain, tracked = (write(tmp_path / each, dict.fromkeys(names, "")) for each in ("plain", "git"))
    git(tracked, "init")
    for _ in range(250):
        ignores = {f"{f}.gitignore": "\n".join(pattern() for _ in range(3)) for f in ("", "a/")}
        forget()
        ours, gits = (
            [os.path.relpath(path, top) for path in project_files(str(write(top, ignores)))]
            for top in (plain, tracked)
        )
        assert ours == gits, ignores


def test_git_runs_once_and_runs_no_configured_command(tmp_path):
    top = repository(tmp_path / "top", {f"{n}/a.py": PLAIN for n in range(4)})
    git(top, "config", "core.fsmonitor", f"touch {tmp_path}/ran; false")
    spy = f'#!/bin/sh\necho >> {tmp_path}/calls\nPATH="{os.environ["PATH"]}" exec git "$@"\n'
    (write(tmp_path, {"bin/git": spy}) / "bin/git").chmod(0o755)
    assert len(paths(top, "0", "1", "2/a.py", "-j2", env={"PATH": str(tmp_path / "bin")})) == 3
    assert (tmp_path / "calls").read_text() == "\n" and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("make", [write, repository])
def test_exclude_from_outside(tmp_path, make):
    top = make(tmp_path / "build/top", dict.fromkeys(["a.py", "sub/old/b.py", "build/c.py"], PLAIN))
    outside = write(tmp_path / "else", {"README": ""})

    def kept(folder, pattern):
        return sorted(Path(path).name for path in paths(folder, top, "--exclude", pattern))

    for folder in (outside, tmp_path, top, top / "sub"):
        assert kept(folder, "build") == kept(folder, "**/build/**") == ["a.py", "b.py"]
        for pattern in ("old", "sub/old", os.path.relpath(top / "sub/old/b.py", folder)):
            assert kept(folder, pattern) == ["a.py", "c.py"], (folder, pattern)


@pytest.mark.parametrize(
    ("working", "named", "changed"),
    [
        ("top/sub", [".."], ["a.py", "sub/b.py", "sub/sub/b.py"]),
        ("top/sub", ["sub"], ["sub/sub/b.py"]),
        ("top/sub", ["b.py"], ["sub/b.py"]),
        ("top", ["link", "sub", "link/b.py"], ["sub/b.py", "sub/sub/b.py"]),
        ("other", ["link"], ["sub/b.py", "sub/sub/b.py"]),
    ],
)
def test_the_patch_applies(tmp_path, working, named, changed):
    files = dict.fromkeys(["a.py", "sub/b.py", "sub/sub/b.py"], PLAIN)
    top, other = repository(tmp_path / "top", files), repository(tmp_path / "other", {"x": ""})
    for folder in (top, other):
        (folder / "link").symlink_to(top / "sub")
    done = run(tmp_path / working, "diff", *named)
    assert f"in {len(changed)} of {len(changed)} file" in done.err
    command = done.err.split("`")[1] if "note:" in done.err else "git apply"
    git(tmp_path / working, *shlex.split(command)[1:], input=done.stdout)
    assert git(top, "diff", "--name-only").decode().split() == changed


@pytest.mark.parametrize(
    "table",
    ["[tool.torchmend", 'tool = "torchmend"', "[[tool]]\ntorchmend = 1", "tool.torchmend = 1"],
)
def test_a_broken_configuration_stops_only_its_own_files(tmp_path, table):
    files = dict.fromkeys(["a.py", "sub/b.py", "sub/c.py"], PLAIN)
    done = run(write(tmp_path, files | {"sub/pyproject.toml": table}), "fix", "--yes")
    (error,) = (line for line in done.err.splitlines() if line.startswith("error"))
    assert done.returncode == 2 and "sub/pyproject.toml: " in error and "2 files skipped" in error
    assert [(tmp_path / name).read_text() == PLAIN for name in files] == [False, True, True]
    done = run(tmp_path / "sub", "fix", "-", stdin=PLAIN.encode())
    assert (done.returncode, done.out) == (2, PLAIN) and "pyproject.toml: " in done.err


@pytest.mark.parametrize("words", [["--select", "nonsense"], ["--trace", "missing.json"]])
def test_standard_input_passes_through_a_wrong_option(tmp_path, words):
    done = run(tmp_path, "fix", "-", *words, stdin=PLAIN.encode())
    assert (done.returncode, done.out) == (2, PLAIN)


def test_the_hooks_take_a_file_whose_name_starts_with_a_dash(tmp_path):
    hooks = (Path(__file__).parents[1] / ".pre-commit-hooks.yaml").read_text().splitlines()
    commands = [line.split()[2:] for line in hooks if line.startswith("  entry:")]
    write(tmp_path, {"-x.py": PLAIN})
    statuses = [run(tmp_path, *words, "--unsafe", "-x.py").returncode for words in commands]
    assert statuses == [1, 0] and ".data" not in (tmp_path / "-x.py").read_text()
