"""The programs in fixtures/cases. fixtures/README.md says what their names promise."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures"
CASES = sorted(path for path in FIXTURES.glob("cases/*/*") if path.name != "__pycache__")


def name_of(case):
    return f"{case.parent.name}/{case.stem}"


def kind_of(case):
    return case.name.partition("_")[0]


def tolerance_of(case):
    # Stacking changes the order in which gradients are summed.
    return 1e-6 if case.parent.name == "loops" else 0.0


def lay_out(case, folder):
    """Copy the case into `folder` as a project whose entry is main.py."""
    if case.is_dir():
        shutil.copytree(case, folder)
    else:
        folder.mkdir()
        shutil.copy(case, folder / "main.py")
    (folder / "pyproject.toml").touch()
    return folder


def sources(folder):
    return {path.relative_to(folder): path.read_text() for path in sorted(folder.rglob("*.py"))}


def count(part, texts):
    return sum(text.count(part) for text in texts.values())


def joins(texts):
    return count("stack(", texts) + count("cat(", texts)
