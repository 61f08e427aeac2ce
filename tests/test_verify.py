"""`fix --verify`."""

import hashlib
import json
import os
import py_compile
import shutil
import signal
import subprocess
import sys
import time

import pytest

from commands import LOADING, TORCHMEND, run, write

MANY = "import torch\n" + "".join(
    f"def load_{n}(m, weights):\n    m.weight.data = weights['{n}']\n" for n in range(100)
)
# Fails while either of two planted sites is rewritten.
CHECK = """echo run >> runs
grep -qF "data = weights['17']" a.py && grep -qF "data = weights['62']" b.py && exit 0
echo planted; exit 3"""

PYTHON = f"'{sys.executable}'"
FORMAT = f"{PYTHON} -m ruff format -q --no-cache ."
TWO = "import torch\n" + "".join(
    f"def {name}(m, weights):\n    m.weight.data = weights['{name}']\n" for name in ("good", "bad")
)
KEEPS_BAD = "grep -q 'data = weights..bad' a.py"


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder / "torchmend"


def verify(folder, command, *flags):
    return run(folder, "fix", "--yes", "--unsafe", "--verify", command, *flags)


def commit(folder):
    git = "git init -q && git add -A && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(git, shell=True, cwd=folder, check=True)
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_bad_fixes_among_200_are_isolated(tmp_path):
    write(tmp_path, {"a.py": MANY, "b.py": MANY})
    done = run(tmp_path, "fix", "--yes", "--unsafe", "--verify", CHECK)
    assert done.returncode == 0 and "198 sites fixed" in done.err
    for place in ("a.py:37:5", "b.py:127:5"):
        assert (
            f"Dropped {place} data-assignment: the command exited with status 3\n    planted"
            in done.err
        )
    assert [(tmp_path / name).read_text().count(".data") for name in ("a.py", "b.py")] == [1, 1]
    assert len((tmp_path / "runs").read_text().split()) <= 21
    assert sorted(os.listdir(tmp_path)) == ["a.py", "b.py", "runs"]


def test_a_command_that_fails_beforehand_changes_nothing(tmp_path):
    done = run(write(tmp_path, {"a.py": LOADING}), "fix", "--yes", "--unsafe", "--verify", "false")
    assert done.returncode == 2 and "fails before any fix" in done.err
    assert (tmp_path / "a.py").read_text() == LOADING


@pytest.mark.parametrize("command", ["", "  "])
def test_an_empty_command_is_an_error(tmp_path, command):
    done = verify(write(tmp_path, {"a.py": LOADING}), command)
    assert done.returncode == 2 and "--verify needs a command" in done.err
    assert (tmp_path / "a.py").read_text() == LOADING


@pytest.mark.parametrize("command", [f"{FORMAT} && {KEEPS_BAD}", f"{KEEPS_BAD} && {FORMAT}"])
def test_a_command_that_formats_leaves_what_passed(tmp_path, state, command):
    done = verify(write(tmp_path, {"a.py": TWO}), command)
    text = (tmp_path / "a.py").read_text()
    assert done.returncode == 0 and 'data = weights["bad"]' in text and text.count(".data") == 1
    assert "Dropped a.py:5:5" in done.err and "1 site fixed" in done.err
    assert "a.py: also edited while the command ran" in done.err and not os.listdir(state)


@pytest.mark.parametrize("command", ["git checkout -q .", "git clean -fdxq", "git stash -uq"])
def test_a_command_that_undoes_the_fixes_verifies_nothing_and_loses_nothing(tmp_path, command):
    commit(write(tmp_path, {"a.py": LOADING}))
    files = {"a.py": LOADING + "uncommitted = 1\n", "new/b.py": LOADING}
    done = verify(
        write(tmp_path, files), f"git config user.name a; git config user.email a@b; {command}"
    )
    assert done.returncode == 2 and "reverts or deletes it" in done.err
    assert "fixed" not in done.err
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_cleaning_does_no_harm_to_tracked_files(tmp_path):
    done = verify(commit(write(tmp_path, {"a.py": TWO})), f"git clean -fdxq && {KEEPS_BAD}")
    assert done.returncode == 0 and "1 site fixed" in done.err
    assert (tmp_path / "a.py").read_text().count(".data") == 1


def test_an_edit_during_a_failing_trial_is_set_aside(tmp_path, state):
    verify(write(tmp_path, {"a.py": TWO}), f"{KEEPS_BAD} || ! echo 'mine = 1' >> a.py")
    assert "mine" not in (tmp_path / "a.py").read_text()
    assert ["mine = 1" in path.read_text() for path in state.iterdir()] == [True]


def test_a_read_only_file_is_not_tried(tmp_path):
    write(tmp_path, {"a.py": LOADING, "b.py": LOADING})
    (tmp_path / "a.py").chmod(0o444)
    done = verify(tmp_path, "true")
    assert done.returncode == 2 and "a.py: not written: it is read-only" in done.err
    assert [".data" in (tmp_path / name).read_text() for name in ("a.py", "b.py")] == [True, False]


def test_cached_bytecode_never_stands_in_for_a_trial(tmp_path):
    write(tmp_path, {"a.py": TWO, "torch.py": ""})
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(tmp_path / "a.py", invalidation_mode=unchecked)
    cache = f"{PYTHON} -m compileall -q --invalidation-mode unchecked-hash a.py"
    test = f"""{PYTHON} -c 'import a; assert "data" in a.bad.__code__.co_names'"""
    done = verify(tmp_path, f"{test}; status=$?; {cache}; exit $status")
    assert "Dropped a.py:5:5" in done.err and "1 site fixed" in done.err
    assert not list(tmp_path.glob("__pycache__/a.*"))


