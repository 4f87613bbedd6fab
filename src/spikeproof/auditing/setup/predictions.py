"""Signs in a model's predictions that the audit would measure something else than the user means."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.adapters.adapter import Adapter
from spikeproof.errors import InputError
from spikeproof.records.audit import Check
from spikeproof.records.intervals import wilson

FEWEST_FOR_AN_INTERVAL = 20


@torch.no_grad()
def all_logits(model: Adapter, x: Tensor, batch_size: int) -> Tensor:
    """[N, K] on the CPU, from one draw for each batch."""
    logits = []
    for number, batch in enumerate(x.split(batch_size)):
        with model.draw(seeds.derive("predictions", number)):
            logits.append(model.deployed(batch.to(model.device)).float().cpu())
    return torch.cat(logits)


def tied(logits: Tensor) -> Tensor:
    """[N]: whether several outputs share the largest value, as they do when none of them fires."""
    return (logits == logits.amax(1, keepdim=True)).sum(1) > 1


def tie_notes(logits: Tensor, y: Tensor, inputs: str) -> Iterator[str]:
    ties, right = tied(logits), logits.argmax(1) == y
    if ties.any():
        yield (
            f"On {_share(ties):.1%} of the {inputs} inputs, several outputs tie for the largest value, and the "
            f"lowest class among them is taken, as argmax does. Counting ties as wrong leaves "
            f"{_share(right & ~ties):.1%} in place of {_share(right):.1%}."
        )


def chance_notes(logits: Tensor, y: Tensor) -> Iterator[str]:
    prediction, chance = logits.argmax(1), 1 / logits.shape[1]
    accuracy = _share(prediction == y)
    lowest = wilson(accuracy, len(y)).low if len(y) >= FEWEST_FOR_AN_INTERVAL else accuracy
    # On unbalanced data, one answer for every input can score far above one in K.
    constant = len(prediction.unique()) == 1 < len(y.unique())
    if lowest <= chance or constant:
        yield (
            f"Clean accuracy is no better than chance: {accuracy:.1%} with {logits.shape[1]} outputs"
            f"{', and every sample gets the same class' * constant}. Check the weights, the labels and the "
            "normalization."
        )


def refuse_missing_outputs(y: Tensor, outputs: int, classes: int) -> None:
    if (highest := int(y.max())) >= outputs:
        raise InputError(
            f"The labels go up to {highest}, so the data has {max(classes, highest + 1)} classes, but the model "
            f"has {outputs} outputs, numbered from 0. Give the data that it was trained on."
        )


def class_notes(outputs: int, classes: int) -> Iterator[str]:
    if outputs != classes:
        yield (
            f"The model has {outputs} outputs and the data has {classes} classes. Label k is taken to mean "
            "output k, so the figures hold only if the labels are numbered as they were in training."
        )


def check_population(logits: Tensor, y: Tensor, classes: int) -> Iterator[Check]:
    """Fails if the outputs predict the labels better in groups, one for each class, than one by one."""
    outputs = logits.shape[1]
    if not (1 < classes < outputs and outputs % classes == 0):
        return
    alone = _share(logits.argmax(1) == y)
    grouped = _share(logits.unflatten(1, (classes, -1)).mean(2).argmax(1) == y)
    if grouped > alone:
        detail = (
            f"The model has {outputs} outputs for {classes} classes. Read in groups of {outputs // classes} they "
            f"are right on {grouped:.1%} of the clean inputs, and one by one on {alone:.1%}."
        )
        remedy = "If neighbouring outputs vote for one class, give --population."
        yield Check(name="classes", passed=False, detail=detail, remedy=remedy)


def _share(marked: Tensor) -> float:
    return int(marked.sum()) / len(marked)
