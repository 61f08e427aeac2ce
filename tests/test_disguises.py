"""A program that is held back does not become a harmful default fix when it looks different."""

import os
import random

import pytest

from cases import CASES, joins, kind_of, lay_out, name_of, sources
from commands import write
from disguises import disguise, respell
from programs import assert_same, call_folder, in_own_process
from torchmend_codemods import migrate

# By default a sample; DISGUISES=3 gives every program three.
DISGUISES = int(os.environ.get("DISGUISES", "0"))
HELD_BACK = [
    case
    for case in CASES
    if kind_of(case) in ("keep", "manual", "loud")
    # TorchScript takes no helper objects, tables or idle annotations.
    if not any(
        "jit.script" in path.read_text() for path in (case, *case.glob("**/*.py")) if path.is_file()
    )
]
# Drawn by name, so that a new case does not change the others.
CHOSEN = [case for case in HELD_BACK if DISGUISES or random.Random(case.name).random() < 0.2]
SEEDS = range(DISGUISES or 1)


def assert_harmless(files, folder):
    before = write(folder / "before", {**files, "pyproject.toml": ""})
    mended = {path: migrate(text, path=before / path).source for path, text in files.items()}
    after = write(folder / "after", mended)
    # Stacking changes the order in which gradients are summed.
    tolerance = 1e-6 if joins(mended) > joins(files) else 0.0
    if mended != files:
        results = (call_folder(each, "main") for each in (before, after))
        in_own_process(lambda: assert_same(*results, tolerance))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "case", [case for case in CHOSEN if case.parent.name == "data" and case.is_file()], ids=name_of
)
def test_a_disguise_earns_no_harmful_fix(case, seed, tmp_path):
    assert_harmless(disguise(case.read_text(), random.Random(f"{case.name} {seed}")), tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", CHOSEN, ids=name_of)
def test_another_spelling_earns_no_harmful_fix(case, seed, tmp_path):
    texts = sources(lay_out(case, tmp_path / "case"))
    assert_harmless(respell(texts, random.Random(f"{case.name} {seed}")), tmp_path)
