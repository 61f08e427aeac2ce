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
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
