"""Copy each finished study's record from the `--out` of `spikeproof study` to results/studies/.

python -m benchmarks.studies.collect FOLDER
"""

import argparse
from pathlib import Path

from benchmarks import results
from spikeproof.records.atomic import write_text
from spikeproof.records.study import read_study


def collect(folder: Path) -> None:
    for path in sorted(folder.glob("*.json")):
        record = read_study(path)
        if all(outcome.measured for outcome in record.outcomes):
            copy = results.path(f"studies/{record.name}-{record.scale}")
            write_text(copy, path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    collect(parser.parse_args().folder)
