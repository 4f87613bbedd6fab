"""Turning references to samples into arrays, a chunk at a time, with each fault traced to its sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import tee
from typing import Any

import numpy as np

from spikeproof.data.formats.limits import damaged
from spikeproof.data.storage.workers import Crash, ordered_map
from spikeproof.errors import InputError

Decoder = Callable[[Any], np.ndarray]
Decoded = np.ndarray | InputError


def decode_chunks(decoder: Decoder, chunks: Iterable[Sequence[Any]], workers: int) -> Iterator[list[Decoded]]:
    """For each chunk, each sample's array or its fault. `decoder` must come from a module without PyTorch."""
    task = partial(_decode_chunk, decoder)
    sent, expected = tee(chunks)
    for result, chunk in zip(ordered_map(task, sent, workers), expected, strict=True):
        if not isinstance(result, Crash):
            yield result
            continue
        singles = ordered_map(task, [[sample] for sample in chunk], workers=1)
        yield [
            damaged(sample, f"its decoder died with status {one.status}")
            if isinstance(one, Crash)
            else one[0]
            for sample, one in zip(chunk, singles, strict=True)
        ]


def in_chunks(samples: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (samples[start : start + size] for start in range(0, len(samples), size))


def spread(samples: Sequence[Any], count: int) -> Sequence[Any]:
    """At most `count` of `samples`, evenly spaced."""
    return samples[:: -(-len(samples) // count)]


def with_skip_advice(fault: InputError) -> InputError:
    return InputError(f"{fault} To leave such files out, use --set dataset.skip_bad=true.")


def _decode_chunk(decoder: Decoder, chunk: Sequence[Any]) -> list[Decoded]:
    results: list[Decoded] = []
    for sample in chunk:
        try:
            results.append(decoder(sample))
        except InputError as fault:
            results.append(InputError(str(fault)))  # Without the traceback, which holds the file's content.
    return results
