"""`fix --verify`."""

import os
import signal
import subprocess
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


def start_and_wait_midway(folder):
    hang = "grep -q copy_ a.py || exit 0; echo $$ > pid.tmp; mv pid.tmp pid; exec sleep 60"
    words = ["fix", "--yes", "--unsafe", "--verify", hang]
    process = subprocess.Popen([*TORCHMEND, *words], cwd=folder, stderr=subprocess.DEVNULL)
    while not (folder / "pid").exists():
        assert process.poll() is None
        time.sleep(0.02)
    return process


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_restores_at_once(tmp_path, stop):
    process = start_and_wait_midway(write(tmp_path, {"a.py": LOADING}))
    process.send_signal(stop)
    assert process.wait(10) == 130 and (tmp_path / "a.py").read_text() == LOADING


def test_the_next_run_restores_after_a_kill_and_keeps_later_edits(tmp_path):
    process = start_and_wait_midway(write(tmp_path, {"a.py": LOADING, "b.py": LOADING}))
    assert "restored" not in run(tmp_path, "check").err, "the run is still alive"
    process.kill()
    process.wait()
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    (tmp_path / "b.py").write_text("edited = True\n")
    assert "a.py: restored" in run(tmp_path, "check").err
    assert (
        (tmp_path / "a.py").read_text()
        == (tmp_path / "b.py.torchmend-original").read_text()
        == LOADING
    )
    assert (tmp_path / "b.py").read_text() == "edited = True\n"
    assert not (tmp_path / ".torchmend-journal").exists()
