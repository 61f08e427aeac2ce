"""Notebooks change only in the source lines that are rewritten."""

import json
import subprocess

import pytest

from commands import findings, on_terminal, plain, run, write

SETUP = """%matplotlib inline
!pip install \\
  torch
import torch as th
files = !ls
w = th.ones(2, requires_grad=True)"""
SHELL = "%%bash\necho w.data.zero_()"
BEFORE = "w?\nw.data.zero_()  # é\n%time w.data.add_(1)\nw.data.add_(5\n    % 3)"
AFTER = (
    "w?\nwith th.no_grad():\n    w.zero_()  # é\n%time w.data.add_(1)\n"
    "with th.no_grad():\n    w.add_(5\n        % 3)"
)
SAVED_AS = {
    "jupyter": lambda book: json.dumps(book, indent=1, ensure_ascii=False) + "\n",
    "escaped": lambda book: json.dumps(book, indent=2),
    "minified": lambda book: json.dumps(book, separators=(",", ":")),
    "windows": lambda book: (
        "\ufeff" + json.dumps(book, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    ),
}


def notebook(*sources, split=True):
    cells = [
        {
            "cell_type": "code",
            "metadata": {"source": "w.data"},
            "outputs": [{"data": {"text/plain": ["w.data"]}}],
            "source": source.splitlines(True) if split else source,
        }
        for source in sources
    ]
    text = {"cell_type": "markdown", "metadata": {}, "source": ["w.data.zero_()"]}
    return {"cells": [text, *cells], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("how", SAVED_AS)
def test_only_the_changed_lines_change(tmp_path, how, split):
    before, after = (
        SAVED_AS[how](notebook(SETUP, SHELL, "", last, split=split)) for last in (BEFORE, AFTER)
    )
    fixed, patched = (write(tmp_path / each, {"a.ipynb": before}) for each in "ab")
    run(fixed, "fix", "--yes")
    subprocess.run(["git", "apply"], input=run(patched, "diff").stdout, cwd=patched, check=True)
    assert (fixed / "a.ipynb").read_bytes() == (patched / "a.ipynb").read_bytes() == after.encode()


def test_findings_and_the_preview_name_the_cell(tmp_path):
    write(tmp_path, {"a.ipynb": json.dumps(notebook(SETUP, BEFORE))})
    assert [(f["cell"], f["line"]) for f in findings(tmp_path)] == [(3, 2), (3, 4)]
    assert "a.ipynb:cell 3:2:1: data-write" in run(tmp_path, "check").out
    screen = plain(on_terminal(tmp_path, "diff")[1])
    assert "cell 3" in screen and "%time w.data.add_(1)" in screen and "pass" not in screen


def test_cells_share_evidence_but_no_block(tmp_path):
    cells = [SETUP, "w.data.zero_()", "w.data.add_(1)", "loss = (w * w).sum()", "w.data.add_(2)"]
    write(tmp_path, {"a.ipynb": json.dumps(notebook(*cells, "%time loss.backward()"))})
    run(tmp_path, "fix", "--yes")
    sources = [
        "".join(cell["source"]) for cell in json.loads((tmp_path / "a.ipynb").read_text())["cells"]
    ]
    assert sources[2:4] == [f"with th.no_grad():\n    w.{call}" for call in ("zero_()", "add_(1)")]
    assert sources[5] == "w.data.add_(2)"


def test_a_syntax_error_names_its_cell(tmp_path):
    write(tmp_path, {"a.ipynb": json.dumps(notebook(SETUP, "w.data\nprint 'x'"))})
    assert "a.ipynb: cell 3, line 2: syntax error" in run(tmp_path, "check").err
