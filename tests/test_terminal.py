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
    ("answers", "left"),
    [
        (["y", "n", "n", "y"], [1, 1]),
        (["?", "y", "q"], [1, 2]),
        (["d", "y", "y"], [2, 0]),
        (["n", "a"], [1, 0]),
    ],
)
def test_interactive(tmp_path, answers, left):
    write(tmp_path, {"a.py": TWICE, "b.py": TWICE})
    assert on_terminal(tmp_path, "fix", "--interactive", answers=answers)[0] == 0
    assert [text.count(".data") for text in contents(tmp_path)] == left


def test_an_assignment_can_be_shown_in_either_form(tmp_path):
    write(tmp_path, {"a.py": TWICE, "b.py": TWICE})
    answers = ["s", "y", "s", "c", "y", "c", "a"]
    assert on_terminal(tmp_path, "fix", "--interactive", answers=answers)[0] == 0
    calls = [(text.count("copy_"), text.count("set_")) for text in contents(tmp_path)]
    assert calls == [(1, 1), (2, 0)]


@pytest.mark.parametrize("last", ["q", "d"])
def test_what_a_accepted_stays_accepted(tmp_path, last):
    write(tmp_path, {"a.py": LOADING, "b.py": LEGACY + LOADING})
    assert on_terminal(tmp_path, "fix", "--interactive", answers=["a", last])[0] == 0
    first, second = contents(tmp_path)
    assert ".data" not in first and second.startswith(LEGACY) and second.count(".data") == 1


@pytest.mark.parametrize("value", ["p.data * 0.9 + q * 0.1", "q", "q.clone()"])
def test_c_is_offered_on_a_value_update(tmp_path, value):
    source = f"""import torch

def average(slow, path):
    for p, q in zip(slow.parameters(), torch.load(path)):
        p.data = {value}
"""
    write(tmp_path, {"a.py": source})
    assert on_terminal(tmp_path, "fix", "--interactive", answers=["c", "y"])[0] == 0
    assert "p.copy_(" in contents(tmp_path)[0]


@pytest.mark.parametrize(("keys", "is_bare"), [(["p"], True), (["p", "l"], False)])
def test_a_loop_can_be_shown_bare_or_guarded(tmp_path, keys, is_bare):
    source = """import torch

def fill(cell, x, h):
    out = torch.zeros(5, 3, 2)
    for t in range(5):
        h = cell(x[t], h)
        out[t] = h
    return out
"""
    write(tmp_path, {"a.py": source})
    _, screen = on_terminal(tmp_path, "fix", "--interactive", answers=[*keys, "y"])
    (text,) = contents(tmp_path)
    assert "y - apply" not in screen and "torch.stack" in text and (".append(h)" in text) == is_bare
