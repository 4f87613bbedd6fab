"""Whole `standard` audits by the first release and by this code, in turn, each in a process of one thread.

    python -m benchmarks.audit.release RELEASE_PYTHON WORK [CASE...] [--rounds N | --untimed]

RELEASE_PYTHON has commit 694bbad installed, with SpikingJelly and snnTorch. It trains the networks, which are
kept in WORK. Each case replaces its own part of the record, so several processes can share the cases.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import results
from benchmarks.audit.cases import CASES, TIMED
from spikeproof.records.atomic import write_json

RECORD = "audit/release"
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}


def audit_with(python: str, source: Path | None, work: Path, name: str) -> dict:
    """Without a `source`, that Python's own spikeproof runs."""
    path = os.pathsep.join(str(folder) for folder in (source, results.FOLDER.parent) if folder)
    command = [python, "-m", "benchmarks.audit.cases", str(work), name]
    environment = os.environ | ONE_THREAD | {"PYTHONPATH": path}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(release_python: str, work: Path, name: str, rounds: int) -> dict:
    """With no `rounds`, no time is recorded, and the release's result is kept in `work` for the next call."""
    samples, source = CASES[name].samples, results.FOLDER.parent / "src"
    kept, found = work / f"{name}-{samples}.release.json", {"release": [], "now": []}
    for _ in range(max(rounds, 1)):
        if rounds or not kept.exists():
            write_json(kept, audit_with(release_python, None, work, name))
        found["release"].append(json.loads(kept.read_text(encoding="utf-8")))
        found["now"].append(audit_with(sys.executable, source, work, name))
    if found["release"][0]["package"] == found["now"][0]["package"]:
        raise SystemExit(f"{release_python} runs this code, and not the release.")
    entry = {"samples": samples}
    for side, audits in found.items():
        entry[side] = {key: audits[0][key] for key in ("clean", "audited", "trusted", "passes")}
        entry[side]["seconds"] = [audit["seconds"] for audit in audits[:rounds]]
    return entry


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.audit.release", description=__doc__)
    parser.add_argument("release_python")
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", default=TIMED, help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=1, help="timings of each side")
    parser.add_argument("--untimed", dest="rounds", action="store_const", const=0, help="for a busy machine")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"There is no case {unknown.pop()}.")
    for case in arguments.cases:
        entry = compare(arguments.release_python, arguments.work.resolve(), case, arguments.rounds)
        print(case, json.dumps(entry), flush=True)
        results.update(RECORD, {case: entry})
