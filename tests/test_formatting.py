"""A file keeps to its project's formatter and line limit."""

import subprocess

import black
import pytest
from ruff import find_ruff_bin

from edited import mended
from torchmend_codemods import Finding
from torchmend_codemods.edits import splice
from torchmend_codemods.source import Source
from torchmend_codemods.style import style_of
from torchmend_codemods.suppression import after_comments, ignore_comments, unsuppressed

HEAD = "import torch\n\n\ndef f():\n"
RUFF = {"ruff.toml": "line-length = 40"}
FLAKE8 = {".flake8": "[flake8]\nmax-line-length = 40"}


def project(folder, files):
    (folder / ".git").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return str(folder / "package" / "a.py")


def ruff(text):
    command = [find_ruff_bin(), "format", "--isolated", "--line-length=40", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("files", "limit", "is_formatted"),
    [
        ({}, 0, False),
        ({"pyproject.toml": "[tool.black]"}, 88, True),
        ({"pyproject.toml": "[tool.black]\nline_length = 99"}, 99, True),
        ({"pyproject.toml": "[tool.ruff]\nline-length = 119"}, 119, True),
        ({"pyproject.toml": "[tool.pylint.format]\nmax-line-length = 90"}, 90, False),
        ({"pyproject.toml": "[tool.ruff"}, 0, False),
        ({"ruff.toml": "extend = 'b.toml'", "b.toml": "line-length=70\nextend='b.toml'"}, 70, True),
        ({"setup.cfg": "[flake8]\nmax_line_length = 120  # Wide."}, 120, False),
        ({"tox.ini": "[pycodestyle]\nexclude = a"}, 79, False),
        ({".flake8": "[flake8]\nignore = E501"}, 0, False),
        ({".style.yapf": "[style]\nCOLUMN_LIMIT = 119"}, 119, False),
        ({".editorconfig": "root = true\n[*.py]\nmax_line_length = 100"}, 100, False),
        ({".pre-commit-config.yaml": "  - id: black\n    args: [-l, '101']"}, 101, True),
    ],
)
def test_configuration(tmp_path, files, limit, is_formatted):
    style = style_of(project(tmp_path, files))
    assert (style.limit, bool(style.formatter)) == (limit, is_formatted)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "code",
    [
        "    weight.data.add_(first, alpha=second)",
        "    y = function(Variable(first), Variable(second))",
        "    if a:\n        pass\n    elif weight.data.sum() > threshold_1:\n        pass",
        "    try:\n        pass\n    except errors(weight.data, second_):\n        pass",
        "    match a:\n        case 1 if weight.data > limit_:\n            pass",
        "    @decorate(weight.data, second_one)\n"
        "    def g(first=weight.data, second=2):\n     pass",
        "    a.data.f()  # A remark that just fit.",
        "    a.data.f()\n    # A remark that only just fitted in.\n    b.data.f()",
        "    a.data.f(f'{a} a text that just fits it')",
        "    pass\na.data.f()\n\n\nb.data.f()",
    ],
)
def test_a_formatted_file_stays_formatted(tmp_path, code, newline):
    before = ruff(f"{HEAD}{code}\n").replace("\n", newline)
    after = mended(before, project(tmp_path, RUFF))
    assert ".data" not in after and after.count(newline) == after.count("\n")
    after = after.replace(newline, "\n")
    assert ruff(after) == after
    assert max(map(len, after.splitlines())) <= 40


@pytest.mark.parametrize("files", [RUFF, FLAKE8])
def test_other_code_keeps_its_style_and_only_long_lines_are_wrapped(tmp_path, files):
    before = "    x=1\n    a.data.f( 'a' )\n    weight.data.add_(first, alpha='two')\n"
    after = (
        "    x=1\n    with torch.no_grad():\n        a.f( 'a' )\n"
        "        weight.add_(first, alpha='two')\n"
    )
    path = project(tmp_path, files)
    assert mended(HEAD + before, path) == HEAD + after
    assert mended(HEAD + "    y = function(weight.data, 'second')\n", path) == (
        HEAD + "    y = function(\n        weight.detach(), 'second'\n    )\n"
    )


def test_black_projects_get_black_where_ruff_differs(tmp_path):
    before = f"{HEAD}    self.biases.data[self.size :] = gate.data\n"
    path = project(tmp_path, {"pyproject.toml": "[tool.black]\nline-length = 45"})
    after = mended(before, path)
    assert after == black.format_str(after, mode=black.Mode(line_length=45))
    assert "[\n" in after


def test_an_uneven_indentation_is_kept(tmp_path):
    head = "if a:\n    pass\nif b:\n    if c:\n"
    after = mended(head + "      y = function(weight.data, second)\n", project(tmp_path, FLAKE8))
    assert after == head + "      y = function(\n        weight.detach(), second\n      )\n"


def test_code_that_the_formatter_skips_is_not_joined(tmp_path):
    before = "# fmt: off\ny = function(\n    Variable(first), Variable(second)\n)\n"
    after = "# fmt: off\ny = function(\n    first, second\n)\n"
    assert mended(before, project(tmp_path, RUFF)) == after


def finding(first, last=None, rule="data-read", cause="why"):
    return Finding(rule, first, 1, first, 2, "", "", cause, (), (first, last or first))


@pytest.mark.parametrize(
    ("before", "found", "after"),
    [
        ("a\n", finding(1), "a  # torchmend: ignore[data-read] why\n"),
        ("abcdefgh\r\n", finding(1), "# torchmend: ignore[data-read] why\r\nabcdefgh\r\n"),
        ("f(\n  a)\n", finding(1, 2), "# torchmend: ignore[data-read] why\nf(\n  a)\n"),
        (
            "if a:\n  b\n",
            finding(2, cause="a much longer cause"),
            "if a:\n  # torchmend: ignore[data-read]\n  # a much longer cause\n  b\n",
        ),
        ("'''\n'''; a\n", finding(2), "'''\n'''; a  # torchmend: ignore[data-read] why\n"),
        ("b; \\\r\na\r\n", finding(2), "b; \\\r\na  # torchmend: ignore[data-read] why\r\n"),
    ],
)
def test_added_ignores_fit_and_hold(tmp_path, before, found, after):
    changes = ignore_comments(Source(before), [found], project(tmp_path, RUFF))
    assert splice(before, changes) == after
    assert unsuppressed(Source(after), [after_comments(Source(before), found, changes)]) == []


def test_a_comment_above_covers_only_the_next_statement():
    source = Source("if a:\n    # torchmend: ignore\n    b\n    c\nd = '# torchmend: ignore'\n")
    header, covered, *others = finding(1, 2), finding(3), finding(4), finding(5)
    assert unsuppressed(source, [header, covered, *others]) == [header, *others]
