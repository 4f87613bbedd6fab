"""Signs in a model's predictions that the audit would measure something else than the user means."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.adapters.adapter import Adapter
from spikeproof.errors import InputError, is_out_of_memory
from spikeproof.records.audit import Check
from spikeproof.records.intervals import wilson

FEWEST_FOR_AN_INTERVAL = 20
# A class has an output of its own if it has this many samples, and this share of them gets that output.
FEWEST_IN_A_CLASS, MOST = 4, 0.75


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


def check_classes(logits: Tensor, y: Tensor, classes: int) -> list[Check]:
    """A failed check if label k does not seem to mean output k, and otherwise none."""
    return [*_population(logits, y, classes), *_renumbering(logits.argmax(1), y)][:1]


def check_scale(model: Adapter, x: Tensor, y: Tensor, logits: Tensor, batch_size: int) -> list[Check]:
    """A failed check if the model does clearly better on the whole numbers that x was made from."""
    try:
        unscaled = _share(all_logits(model, (255 * x).round(), batch_size).argmax(1) == y)
    except Exception as error:  # A model that refuses such values was not meant for them.
        if is_out_of_memory(error):
            raise
        return []
    scaled = _share(logits.argmax(1) == y)
    if wilson(unscaled, len(y)).low <= wilson(scaled, len(y)).high:
        return []
    detail = (
        f"The inputs were taken for pixels and divided by 255. Of {len(y)} of them the model gets {scaled:.1%} "
        f"right, and {unscaled:.1%} without the division."
    )
    remedy = (
        "If the model takes grey levels from 0 to 255, give --std 1/255. If the values are counts, give "
        "--range 0,inf, and ε in their units."
    )
    return [Check(name="scale", passed=False, detail=detail, remedy=remedy)]


def _renumbering(prediction: Tensor, y: Tensor) -> Iterator[Check]:
    """Fails if the model tells the classes apart, but under other numbers than their labels."""
    outputs = {}
    for label in y.unique().tolist():
        given = prediction[y == label]
        usual = int(given.mode().values)
        outputs[label] = (
            usual if len(given) >= FEWEST_IN_A_CLASS and _share(given == usual) >= MOST else label
        )
    moved = [label for label, output in outputs.items() if output != label]
    if moved and len(set(outputs.values())) == len(outputs) > 1:
        renumbered = torch.tensor([outputs[label] for label in y.tolist()])
        detail = (
            f"Samples with the label {moved[0]} mostly get output {outputs[moved[0]]}. With {len(moved)} label(s) "
            f"numbered otherwise, the clean accuracy is {_share(prediction == renumbered):.1%} in place of "
            f"{_share(prediction == y):.1%}."
        )
        remedy = (
            "Number the labels as they were in training. For named classes, give all the names in the order of "
            "the outputs, as in --set dataset.classes=ant,bee,cat."
        )
        yield Check(name="classes", passed=False, detail=detail, remedy=remedy)


def _population(logits: Tensor, y: Tensor, classes: int) -> Iterator[Check]:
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
