"""Each program in fixtures/guards needs one condition of the analysis to come out as it does."""

import os
import warnings

import pytest

from guards import GUARDS, outcome
from programs import assert_same, call_folder
from torchmend_codemods import migrate


@pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: guard.name)
def test_guard(guard, tmp_path):
    path = guard.lay_out(tmp_path) / "main.py"
    found = outcome(guard, tmp_path)
    if "def main(" in guard.code:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = call_folder(tmp_path, "main")
            path.write_text(migrate(path.read_text(), path=path).source)
            assert_same(result, call_folder(tmp_path, "main"))
    if os.environ.get("UPDATE_EXPECTED") and found != guard.expected:
        guard.record(found)
    else:
        assert found == guard.expected


def test_names_are_distinct():
    assert len({guard.name for guard in GUARDS}) == len(GUARDS)
