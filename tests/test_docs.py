"""The manual's commands and examples work, and its generated pages are current."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from inspect import cleandoc
from pathlib import Path

import pytest

from cases import FIXTURES
from commands import LEGACY, findings, run, write
from torchmend.commands import torchmend
from torchmend_codemods import migrate
from torchmend_codemods.rules import all_rules

ROOT = FIXTURES.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_commands_run(page, tmp_path):
    folder = shutil.copytree(FIXTURES / "legacy", tmp_path / "legacy")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        done = subprocess.run(
            ["bash", "-c", command], cwd=folder, env=env, input=b"", capture_output=True
        )
        assert done.returncode in ((0, 1) if " check" in command else (0,)), (command, done.stderr)
        assert b"Traceback" not in done.stderr


def test_the_readme_shows_a_default_fix():
    (patch,) = blocks(ROOT / "README.md", "diff")
    before, after = (
        "import torch\n" + re.sub(rf"(?m)^(?:[{other}].*\n|.)", "", patch) for other in "+-"
    )
    assert before != after == migrate(before).source


def test_the_readme_names_the_test_command_of_ci():
    assert "make test" in (ROOT / ".ci/run").read_text().splitlines()
    assert "`make test`" in (ROOT / "README.md").read_text()


def test_the_changelog_starts_with_this_version():
    newest = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[0]
    assert f'version = "{newest}"' in (ROOT / "pyproject.toml").read_text().splitlines()


def test_the_map_of_the_analysis_names_each_module():
    page = (ROOT / "docs/architecture.md").read_text()
    modules = {path.stem for path in ROOT.glob("codemods/*/analysis/*.py")} - {"__init__", "memo"}
    assert modules and not [name for name in modules if f"`{name}`" not in page]


def test_the_api_example_runs():
    (example,) = blocks(ROOT / "docs/api.md", "python")
    assert subprocess.run([sys.executable, "-c", example]).returncode == 0


def test_the_configuration_example_is_valid(tmp_path):
    (table,) = blocks(ROOT / "docs/configuration.md", "toml")
    write(tmp_path, {"pyproject.toml": table, "third_party/a.py": LEGACY})
    assert run(tmp_path, "check").returncode == 0


@pytest.mark.parametrize("rule", all_rules().values(), ids=lambda rule: rule.name)
def test_a_rule_does_what_its_page_shows(rule):
    before = cleandoc(rule.before)
    after, found = migrate(before, unsafe=rule.name == "placeholder-gradient-cut")
    assert {finding.rule for finding in found} == {rule.name}
    assert after == (cleandoc(rule.after) or before) and rule.why and rule.held_back


def test_the_rule_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs/generate.py"))["rule_reference"]()
    assert (ROOT / "docs/rules.md").read_text() == reference, "run `make docs`"


def test_every_option_and_json_key_is_documented(tmp_path):
    options = (max(p.opts, key=len) for c in torchmend.commands.values() for p in c.params)
    commands, formats = ((ROOT / f"docs/{name}.md").read_text() for name in ("commands", "formats"))
    assert not [name for name in options if name.startswith("--") and f"`{name}" not in commands]
    (finding,) = findings(write(tmp_path, {"a.py": LEGACY}))
    assert not [key for key in finding if f"`{key}`" not in formats]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
