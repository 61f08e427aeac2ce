#!/usr/bin/env python3
"""Score torchmend against real placeholder loops.

    python check_loops.py loops.tsv CORPUS_FOLDER

The loops are model-labelled `gain` where training sends a gradient through the placeholder, and
`none` where no gradient can flow. The first should get a list and `stack`, the second no finding.
"""

import csv
import subprocess
import sys
from pathlib import Path

from check_labels import DEFAULT, safety_by_site


def added_lines(package: Path) -> list[str]:
    command = ["torchmend", "diff", "--select", "placeholder-loop", "."]
    patch = subprocess.run(command, cwd=package, capture_output=True, text=True).stdout
    return [line for line in patch.splitlines() if line.startswith("+")]


def main() -> int:
    labels, corpus = map(Path, sys.argv[1:])
    rows = list(csv.DictReader(labels.read_text().splitlines(), delimiter="\t"))
    found = {name: safety_by_site(corpus / name) for name in {row["package"] for row in rows}}
    for row in rows:
        site = row["path"], int(row["line"]), int(row["column"])
        row["safety"] = found[row["package"]].get(site, "")
    needless = [row for row in rows if row["label"] == "none" and row["safety"]]
    for row in needless:
        print("nothing to gain, yet reported: {package}/{path}:{line}".format(**row))
    added = [line for name in found for line in added_lines(corpus / name)]
    appends = sum(".append(" in line for line in added)
    refills = sum("[...] =" in line for line in added)
    gains = [row for row in rows if row["label"] == "gain"]
    fixed = sum(row["safety"] in DEFAULT for row in gains) / len(gains)
    print(
        f"{fixed:.0%} of loops that gain fixed by default; {len(needless)} needless; "
        f"{appends} appends and {refills} refilled placeholders in the patches"
    )
    enough = fixed >= 0.7 and appends >= fixed * len(gains) / 2
    return 0 if enough and len(needless) <= 1 and not refills else 1


if __name__ == "__main__":
    sys.exit(main())
