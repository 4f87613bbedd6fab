"""A diagnosis of one STOD run: how the paper's bounds fare, and what `diagnose` and `report` take.

python -m benchmarks.stod.diagnosis time FOLDER
python -m benchmarks.stod.diagnosis bounds FOLDER

FOLDER keeps the run and the audit that both parts use, and which the first call makes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from spikeproof.auditing.from_disk import audit_run
from spikeproof.diagnose import diagnose_run

RECIPE = {"data": "fashion-mini", "model": "spiking-convnet", "defense": "stod", "epochs": 3}
CURVATURE_SAMPLES = 20


def seconds_of(*arguments: object) -> float:
    """Of a whole command, imports included."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "spikeproof", *map(str, arguments)], check=True, capture_output=True
    )
    return round(time.perf_counter() - start, 1)


def times(folder: Path) -> dict:
    return {
        "threads": torch.get_num_threads(),
        "diagnose_seconds": seconds_of("diagnose", folder / "run", "--overwrite"),
        "html_seconds": seconds_of("report", folder / "audit", "--out", folder / "report.html"),
        "latex_seconds": seconds_of("report", folder / "audit", "--out", folder / "report.tex"),
        "html_kilobytes": round((folder / "report.html").stat().st_size / 1e3),
    }


def summary(ratios: list[float]) -> dict:
    """Of bound / eigenvalue. The power iteration is good to about a thousandth."""
    figures = {"least": min(ratios), "median": statistics.median(ratios), "most": max(ratios)}
    return {
        "holds": sum(ratio >= 0.999 for ratio in ratios),
        **{k: float(f"{v:.3g}") for k, v in figures.items()},
    }


def bounds(folder: Path) -> dict:
    count = CURVATURE_SAMPLES
    found = diagnose_run(
        folder / "run", folder / "bounds", samples=count, curvature_samples=count, overwrite=True
    )
    samples = found.curvature.samples
    return {
        "samples": count,
        "accuracy": found.accuracy,
        "converged": found.curvature.converged,
        "eq5": summary([s.eq5 / s.weights.gauss_newton for s in samples]),
        "eq24": summary([s.eq24 / s.weights.gauss_newton for s in samples]),
        "eq44": summary([s.eq44 / s.input.hessian for s in samples if s.eq44 is not None]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["time", "bounds"])
    parser.add_argument("folder", type=Path)
    chosen = parser.parse_args()
    if not (chosen.folder / "audit" / "audit.json").exists():
        run = spikeproof.train(chosen.folder / "run", **RECIPE)
        audit_run(run.folder, chosen.folder / "audit", samples=20, level="quick")
    found = times(chosen.folder) if chosen.part == "time" else bounds(chosen.folder)
    results.update("stod/diagnosis", {"torch": torch.__version__, "recipe": RECIPE, chosen.part: found})
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
