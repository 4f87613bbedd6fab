"""What every reader returns, and how that becomes a data set with a split."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import torch

from spikeproof.data.arrays import Form, check_channels
from spikeproof.data.classes import numbers
from spikeproof.data.dataset import Dataset, Split, Store
from spikeproof.data.options import DataOptions
from spikeproof.data.sampling import holdout
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.records.input import Orientation, standard_order

Purpose = Literal["train", "test"]
TEST_FRACTION = 0.1
UNSPLIT = "all samples"


@dataclass
class Collection:
    """Labelled samples under the roles "train" and "test", or under "all" if their source has no split."""

    name: str
    parts: dict[str, Split]
    content_hash: str
    form: Form
    classes: list[str] | None = None
    split_name: str = "as given"
    default_eps: float = 8 / 255
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    orientation: Orientation | None = None


def assemble(found: Collection, purpose: Purpose, options: DataOptions) -> Dataset:
    _check_shapes(found)
    _check_axes(found, options)
    train, test, split_name = _choose_splits(found, purpose, options.split_seed)
    largest = max(int(part.labels.max()) for part in found.parts.values())
    classes = found.classes or numbers(largest + 1)
    if largest >= len(classes):
        raise InputError(f"{found.name} has the label {largest} but only {len(classes)} class names.")
    sides = [(side.rows, side.labels) if side else (None, None) for side in (train, test)]
    doubts = _doubts_about_labels(found, classes, options)
    notes = found.notes + doubts
    if train and "test" not in found.parts:
        notes.append(f"{found.name} has no test set, so {len(test):,} samples are held out ({split_name}).")
    if found.skipped:
        notes.append(f"Skipped {len(found.skipped):,} damaged file(s). The first: {found.skipped[0]}")
    dataset = Dataset(
        name=found.name,
        classes=classes,
        train=train,
        test=test,
        split_name=split_name,
        split_hash=digest(*sides[0], *sides[1]),
        content_hash=found.content_hash,
        form=_in_range(found, options),
        options=options.model_copy(update={"orientation": found.orientation}),
        default_eps=found.default_eps,
        skipped=tuple(found.skipped),
        notes=tuple(notes),
        doubts=tuple(doubts),
        split_seed=options.split_seed if train and "test" not in found.parts else None,
    )
    return dataset.numbered_as(options.classes) if options.classes else dataset


def whole(store: Store, labels: torch.Tensor) -> Split:
    return Split(store, torch.arange(len(labels)), labels)


def _check_shapes(found: Collection) -> None:
    shapes = {role: list(part.store.shape) for role, part in found.parts.items()}
    if len(shapes) > 1 and shapes["train"] != shapes["test"]:
        raise InputError(
            f"{found.name}: training samples have shape {shapes['train']} and test samples {shapes['test']}. "
            "They must be alike."
        )


def _check_axes(found: Collection, options: DataOptions) -> None:
    """Decoded files have axes of their own, and the option only says in which order a model takes them."""
    axes, shape = found.form.axes, next(iter(found.parts.values())).store.shape
    taken = options.taken_axes or axes
    dropped = [size for letter, size in zip(axes, shape, strict=True) if letter not in taken]
    if sorted(standard_order(taken)) != sorted(axes) or any(size > 1 for size in dropped):
        raise InputError(
            f"--axes is {options.axes}, but {found.name} has samples {list(shape)} with the axes {axes}. "
            "Give those letters, in the order in which the model takes them."
        )
    for part in found.parts.values() if options.channel_ranges else ():
        for x in part.inputs():
            check_channels(x, axes, options.channel_ranges, found.name)


def _in_range(found: Collection, options: DataOptions) -> Form:
    """Arrays have the user's range already. Image files and recordings have one of their own."""
    if options.bounds in (None, found.form.range):
        return found.form
    if found.form.kind in ("frames", "spikes") and options.binary and options.range == (0, 1):
        return found.form._replace(range=(0.0, 1.0))
    low, high = found.form.range
    raise InputError(f"{found.name} is decoded to values from {low:g} to {high:g}. Leave the range out.")


def _doubts_about_labels(found: Collection, classes: list[str], options: DataOptions) -> list[str]:
    """What suggests that the labels are not what their user thinks."""
    used = {role: set(part.labels.unique().tolist()) for role, part in found.parts.items()}
    train, test, doubts = used.get("train", set()), used.get("test", set()), []
    if train and (unseen := sorted(test - train)):
        is_shifted = any(test == {label + step for label in train} for step in (1, -1))
        if (
            is_shifted
            and len(train) > 1
            and not options.edition.guesses_labels
            and classes == numbers(len(classes))
        ):
            raise InputError(
                f"{found.name} has the training labels {min(train)} to {max(train)} but the test labels "
                f"{min(test)} to {max(test)}. Number the classes alike in both, from 0."
            )
        names = ", ".join(repr(classes[label]) for label in unseen[:5])
        doubts.append(f"{len(unseen)} class(es) have test samples but no training samples: {names}.")
    if len(every := set.union(*used.values())) == 1:
        doubts.append(
            f"Every sample of {found.name} has the label {classes[every.pop()]!r}, so a model that always gives "
            "that answer scores 100%."
        )
    if twice := [name for name, count in Counter(classes).items() if count > 1]:
        doubts.append(f"The name {twice[0]!r} is given to more than one class. They stay separate classes.")
    return doubts


def _choose_splits(found: Collection, purpose: Purpose, seed: int) -> tuple[Split | None, Split, str]:
    if "test" in found.parts:
        return found.parts.get("train"), found.parts["test"], found.split_name
    (samples,) = found.parts.values()
    if purpose == "test" and "all" in found.parts:
        return None, samples, UNSPLIT
    kept, held = holdout(samples.labels, TEST_FRACTION, seed)
    if not len(held):
        raise InputError(
            f"{found.name} has no test set, and no class has the two samples needed to split one off. "
            "Add samples, or a test set."
        )
    return samples.subset(kept), samples.subset(held), f"stratified 90/10, seed {seed}"