PARTLY_RUN = """import torch
def load(m, weights, both):
    m.weight.data = weights[0]
    if both:
        m.bias.data = weights[1]
    m.weight.data = weights[2]
def unused(m, weights):
    m.weight.data = weights[0]
globals()['load'](torch.nn.Linear(2, 2), [torch.ones(2, 2)] * 3, False)
"""


@pytest.mark.parametrize("command", ["{run}", "{format} && {run}", "{run} && {format}"])
def test_unsafe_fixes_that_never_ran_are_named(tmp_path, command):
    write(tmp_path, {"a.py": PARTLY_RUN})
    done = verify(tmp_path, command.format(run=f"{PYTHON} a.py", format=FORMAT))
    assert [line for line in done.err.splitlines() if line.startswith("Kept")] == [
        f"Kept unverified a.py:{place} data-assignment: the command never ran it"
        for place in ("5:9", "8:5")
    ]
    assert "4 sites fixed" in done.err


def test_under_a_coverage_tool_it_says_that_it_cannot_tell(tmp_path):
    command = f"{PYTHON} -c 'import sys; sys.settrace(lambda *_: None)'"
    assert "cannot tell whether" in verify(write(tmp_path, {"a.py": LOADING}), command).err


def test_a_command_may_need_the_repairs_to_pass(tmp_path):
    old = """import torch
loss = torch.ones(3).sum()
print(loss.data[0])
"""
    write(tmp_path, {"main.py": old, "a.py": TWO})
    done = verify(tmp_path, f"{KEEPS_BAD} && {PYTHON} main.py")
    assert done.returncode == 0 and "2 sites fixed" in done.err and "Dropped a.py:5:5" in done.err
    assert "loss.item()" in (tmp_path / "main.py").read_text()

    done = verify(write(tmp_path, {"main.py": old}), "false")
    assert done.returncode == 2 and "before any fix and after the repairs" in done.err
    assert (tmp_path / "main.py").read_text() == old


def start_and_wait_midway(project, start=None, before="true"):
    hang = f"""cd '{project}'; grep -qF p.data a.py && exit 0
{before}; echo $$ > ../pid.tmp; mv ../pid.tmp ../pid; exec sleep 60"""
    words = ["fix", "--yes", "--unsafe", "--verify", hang, project]
    process = subprocess.Popen(
        [*TORCHMEND, *words], cwd=start or project, stderr=subprocess.DEVNULL
    )
    while not (project.parent / "pid").exists():
        assert process.poll() is None
        time.sleep(0.02)
    return process


def kill(process, project):
    process.kill()
    process.wait()
    os.kill(int((project.parent / "pid").read_text()), signal.SIGKILL)


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"a.py": LOADING, "sub/b.py": LOADING})


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_restores_at_once(project, stop):
    before = snapshot(project)
    process = start_and_wait_midway(project, before=FORMAT)
    process.send_signal(stop)
    assert process.wait(10) == 130 and snapshot(project) == before
    assert run(project, "check").returncode == 1


@pytest.mark.parametrize("has_git", [True, False])
@pytest.mark.parametrize("start", [".", "sub", ".."])
def test_after_a_kill_only_fix_restores(project, start, has_git):
    before = "git clean -fdxq" if has_git and commit(project) else "true"
    process = start_and_wait_midway(project, project / start, before)
    assert run(project, "check").returncode == 0, "the run is still alive"
    kill(process, project)
    killed = snapshot(project)
    for folder, *words in [
        (".", "check"),
        ("sub", "diff"),
        ("..", "check"),
        (".", "check", "a.py"),
    ]:
        done = run(project / folder, *words)
        assert done.returncode == 2 and "an interrupted `fix --verify`" in done.err, (folder, words)
    assert snapshot(project) == killed
    assert "a.py: restored" in run(project, "fix").err
    assert (project / "a.py").read_text() == (project / "sub/b.py").read_text() == LOADING
    assert run(project, "check").returncode == 1


def test_a_restore_keeps_later_edits(project):
    kill(start_and_wait_midway(project), project)
    (project / "a.py").write_text("edited = True\n")
    assert "a.py: changed since an interrupted --verify" in run(project, "fix").err
    assert (project / "a.py.torchmend-original").read_text() == LOADING
    assert (project / "a.py").read_text() == "edited = True\n"


def test_a_journal_belongs_to_one_checkout(project, tmp_path):
    kill(start_and_wait_midway(commit(project)), project)
    clone = shutil.move(commit(project), tmp_path / "origin")
    subprocess.run(["git", "clone", "-q", clone, project], check=True)
    before = snapshot(project)
    assert run(project, "check").returncode == run(project, "fix", "--yes").returncode == 0
    assert snapshot(project) == before


def test_a_restore_follows_no_link_out_of_the_checkout(project, tmp_path):
    kill(start_and_wait_midway(commit(project)), project)
    outside = shutil.move(project / "sub", tmp_path / "outside")
    (project / "sub").symlink_to(outside)
    before = snapshot(outside)
    assert "a.py: restored" in run(project, "fix").err and snapshot(outside) == before


def test_a_journal_of_version_0_1_is_named_and_never_obeyed(project):
    written = hashlib.sha256(LOADING.encode()).hexdigest()
    entry = {"path": "a.py", "written": written, "original": "old = 1\n"}
    before = snapshot(write(project, {".torchmend-journal": json.dumps(entry) + "\n"}))
    for command in ("check", "diff", "fix"):
        done = run(project / "sub", command)
        assert "../.torchmend-journal: left by torchmend 0.1.0" in done.err
    assert snapshot(project) == before
    assert verify(project, "true").returncode == 0 and (project / ".torchmend-journal").exists()
