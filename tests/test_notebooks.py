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
    assert [(f["cell"], f["line"]) for f in findings(tmp_path)] == [(3, 2), (3, 3), (3, 4)]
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


TORCH = "import torch\nlayer = torch.nn.Linear(2, 2)"
SITE, BLOCK = "layer.bias.data.zero_()", "with torch.no_grad():\n    layer.bias.zero_()"


def fixed(folder, book):
    done = run(write(folder, {"a.ipynb": json.dumps(book, indent=1)}), "fix", "--yes")
    assert done.returncode == 0, done.err
    cells = json.loads((folder / "a.ipynb").read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells[1:]]


UNTOUCHED = [
    "%matplotlib inline\nfrom __future__ import print_function",
    "from __future__ import (\n    division,\n)",
    " !pip install torch",
    " !pip install torch\nimport os\nif os:\n    pass",
    "for n in range(2):\n    !echo 'it\n    %cd (\nprint(n)",
    "#@title Set up\n\n%%shell\necho $(layer.bias.data.zero_()",
    "%%capture\n%%bash\nfor f in *; do echo $f; done",
    "%%unknown\nSELECT * FROM t",
    "%%writefile a.py\n" + SITE,
    "%sql\nSELECT * FROM t",
    "a, b = !echo 1\nenv = {}\nenv['x'] = %pwd",
    "pip install -U torch",
    "?layer\nlayer.bias??",
    "In [1]: for n in range(2):\n   ...:     print(n)",
    "text = '''\n%time layer.bias.data.zero_()\n!(\n'''",
    "import asyncio\nawait asyncio.sleep(0)",
]
REWRITTEN = {
    f"  x = 1\n  {SITE}": "  x = 1\n  with torch.no_grad():\n      layer.bias.zero_()",
    f">>> {SITE}\n>>> x = 1": ">>> with torch.no_grad():\n...     layer.bias.zero_()\n>>> x = 1",
    f">>> if layer:\n...     x = 1\n...     {SITE}": (
        ">>> if layer:\n...     x = 1\n...     with torch.no_grad():\n"
        "...         layer.bias.zero_()"
    ),
    f" !ls\n{SITE}\n!ls": f" !ls\n{BLOCK}\n!ls",
    **{f"%%{name}\n{SITE}": f"%%{name}\n{BLOCK}" for name in ("time", "capture out", "prun -q")},
    f"%%timeit -n 1 -r 1\n{SITE}\n": f"%%timeit -n 1 -r 1\n{BLOCK}\n",
}


def test_what_ipython_runs_is_processed(tmp_path):
    after = fixed(tmp_path, notebook(TORCH, *UNTOUCHED, *REWRITTEN))
    assert after == [TORCH, *UNTOUCHED, *REWRITTEN.values()]


def test_cells_and_notebooks_in_another_language_are_skipped(tmp_path):
    book = notebook(TORCH, SITE, "let x = {a: 1};", SITE)
    book["cells"][2]["metadata"] = {"vscode": {"languageId": "r"}}
    book["cells"][3]["metadata"] = {"polyglot_notebook": {"kernelName": "fsharp"}}
    assert fixed(tmp_path, book) == [TORCH, SITE, "let x = {a: 1};", BLOCK]
    book = notebook(TORCH, SITE, "x <- c(1) %>% f") | {"metadata": {"language_info": {"name": "R"}}}
    assert fixed(tmp_path, book)[1] == SITE


@pytest.mark.parametrize(
    "cell",
    [
        f"%time {SITE}",
        f"%timeit -n 1 -r 1 {SITE}",
        f"%prun -s cumtime {SITE}",
        f"if layer:\n    %time for _ in range(2): {SITE}",
        f"result = %time {SITE}",
        f"%time x = 1; \\\n  {SITE}",
        f"%%timeit {SITE}\npass",
        f"%%memit\n{SITE}",
    ],
)
def test_a_site_behind_a_magic_is_manual(tmp_path, cell):
    assert fixed(tmp_path, notebook(TORCH, cell, SITE)) == [TORCH, cell, BLOCK]
    (found,) = findings(tmp_path)
    line = cell.splitlines()[found["line"] - 1]
    assert line[found["column"] - 1 : found["end_column"] - 1] == "layer.bias.data"
    assert (found["safety"], found["cause"]) == ("manual", "behind a magic")


@pytest.mark.parametrize("magic", ["%time ", "%prun -q ", "%%time\n", "%%capture\n", "%%memit\n"])
def test_code_behind_a_magic_is_evidence(tmp_path, magic):
    forward = "loss = layer(torch.ones(2, requires_grad=True)).sum()"
    cells = [TORCH, magic + forward, "layer.weight.data.zero_()", magic + "(2 * loss).backward()"]
    assert fixed(tmp_path, notebook(*cells)) == cells


def test_an_import_never_goes_above_a_cell_magic(tmp_path):
    cells = ["%%bash\nls", "%%time\nfrom torch import nn\nlayer = nn.Linear(2, 2)", SITE]
    after = fixed(tmp_path, notebook(*cells))
    assert after[0] == cells[0] and after[1].startswith("%%time\n") and ".data" not in after[2]


def test_a_fix_whose_import_would_be_lost_is_held_back(tmp_path):
    cells = ["%%timeit\nfrom torch import nn", "layer = nn.Linear(2, 2)", SITE]
    assert "import torch" not in fixed(tmp_path, notebook(*cells))[0]


def test_a_site_behind_a_magic_takes_an_ignore_comment(tmp_path):
    write(tmp_path, {"a.ipynb": json.dumps(notebook(TORCH, f"%time {SITE}"))})
    assert run(tmp_path, "check", "--add-ignores").returncode == 0
    assert f"%time {SITE}" in (tmp_path / "a.ipynb").read_text() and not findings(tmp_path)
