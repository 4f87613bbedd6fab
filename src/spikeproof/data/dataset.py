"""A data set as the rest of the package sees it, whatever it was read from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.data.arrays import Form, to_float, usual_axes
from spikeproof.data.classes import numbers, places_among_names, places_among_outputs
from spikeproof.data.options import DataOptions
from spikeproof.records.input import Binning, DataSplit, InputSpec, rearranged

Indices = Tensor | Sequence[int] | slice
MAX_BYTES_ON_DEVICE = 2 << 30
VALUES_PER_BATCH = 1 << 22
MIRRORED_SETS = ("fashion-mini", "Fashion-MNIST", "CIFAR-10", "CIFAR-100", "ImageNet")
# Copies of CIFAR-10 and Fashion-MNIST go by many names, and are known by their classes.
MIRRORED_CLASSES = {
    *("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    *(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
}


class Store(ABC):
    """Samples by row number. `sources` holds the file that each row came from, where there is one."""

    shape: tuple[int, ...]
    sources: Sequence[object] = ()
    lengths: Tensor | None = None  # Of each row's first axis, if shorter ones were filled up with zeros.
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


class Rearranged(Store):
    """The samples of another store, with their `axes` in the order `wanted`."""

    def __init__(self, store: Store, axes: str, wanted: str) -> None:
        self.store, self.axes, self.wanted, self.sources = store, axes, wanted, store.sources
        self.shape = tuple(store.shape[axes.index(letter)] if letter in axes else 1 for letter in wanted)

    def read(self, rows: Tensor) -> Tensor:
        return rearranged(self.store.read(rows), self.axes, self.wanted).contiguous()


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

    def inputs(self) -> Iterator[Tensor]:
        """Every sample in turn, in batches of bounded memory."""
        size = max(1, VALUES_PER_BATCH // math.prod(self.store.shape))
        return self.store.read_batches(self.rows.split(size), None)


@dataclass(frozen=True, eq=False)
class Dataset:
    """`content_hash` covers the samples however they are split, and `split_hash` which side each is on.

    `options` are those that it was read with, including what the reader chose where they left it open.
    `doubts` are those of the `notes` that suggest a mistake in the labels.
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
    doubts: tuple[str, ...] = ()
    leak: str | None = None  # A reason to think that the model under test was trained on the test samples.
    left_out: Tensor | None = (
        None  # For each test sample that was read, whether it was dropped as a training sample.
    )
    split_seed: int | None = None  # If the data came without a split, and got one.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample, such as (C, H, W) for images or (T, C, H, W) for event frames."""
        return self.test.store.shape

    @property
    def hashes(self) -> tuple[str, str]:
        return self.content_hash, self.split_hash

    @property
    def events(self) -> bool:
        return self.form.kind == "frames"

    @property
    def test_places(self) -> Tensor:
        """The place of each test sample in the test set as the user has it."""
        return torch.arange(len(self.test)) if self.left_out is None else (~self.left_out).nonzero()[:, 0]

    @property
    def may_be_mirrored(self) -> bool:
        """Whether a mirrored sample is known to keep its class. Digits, arrows and gestures do not."""
        return self.form.kind == "image" and (
            self.name in MIRRORED_SETS or set(self.classes) <= MIRRORED_CLASSES
        )

    @property
    def spec(self) -> InputSpec:
        """What a sample is. For a user's model, `adapters.driving.settle` has the last word on it."""
        form, options = self.form, self.options
        binning = Binning(
            frames=options.frames, by=options.binning, binary=options.binary, orientation=options.orientation
        )
        split = DataSplit(
            data=self.name,
            data_hash=self.content_hash,
            name=self.split_name,
            hash=self.split_hash,
            seed=self.split_seed,
            samples=len(self.test) + len(self.train or ()),
        )
        return InputSpec(
            shape=self.shape,
            axes=form.axes,
            given=form.given or form.axes,
            taken=options.taken_axes or form.axes,
            assumed=form.assumed,
            range=form.range,
            channel_ranges=options.channel_ranges,
            units=form.units,
            scaled=form.scaled,
            size=options.size,
            binning=binning if form.binned else None,
            readers=options.edition.number,
            split=split,
        )

    def as_given(self) -> "Dataset | None":
        """The other reading of arrays that were rearranged for their shape alone: a model gets them as they were."""
        form = self.form
        if not form.assumed or form.given in (None, form.axes):
            return None
        if form.given != "HW":
            return replace(self, options=self.options.model_copy(update={"axes": form.given}))
        axes = usual_axes(self.shape[1:], form.are_counts)
        form = form._replace(axes=axes, given=None, units="events" if "T" in axes else form.units)
        train = self.train and replace(self.train, store=Rearranged(self.train.store, "CHW", "HW"))
        test = replace(self.test, store=Rearranged(self.test.store, "CHW", "HW"))
        options = self.options.model_copy(update={"range": form.range})
        return replace(self, train=train, test=test, form=form, options=options)

    def for_standard_order(self) -> "Dataset":
        """This data for a model of spikeproof's own, which takes the standard order whatever the arrays had."""
        if self.options.taken_axes in (None, self.form.axes):
            return self
        axes = f"{self.form.given or self.form.axes}:{self.form.axes}"
        return replace(self, options=self.options.model_copy(update={"axes": axes}))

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


def _on_cpu(indices: Indices) -> Tensor | slice:
    if isinstance(indices, slice):
        return indices
    return indices.cpu() if isinstance(indices, Tensor) else torch.as_tensor(indices, dtype=torch.long)
