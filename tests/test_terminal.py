"""The preview and the prompts, through a pseudo-terminal."""

import signal
import time

import pytest

from commands import LEGACY, LOADING, MENDED, on_terminal, plain, run, write

TWICE = LOADING + LOADING.replace("load(", "reload(")


def contents(folder):
    return [path.read_text() for path in sorted(folder.glob("*.py"))]


@pytest.mark.parametrize("columns", [80, 160])
def test_the_preview_folds_and_labels(tmp_path, columns):
    long = LEGACY.replace("(-1, 1)", f"(-1, {'1 + ' * 50}last)")
    status, screen = on_terminal(write(tmp_path, {"a.py": long}), "diff", columns=columns)
    rows = [row for row in plain(screen).splitlines() if "│" in row]
    assert status == 0 and "\x1b[" in screen and "data-write safe" in plain(screen)
    assert max(map(len, rows)) <= columns and "".join(row[7:] for row in rows).count("last") == 2
    assert "  6 │+         with torch.no_grad():" in rows


def test_colour_choices(tmp_path):
    write(tmp_path, {"a.py": LEGACY})
    assert "\x1b" not in on_terminal(tmp_path, "diff", env={"NO_COLOR": "1"})[1]
    assert "\x1b" not in on_terminal(tmp_path, "diff", "--color", "never")[1]
    assert "\x1b[" in run(tmp_path, "diff", "--color", "always").out


@pytest.mark.parametrize(("answer", "expected"), [("y", MENDED), ("n", LEGACY), ("", LEGACY)])
def test_fix_asks(tmp_path, answer, expected):
    assert on_terminal(write(tmp_path, {"a.py": LEGACY}), "fix", answers=[answer])[0] == 0
    assert contents(tmp_path) == [expected]


def test_ctrl_c_at_the_prompt_writes_nothing(tmp_path):
    def interrupt(process):
        time.sleep(0.3)  # Until it reads the answer.
        process.send_signal(signal.SIGINT)
        process.wait(10)
        return ""

    assert on_terminal(write(tmp_path, {"a.py": LEGACY}), "fix", answers=[interrupt])[0] == 130
    assert contents(tmp_path) == [LEGACY]


def test_fix_offers_the_unsafe_walk(tmp_path):
    write(tmp_path, {"a.py": LEGACY + LOADING})
    _, screen = on_terminal(tmp_path, "fix", answers=["y", "y", "y"])
    assert "Assumes that the value has" in plain(screen) and ".data" not in contents(tmp_path)[0]


@pytest.mark.parametrize(
    ("answers", "calls"),
    [
        (["y", "n", "n", "y"], [(1, 0), (1, 0)]),
        (["?", "y", "q"], [(1, 0), (0, 0)]),
        (["d", "y", "y"], [(0, 0), (2, 0)]),
        (["n", "a"], [(1, 0), (2, 0)]),
        (["s", "y", "s", "c", "y", "s", "a"], [(1, 1), (0, 2)]),
    ],
)
def test_interactive(tmp_path, answers, calls):
    write(tmp_path, {"a.py": TWICE, "b.py": TWICE})
    assert on_terminal(tmp_path, "fix", "--interactive", answers=answers)[0] == 0
    assert [(text.count("copy_"), text.count("set_")) for text in contents(tmp_path)] == calls
