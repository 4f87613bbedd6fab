"""A data set as the rest of the package sees it, whatever it was read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.data.arrays import Form, to_float
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError

Indices = Tensor | Sequence[int] | slice
MAX_BYTES_ON_DEVICE = 2 << 30


class Store(ABC):
    """Samples by row number. `sources` holds the file that each row came from, where there is one."""

    shape: tuple[int, ...]
    sources: Sequence[object] = ()
    streamed = False
    scaled = False

    @abstractmethod
    def read(self, rows: Tensor) -> Tensor:
        """float32 [len(rows), *shape], as the model takes it."""

    def read_batches(self, batches: Iterable[Tensor], augment_seed: int | None) -> Iterator[Tensor]:
        return map(self.read, batches)

    def to(self, device: torch.device | str) -> "Store":
        return self


class TensorStore(Store):
    """Samples in one tensor, which may be mapped from a file. See `arrays.checked_samples` for its types."""

    def __init__(self, stored: Tensor, scaled: bool = False) -> None:
        self.stored, self.scaled = stored, scaled
        self.shape = tuple(stored.shape[1:])

    def read(self, rows: Tensor) -> Tensor:
        return to_float(self.stored.index_select(0, rows.to(self.stored.device)), self.scaled)

    def to(self, device: torch.device | str) -> Store:
        fits = self.stored.nbytes <= MAX_BYTES_ON_DEVICE
        return TensorStore(self.stored.to(device), self.scaled) if fits else self


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a store, with their labels (int64 [N], always on the CPU)."""

    store: Store
    rows: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def streamed(self) -> bool:
        """Whether samples are decoded when they are read, in which case `batches` does the cropping."""
        return self.store.streamed

    def take(self, indices: Indices) -> Tensor:
        """float32 [n, *shape], as the model takes it."""
        return self.store.read(self.rows[_on_cpu(indices)])

    def subset(self, indices: Indices) -> "Split":
        chosen = _on_cpu(indices)
        return Split(self.store, self.rows[chosen], self.labels[chosen])

    def to(self, device: torch.device | str) -> "Split":
        """Keep the samples on `device`, unless they are streamed or larger than 2 GiB."""
        return replace(self, store=self.store.to(device))

    def batches(
        self, index_batches: Iterable[Indices], *, augment_seed: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(x, y) for each batch of indices.

        A streamed split reads ahead in worker processes. Given `augment_seed`, it takes ImageNet's random
        resized crop of each image, as a function of the seed and the image's row alone.
        """
        parts = [self.subset(indices) for indices in index_batches]
        inputs = self.store.read_batches([part.rows for part in parts], augment_seed)
        for x, part in zip(inputs, parts, strict=True):
            yield x, part.labels.to(x.device)


@dataclass(frozen=True, eq=False)
class Dataset:
    """`content_hash` covers the samples however they are split, and `split_hash` which side each is on.

    `options` are those that it was read with, including what the reader chose where they left it open.
    """

    name: str
    classes: list[str]
    train: Split | None
    test: Split
    split_name: str
    split_hash: str
    content_hash: str
    form: Form
    options: DataOptions
    default_eps: float = 8 / 255
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """(C, H, W), or (T, C, H, W) for event frames."""
        return self.test.store.shape

    @property
    def events(self) -> bool:
        return len(self.shape) == 4

    def numbered_as(self, classes: Sequence[str]) -> "Dataset":
        """This data with labels that index a model's named `classes`, of which it may lack some."""
        return self._relabelled(places_among_names(self.classes, classes, self.name), list(classes))

    def for_outputs(self, outputs: int) -> "Dataset":
        """This data with labels that index the outputs of a model whose classes have no known names."""
        places = places_among_outputs(self.classes, outputs, self.name)
        is_kept = places == list(range(len(places)))
        return self if is_kept else self._relabelled(places, numbers(outputs))

    def _relabelled(self, places: list[int], classes: list[str]) -> "Dataset":
        notes, table = self.notes, torch.tensor(places)
        moved = [label for label, place in enumerate(places) if place != label]
        if moved and self.classes == numbers(len(self.classes)):
            notes += (
                f"The labels of {self.name} are taken for the names of the model's classes, so label {moved[0]} "
                f"is its output {places[moved[0]]}.",
            )
        train = self.train and replace(self.train, labels=table[self.train.labels])
        test = replace(self.test, labels=table[self.test.labels])
        return replace(self, classes=classes, train=train, test=test, notes=notes)


def numbers(count: int) -> list[str]:
    """The class names of labels that are only numbers."""
    return [str(number) for number in range(count)]


def places_among_names(ours: Sequence[str], theirs: Sequence[str], name: str) -> list[int]:
    """The place of each of the data's classes among a model's, by name or else by number."""
    if list(ours) == list(theirs):
        return list(range(len(ours)))
    if set(ours) <= set(theirs):
        if twice := [label for label in ours if theirs.count(label) > 1 or ours.count(label) > 1]:
            raise InputError(
                f"{name} cannot be matched to the model by class name, because {twice[0]!r} names two classes. "
                "Give each class a name of its own, or give the labels as numbers."
            )
        return [theirs.index(label) for label in ours]
    is_named = [not all(map(str.isdecimal, names)) for names in (ours, theirs)]
    if list(ours) == numbers(len(ours)) or list(theirs) == numbers(len(theirs)) or is_named == [False, True]:
        return places_among_outputs(ours, len(theirs), name)
    stranger = next(label for label in ours if label not in theirs)
    raise InputError(
        f"{name} has the class {stranger!r}, which is not among the model's {len(theirs)} "
        f"({', '.join(theirs[:12])}). Use data with the classes that it was trained on."
    )


def places_among_outputs(classes: Sequence[str], outputs: int, name: str) -> list[int]:
    """The output that stands for each class.

    Named classes are numbered in the order of their names, which is right only if none is missing. Names that are
    numbers can stand for themselves, unless the model may have numbered them in text order, with 10 before 2.
    """
    count = len(classes)
    if count == outputs or (count < outputs and list(classes) == numbers(count)):
        return list(range(count))
    found = f"{name} has {count} classes ({', '.join(classes[:12])}), and the model has {outputs} outputs."
    if count > outputs:
        raise InputError(f"{found} Use data with the classes that it was trained on.")
    if all(label.isdecimal() and len(label) < 9 for label in classes):
        places, width = [int(label) for label in classes], len(str(outputs - 1))
        has_one_order = all(len(label) >= width for label in classes) and (width == 1 or classes[0][0] == "0")
        # Without a 0, the names may as well count from 1.
        if has_one_order and min(places) == 0 and max(places) < outputs and len(set(places)) == count:
            return places
    raise InputError(
        f"{found} So it cannot be told which output stands for which class. Name all of the model's classes in "
        "the order of its outputs, as in --set dataset.classes=ant,bee,cat."
    )


def _on_cpu(indices: Indices) -> Tensor | slice:
    if isinstance(indices, slice):
        return indices
    return indices.cpu() if isinstance(indices, Tensor) else torch.as_tensor(indices, dtype=torch.long)
