"""The samples of a PyTorch `Dataset` or `DataLoader`, as their user's own loop would get them, each once."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from spikeproof.errors import InputError
from spikeproof.hashing import digest

ITEM_KEYS = (
    ("x", "image", "img", "events", "pixel_values"),
    ("y", "label", "labels", "fine_label", "target"),
)
MOST_INDEXED, MOST_STREAMED = 5_000_000, 100_000
# A stream is left once it has given this many times the samples that are wanted, if its classes come mixed.
SURPLUS = 20
# A sampler that repeats has met nearly every sample after this many draws for each.
DRAWS_PER_SAMPLE = 20

Sample = tuple[Any, Any]


def inner(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


def collates(source: Any) -> bool:
    """Whether code of the user's gets whole batches, which it may pad or scale."""
    return isinstance(source, DataLoader) and (
        _has_own_loop(source) or source.collate_fn is not default_collate
    )


def samples_of(source: Any, wanted: int | None = None) -> Iterator[Sample]:
    """Each (input, label). Of a stream that may not end, `wanted` samples are to be chosen."""
    dataset = inner(source)
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if is_indexed and len(dataset) > MOST_INDEXED:
        raise InputError(f"The data set has {len(dataset):,} samples, and the limit is {MOST_INDEXED:,}.")
    samples: Iterator[Sample]
    if not isinstance(source, DataLoader):
        samples = map(
            _pair,
            (dataset[index] for index in _once(dataset, range(len(dataset)))) if is_indexed else dataset,
        )
    elif _has_own_loop(source):
        samples = _iterated(source, is_indexed)
    else:
        samples = _loaded(source, is_indexed)
    if is_indexed and not _has_own_loop(source):
        return samples
    length = len(dataset) if hasattr(dataset, "__len__") else 0
    return _within_limits(samples, max(length, MOST_STREAMED), None if length else wanted)


def _has_own_loop(source: Any) -> bool:
    return isinstance(source, DataLoader) and type(source).__iter__ is not DataLoader.__iter__


def _loaded(loader: DataLoader, is_indexed: bool) -> Iterator[Sample]:
    """What the loader's sampler and collate function give, without its workers, its shuffling or its `drop_last`."""
    dataset: Any = loader.dataset
    batches = _Batches()
    if loader.batch_sampler is None:  # The data set or the sampler may make the batches.
        places = _chosen(loader.sampler, len(dataset)) if is_indexed else ()
        for item in (dataset[place] for place in places) if is_indexed else dataset:
            yield from batches.apart(loader.collate_fn(item), may_be_one=True)
        return
    for items in _grouped(loader, is_indexed):
        if loader.collate_fn is default_collate:
            yield from map(_pair, items)
            continue
        if len(batches.axes) > 1:
            with suppress(
                Exception
            ):  # Another size shows which axis is the batch's, if the function takes it.
                list(batches.apart(loader.collate_fn(items + items[:1])))
        yield from batches.apart(loader.collate_fn(items))


def _grouped(loader: DataLoader, is_indexed: bool) -> Iterator[list[Any]]:
    dataset: Any = loader.dataset
    if not is_indexed:
        stream = iter(dataset)
        while items := list(islice(stream, loader.batch_size)):
            yield items
        return
    if loader.batch_size is None:
        groups = _own_groups(loader.batch_sampler or (), len(dataset), loader.collate_fn is default_collate)
    else:
        places = _once(dataset, _chosen(loader.sampler, len(dataset)))
        groups = [
            places[start : start + loader.batch_size] for start in range(0, len(places), loader.batch_size)
        ]
    for group in groups:
        fetch = getattr(dataset, "__getitems__", None)
        yield fetch(group) if fetch else [dataset[place] for place in group]


def _once(dataset: Any, places: Iterable[Any]) -> list[Any]:
    """`places` without those at which a `Subset` or a `ConcatDataset` repeats a sample."""

    def origin(part: Any, place: Any) -> tuple[int, Any]:
        if type(part) is Subset:
            return origin(part.dataset, int(part.indices[place]))
        if type(part) is ConcatDataset:
            number = bisect_right(part.cumulative_sizes, place)
            return origin(part.datasets[number], place - [0, *part.cumulative_sizes][number])
        return id(part), place

    first: dict[tuple[int, Any], Any] = {}
    for place in places:
        first.setdefault(origin(dataset, place), place)
    return list(first.values())


def _own_groups(batch_sampler: Iterable[Any], count: int, may_regroup: bool) -> list[list[Any]]:
    met: set[int] = set()
    groups = []
    for group in islice(batch_sampler, DRAWS_PER_SAMPLE * count):
        groups.append([place for place in dict.fromkeys(map(int, group)) if place not in met])
        met.update(groups[-1])
        if len(met) == count:
            break
    return [[place] for place in sorted(met)] if may_regroup else sorted(filter(None, groups), key=min)


