"""Classifying files with a trained run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from spikeproof.data.options import DataOptions
from spikeproof.data.unlabelled import read_inputs
from spikeproof.devices import repeatable_convolutions
from spikeproof.errors import InputError
from spikeproof.nn.random import fixed_draws
from spikeproof.runs.run import Run

BATCH = 64


@dataclass(frozen=True)
class Prediction:
    file: str
    index: int  # within the file, which may hold many samples
    label: int
    name: str
    probability: float
    probabilities: list[float]


@torch.no_grad()
@repeatable_convolutions(full_precision=True)
def predict(
    run: Run, model: nn.Module, paths: Sequence[Path], options: DataOptions, seed: int = 0, draws: int = 1
) -> list[Prediction]:
    """The class with the highest softmax probability, averaged over `draws` passes of a randomized model."""
    device, predictions = next(chain(model.parameters(), model.buffers())).device, []
    for path in paths:
        inputs = read_inputs(path, run.input, options)
        # Seeded per file, so that its answer does not depend on which files come before it.
        with fixed_draws(model, seed, device=device):
            means = [
                torch.stack([model(x.to(device)).softmax(1) for _ in range(draws)]).mean(0)
                for x in inputs.split(BATCH)
            ]
        if not (probabilities := torch.cat(means)).isfinite().all():
            raise InputError(
                f"The model's outputs for {path} are not finite (NaN or infinity), so they name no class. "
                f"Check that file and the weights in {run.folder}."
            )
        for index, row in enumerate(probabilities.tolist()):
            label = row.index(max(row))
            predictions.append(Prediction(str(path), index, label, run.facts.classes[label], row[label], row))
    return predictions
