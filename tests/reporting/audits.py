"""Made-up audit and run folders, so that reports are tested without training anything."""

import json
import re

import numpy as np

from spikeproof.records.atomic import write_json, write_text
from spikeproof.records.intervals import wilson

SAMPLES = 200


def accuracy(value, samples=SAMPLES):
    return wilson(value, samples).model_dump()


def attack(name, **fields):
    costs = {"forward": 4000, "backward": 3800, "seconds": 1.5}
    return {"name": name, "attacked": 160, "broken": 40, "added": 40, **costs, **fields}


def point(eps, robust):
    return {
        "eps": eps,
        "robust": accuracy(robust),
        "literature": {"fgsm": robust + 0.3, "pgd7": robust + 0.2},
    }


PROTOCOLS = {
    "known": accuracy(0.11),
    "redraw": accuracy(0.39),
    "fresh": accuracy(0.3),
    "averaged": accuracy(0.25),
    "resubmissions": [{"tries": 1, "accuracy": 0.25}, {"tries": 10, "accuracy": 0.08}],
    "draws": [{"draws": 1, "accuracy": 0.3}, {"draws": 4, "accuracy": 0.26}, {"draws": 16, "accuracy": 0.25}],
    "scoring_draws": 32,
}
DOUBT = {
    "name": "zero gradients",
    "passed": False,
    "detail": "93% of the gradients were zero.",
    "escalation": "Ran Square on the survivors.",
    "remedy": "Name the spike function.",
}


def make_audit(folder, robust=0.25, shape=(1, 6, 6), subject=None, **fields):
    """Sample 1 is broken, sample 0 was wrong from the start, and the others hold."""
    record = {
        "format": 1,
        "samples": SAMPLES,
        "threat": {"norm": "linf", "eps": 8 / 255},
        "randomized": False,
        "trusted": True,
        "level": "quick",
        "clean": accuracy(0.8),
        "robust": accuracy(robust),
        "literature": {"fgsm": 0.6, "pgd7": 0.55},
        "attacks": [attack("pgd7", role="literature", accuracy=0.55), attack("sa-pgd", gradient="assg:0.85")],
        "checks": [{"name": "finite gradients", "passed": True, "detail": "All were finite."}],
        "kernel": "numba",
        "sample_ids": list(range(SAMPLES)),
        "correct": [float(place < round(robust * SAMPLES)) for place in range(SAMPLES)],
        "subject": {
            "model": folder.name,
            "data": "Shapes",
            "split_hash": "5eed5eed",
            "shape": shape,
            "events": len(shape) == 4,
            "classes": ["circle", "square"],
            **(subject or {}),
        },
        **fields,
    }
    write_json(folder / "audit.json", record)
    clean = np.random.default_rng(0).random((8, *shape), np.float32).round()
    y = np.arange(8) % 2
    before, after = np.where(np.arange(8) < 1, 1 - y, y), np.where(np.arange(8) < 2, 1 - y, y)
    arrays = {"x": np.abs(clean - 0.03), "x_clean": clean, "prediction": after, "prediction_clean": before}
    np.savez(folder / "adversarial.npz", y=y, index=np.arange(8) + 100, **arrays)
    return folder


def make_run(folder, spiking=True):
    write_text(folder / "recipe.toml", "format = 1\n")
    lines = [
        {"format": 1, "epoch": i, "loss": 1 / i, "accuracy": 0.2 * i, "seconds": 2.0}
        | ({"gtc": 0.9 - 0.1 * i} if spiking else {})
        for i in (1, 2, 3)
    ]
    write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    return folder


def plot_titles(page):
    return re.findall(r'alt="Plot: ([^"]+)"', page)
