"""How the STOD paper's bounds on curvature fare in one run, which FOLDER keeps.

python -m benchmarks.stod.diagnosis FOLDER
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from spikeproof.diagnose import diagnose_run

RECIPE = {"data": "fashion-mini", "model": "spiking-convnet", "defense": "stod", "epochs": 3}
CURVATURE_SAMPLES = 20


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

    parser.add_argument("folder", type=Path)
    chosen = parser.parse_args()
    spikeproof.train(chosen.folder / "run", **RECIPE)
    found = bounds(chosen.folder)
    results.write("stod/diagnosis", {"torch": torch.__version__, "recipe": RECIPE, "bounds": found})
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
