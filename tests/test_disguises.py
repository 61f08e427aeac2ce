"""A program that is held back does not become a harmful default fix when it looks different."""

import os
import random

import pytest

from cases import CASES, kind_of, name_of
from commands import write
from disguises import disguise
from programs import assert_same, call_folder, in_own_process
from torchmend_codemods import migrate

# By default a sample; DISGUISES=3 gives every program three.
DISGUISES = int(os.environ.get("DISGUISES", "0"))
HELD_BACK = [
    case
    for case in CASES
    if case.parent.name == "data" and case.is_file() and kind_of(case) in ("keep", "manual", "loud")
    # TorchScript takes no helper objects or tables.
    if "jit.script" not in case.read_text()
]
# Drawn by name, so that a new case does not change the others.
CHOSEN = [case for case in HELD_BACK if DISGUISES or random.Random(case.name).random() < 0.2]


@pytest.mark.parametrize("seed", range(DISGUISES or 1))
@pytest.mark.parametrize("case", CHOSEN, ids=name_of)
def test_a_disguise_earns_no_harmful_fix(case, seed, tmp_path):
    files = disguise(case.read_text(), random.Random(f"{case.name} {seed}"))
    before = write(tmp_path / "before", {**files, "pyproject.toml": ""})
    mended = {path: migrate(text, path=before / path).source for path, text in files.items()}
    after = write(tmp_path / "after", mended)
    if mended != files:
        in_own_process(lambda: assert_same(call_folder(before, "main"), call_folder(after, "main")))
