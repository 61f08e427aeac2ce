"""Each format of `check`, with text that tries to be markup."""

import json
import subprocess
import sys

import pytest

from commands import LOADING, PLAIN, findings, on_terminal, plain, repository, run, write
from test_notebooks import notebook

NAME = "[bold]a,b\x1b[31m*_.py"
SOURCE = LOADING.replace("p.data", "p['[/red]\x1b[2J%|<b>'].weight.data")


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
    assert lines[0] == "Dtype may differ: 2 sites" and "assumes that" in lines[1]
    assert lines[3].startswith(
        "a.py:6:9: data-assignment [unsafe] `p.data` is rebound: the code does not show"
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
    assert location["region"] == {"startLine": 6, "startColumn": 9, "endLine": 6, "endColumn": 41}


def test_markdown_fits_a_pull_request(tmp_path):
    many = LOADING + "        p.data = checkpoint[name]\n" * 700
    text = run(write(tmp_path, {"a.py": many}), "check", "--format", "markdown").out
    assert "| unsafe | 701 |" in text and " more\n" in text and len(text) < 65_536


def test_code_hosts_get_paths_from_the_top_and_regions_in_notebooks(tmp_path):
    book = json.dumps(notebook("%matplotlib inline", PLAIN), indent=1)
    repository(tmp_path, {"sub/a.py": PLAIN, "b.ipynb": book, "sub/bad.py": "("})
    (tool_run,) = json.loads(run(tmp_path / "sub", "check", "..", "--format", "sarif").out)["runs"]
    places = [result["locations"][0]["physicalLocation"] for result in tool_run["results"]]
    assert [place["artifactLocation"]["uri"] for place in places] == ["b.ipynb", "sub/a.py"]
    line, column, _, end = places[0]["region"].values()
    assert book.splitlines()[line - 1][column - 1 : end - 1] == '"layer.bias.data.zero_()\\n"'
    rules = tool_run["tool"]["driver"]["rules"]
    assert all(0 < len(rule["fullDescription"]["text"]) <= 1024 for rule in rules)
    lines = run(tmp_path / "sub", "check", "..", "--format", "github").out.splitlines()
    starts = [f"::warning file=b.ipynb,line={line},", "::warning file=sub/a.py,line=4,"]
    assert all(map(str.startswith, lines, [*starts, "::error file=sub/bad.py::"]))


THREE_SITES = PLAIN.replace("zero_()", "copy_(layer.weight.data[0] + layer.weight.data[1])")


@pytest.mark.parametrize("form", ["text", "markdown", "github"])
def test_a_statement_is_one_entry(tmp_path, form):
    write(tmp_path, {"a.py": THREE_SITES})
    lines = run(tmp_path, "check", "--format", form).out.splitlines()
    (entry,) = (line for line in lines if "a.py" in line)
    assert "data-write" in entry and "(3 sites)" in entry and len(findings(tmp_path)) == 3


LOOP = """
def unroll(x):
    out = torch.zeros(3, 2)
    for t in range(3):
        out[t] = layer(x[t])
    return out
"""


def test_the_summary_counts_each_kind_and_says_how_to_see_the_rest(tmp_path):
    read = PLAIN.replace("layer.bias.data.zero_()", "print(layer.bias.data.shape)")
    write(tmp_path, {"a.py": THREE_SITES, "b.py": LOADING, "c.py": read + LOOP})
    screen = plain(on_terminal(tmp_path, "diff")[1])
    assert "0 of 1 assignment, 1 of 1 loop, 1 of 1 in-place write, 1 of 1 read." in screen
    assert "To see the fixes that wait: torchmend diff --unsafe" in screen


AS_IF_TRACED = """
from torchmend.__main__ import main
from torchmend_codemods import engine
find = engine.find
engine.find = lambda *given: [finding._replace(traced=True) for finding in find(*given)]
main()
"""


@pytest.mark.parametrize(
    ("words", "mark"),
    [
        ("diff --color always", "data-write safe (traced)"),
        ("check", "[safe] (traced)"),
        ("check --format markdown", "safe (traced)"),
        ("check --format github", "(safe) (traced)"),
        ("check --format json", '"traced": true'),
        ("check --format sarif", '"traced": true'),
    ],
)
def test_a_fix_that_rests_on_a_trace_is_marked(tmp_path, words, mark):
    command = [sys.executable, "-c", AS_IF_TRACED, *words.split()]
    write(tmp_path, {"a.py": PLAIN})
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert mark in plain(done.stdout) and "(1 traced)" in done.stdout + done.stderr
    assert mark not in plain(run(tmp_path, *words.split()).out)