def _chosen(sampler: Iterable[Any], count: int) -> list[Any]:
    """The places that a sampler picks, in order and each once. Those of a sampler of whole batches are lists."""
    # Drawing the order would advance a generator of the user's.
    if type(sampler) is SequentialSampler or (
        isinstance(sampler, RandomSampler) and not sampler.replacement and len(sampler) == count
    ):
        return list(range(len(sampler)))
    with _generator_kept(sampler):
        drawn = list(islice(sampler, DRAWS_PER_SAMPLE * count))
    if drawn and np.ndim(drawn[0]):
        return _own_groups(drawn, count, may_regroup=False)
    return sorted({place.item() if hasattr(place, "item") else place for place in drawn})


def _iterated(loader: DataLoader, is_indexed: bool) -> Iterator[Sample]:
    """A loop of the user's can only be run. If it gives more samples than there are, or its sampler repeats, equal
    samples count once.
    """
    batches, met, count = _Batches(), set[str](), len(loader.dataset) if is_indexed else 0  # type: ignore[arg-type]
    with _generator_kept(loader), _generator_kept(loader.sampler):
        drawn = list(islice(loader.sampler, count + 1)) if is_indexed else []
    repeats = len({str(place) for place in drawn}) < len(drawn)
    with _generator_kept(loader), _generator_kept(loader.sampler):
        samples = chain.from_iterable(batches.apart(batch, loader.batch_sampler is None) for batch in loader)
        for number, (x, y) in enumerate(islice(samples, DRAWS_PER_SAMPLE * count or None)):
            key = digest(x, y) if is_indexed else ""
            if not (is_indexed and key in met and (repeats or number >= count)):
                yield x, y
            met.add(key)


def _generator_kept(owner: Any) -> ExitStack:
    stack = ExitStack()
    if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
    return stack


class _Batches:
    """Takes batches apart. Their samples lie along the first axis, or along the second if time comes first."""

    def __init__(self) -> None:
        self.axes, self._are_batches = {0, 1}, False

    def apart(self, batch: Any, may_be_one: bool = False) -> Iterator[Sample]:
        if isinstance(batch, list | tuple) and batch and all(map(_is_sample, batch)):
            yield from map(_pair, batch)
            return
        x, y = _pair(batch)
        if may_be_one and not (self._are_batches or _are_labels(y)):
            yield x, y
            return
        self._are_batches = True
        count = len(y) if hasattr(y, "__len__") and not _is_label(y) else 0
        if count and isinstance(x, list | tuple) and len(x) == count:
            yield from zip(x, y, strict=True)
            return
        shape = list(getattr(x, "shape", ()))
        self.axes &= {axis for axis, size in enumerate(shape) if size == count}
        if not self.axes:
            found = f"of shape {shape}" if shape else f"in a {type(x).__name__}"
            raise InputError(
                f"The loader gives inputs {found} with {count} label(s). Expected one for each sample, with the "
                "samples along the first or the second axis of one tensor."
            )
        if len(self.axes) > 1 and count > 1:
            raise InputError(
                f"The loader gives {count} samples the shape {shape}, so either of two axes may be theirs. Give it "
                "another batch size."
            )
        yield from zip(x.swapaxes(0, min(self.axes)), y, strict=True)


def _is_sample(item: Any) -> bool:
    """As opposed to the inputs or the labels of a batch."""
    with suppress(InputError):
        x, y = _pair(item)
        return not _is_label(x) and _is_label(y)
    return False


def _is_label(y: Any) -> bool:
    return isinstance(y, int | float | str) or getattr(y, "ndim", None) == 0


def _are_labels(y: Any) -> bool:
    """Those of several samples, and no one-hot row."""
    if _is_label(y) or len(y) < 2:
        return False
    return not (
        isinstance(y, torch.Tensor) and y.ndim == 1 and y.is_floating_point() and y.sum() == y.max() == 1
    )


def _pair(item: Any) -> Sample:
    if isinstance(item, Mapping):
        item = [item[key] for keys in ITEM_KEYS for key in [key for key in keys if key in item][:1]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError("The data set's items must be (input, label), or mappings with the keys x and y.")
    return item[0], item[1]


def _within_limits(samples: Iterator[Sample], most: int, wanted: int | None) -> Iterator[Sample]:
    labels, enough = list[str](), SURPLUS * (wanted or most)
    for x, y in samples:
        if len(labels) == enough:
            # A stream that is sorted by class must be read to its end.
            early, late = set(labels[: enough // 2]), set(labels[enough // 2 :])
            if len(early) > 1 and early == late:
                return
            enough *= 2
        if len(labels) == most:
            raise InputError(
                f"The data set has not ended after {most:,} samples. If it is that long, give it a __len__. "
                "Otherwise give a part of it."
            )
        labels.append(str(y.tolist() if hasattr(y, "tolist") else y))
        yield x, y
