"""Each format of `check`, with text that tries to be markup."""

import json

import pytest

from commands import LOADING, on_terminal, plain, run, write

NAME = "[bold]a,b\x1b[31m*_.py"
SOURCE = LOADING.replace("checkpoint[name]", "checkpoint['[/red]\x1b[2J%|<b>']")


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {NAME: SOURCE, "bad.py": "x.data = ("})


@pytest.mark.parametrize("form", ["text", "json", "github", "sarif", "markdown"])
def test_text_stays_text(folder, form):
    done = run(folder, "check", "--format", form)
    assert done.returncode == 2 and "[/red]" in done.out and "\x1b" not in done.out + done.err


def test_the_preview_shows_markup_and_escapes_as_text(folder):
    screen = on_terminal(folder, "diff", "--unsafe", columns=160)[1]
    assert "\x1b[2J" not in screen
    assert "[bold]a,b\\x1b[31m*_.py" in plain(screen) and "['[/red]\\x1b[2J%|<b>']" in plain(screen)


def test_text_groups_by_cause(tmp_path):
    lines = run(write(tmp_path, {"a.py": LOADING, "b.py": LOADING}), "check").out.splitlines()
    assert lines[0] == "Shape, dtype or device unknown: 2 sites" and "assumes that" in lines[1]
    assert lines[3].startswith(
        "a.py:6:9: data-assignment [unsafe] `p.data` is rebound (value update)"
    )


def test_statistics(folder):
    assert "     1  unsafe  data-assignment" in run(folder, "check", "--statistics").out


def test_github(folder):
    warning, error = run(folder, "check", "--format", "github").out.splitlines()
    assert (
        warning.startswith("::warning file=[bold]a%2Cb\\x1b[31m*_.py,line=6,col=9,")
        and "%25" in warning
    )
    assert error.startswith("::error file=bad.py::line 1: syntax error")


def test_sarif(folder):
    report = json.loads(run(folder, "check", "--format", "sarif").out)
    (tool_run,) = report["runs"]
    (result,) = tool_run["results"]
    location = result["locations"][0]["physicalLocation"]
    assert report["version"] == "2.1.0" and not tool_run["invocations"][0]["executionSuccessful"]
    assert result["ruleId"] in {rule["id"] for rule in tool_run["tool"]["driver"]["rules"]}
    assert location["artifactLocation"]["uri"] == "%5Bbold%5Da%2Cb%1B%5B31m%2A_.py"
    assert location["region"] == {"startLine": 6, "startColumn": 9, "endLine": 6, "endColumn": 15}


def test_markdown_fits_a_pull_request(tmp_path):
    many = LOADING + "        p.data = checkpoint[name]\n" * 700
    text = run(write(tmp_path, {"a.py": many}), "check", "--format", "markdown").out
    assert "| unsafe | 701 |" in text and " more\n" in text and len(text) < 65_536
