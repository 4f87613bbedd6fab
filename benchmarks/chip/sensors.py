"""Certified 8-bit networks for real sensors, on the test set and over five folds of all samples.

    python -m benchmarks.chip.sensors any-order PATH/nmnist-small WORK
    python -m benchmarks.chip.sensors jitter PATH/nmnist-small WORK --folds
    python -m benchmarks.chip.sensors tactile PATH/Ev-Objects WORK --folds

The recordings are the 1,100 of N-MNIST (Orchard et al.) in bamsumit/slayerPytorch, as train/DIGIT/*.bin and
test/DIGIT/*.bin. Ev-Objects (Gu et al.) is the unpacked archive in clear-nus/TactileSGNet. A stopped command resumes.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import spikeproof
from benchmarks import results
from spikeproof.cli.process import tune_allocator
from spikeproof.data.sampling import balanced_indices

RECORD, FOLDS = "chip/sensors", 5
# The recipe, its settings, and how it is judged.
TASKS = {
    "any-order": ("speck", {"eps": 0}, {"asynchronous": True, "eps": 0}),
    "jitter": ("speck", {}, {"asynchronous": True, "eps": 1}),
    "jitter-long": ("speck", {"epochs": 1000}, {"asynchronous": True, "eps": 1}),
    "tactile": ("touch", {}, {"norm": "shift", "eps": 1}),
}


def read(task, path):
    """Arrays with time after the batch."""
    if task != "tactile":
        data = spikeproof.load_data(path, frames=60, binning="time")
        splits = {"train": data.train, "test": data.test}
        return {name: (split.take(slice(None)).short(), split.labels) for name, split in splits.items()}
    found = {}
    for name in ("train", "test"):
        files = sorted((path / name).glob("*.npy"))
        x = torch.from_numpy(np.stack([np.load(file) for file in files])).flatten(1, 2).transpose(1, 2)
        found[name] = x.contiguous(), torch.tensor([int(file.stem.rpartition("_")[2]) for file in files])
    return found


def trained(task, train, test, folder):
    recipe, settings, _ = TASKS[task]
    data = dict(zip(("x_train", "y_train", "x_test", "y_test"), (*train, *test), strict=True))
    started = time.process_time()
    axes = "TF" if task == "tactile" else "TCHW"
    run = spikeproof.train(folder, recipe, data=data, dataset={"axes": axes}, **settings)
    minutes = round((time.process_time() - started) / 60, 1)
    return spikeproof.load(run), axes, {"epochs": run.recipe.epochs, "processor_minutes": minutes}


def on_test_set(task, data, work):
    model, axes, effort = trained(task, data["train"], data["test"], work / task)
    audit = spikeproof.audit(model, *data["test"], axes=axes, **TASKS[task][2])
    shares = {key: getattr(audit, key).accuracy for key in ("clean", "robust", "certified")}
    about = {"samples": audit.samples, "trusted": audit.trusted}
    return {**shares, **about, "activity": dict(audit.activity), **effort}


def on_fold(task, data, work, fold):
    x, y = (torch.cat(parts) for parts in zip(data["train"], data["test"], strict=True))
    order = balanced_indices(y, len(y), 0)
    held = torch.zeros(len(y), dtype=torch.bool)
    held[order[y[order].argsort(stable=True)][fold::FOLDS]] = True
    train, test = (x[~held], y[~held]), (x[held], y[held])
    model, axes, effort = trained(task, train, test, work / f"{task}-{fold}")
    x, y, threat = x[held].float(), y[held], TASKS[task][2]
    with torch.no_grad():
        right = torch.cat([model(part).argmax(1) for part in x.split(20)]) == y
    radii = {0, threat["eps"]} if "asynchronous" in threat else {threat["eps"]}
    proved = {
        f"certified at {eps}": int(spikeproof.certify(model, x, y, axes=axes, **threat | {"eps": eps}).sum())
        for eps in sorted(radii)
    }
    return {"samples": len(y), "clean": int(right.sum()), **proved, **effort}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--folds", action="store_true")
    given = parser.parse_args()
    tune_allocator()
    data, folds = read(given.task, given.data), []
    if not given.folds:
        results.update(RECORD, {given.task: on_test_set(given.task, data, given.work)})
    for fold in range(FOLDS * given.folds):
        folds.append(on_fold(given.task, data, given.work, fold))
        results.update(RECORD, {f"{given.task} folds": folds})


if __name__ == "__main__":
    main()
