"""What the audit's search can use of a model's inside.

Four things help where the logits and their gradient in the input say too little:

- An encoder that turns each entry alone into spikes. The search then chooses among the spike trains in reach.
- A small first layer of neurons under a steady current, whose spike trains a solver can choose.
- The last layer's currents, where the logits are counts and so stay flat until a spike comes or goes.
- A random emphasis on hidden neurons, which sends runs from one place after different sets of them.

All of it only guides the search. No score rests on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.attacks.taps import Tap, by_sample, tapping

# Work is counted in multiplications. These are the prices of a neuron's step and of an entry's bookkeeping.
NEURON_WORK, ENTRY_WORK = 32, 100
# A model whose weights cannot be watched is taken to use each of its numbers, and each entry, this often.
UNSEEN_USES = 256
NUDGE, MOSTLY = 1e-4, 0.95
LEAST_CORRELATION = 0.5
MOST_DRIVEN, MOST_ENTRIES, MOST_RATES = 128, 256, 64

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Encoder:
    """The first layer's inputs for one sample are [..., entries, `after`], over its `calls` uses."""

    calls: int
    after: int


@dataclass(frozen=True)
class Counts:
    """Logits that move in steps of `quantum`. The currents of `layer`, times `scale`, move as far as they do."""

    quantum: float
    layer: int | None = None
    scale: float = 0.0
    span: float = 0.0  # Of the logits.


@dataclass(frozen=True)
class Interior:
    work: float  # Of one forward pass of one sample.
    # For each layer that could be followed, the `outer` of its inputs and of its currents.
    layouts: tuple[tuple[int, int] | None, ...] = ()
    encoder: Encoder | None = None
    counts: Counts | None = None
    driven: int = (
        0  # The first layer's neurons, if they are few, get a steady current and feed the second layer.
    )

    def inputs(self, taps: list[Tap], samples: int, layer: int = 0) -> Tensor:
        """[samples, ...]: all that the layer took."""
        layout = self.layouts[layer]
        assert layout
        return torch.cat([by_sample(tap.inputs, samples, layout[0]) for tap in taps if tap.layer == layer], 1)

    def currents(self, taps: list[Tap], layer: int, logits: Tensor) -> Tensor:
        """[N, K]: the layer's mean currents over the steps, and over the neurons that stand for one class."""
        layout, (samples, classes) = self.layouts[layer], logits.shape
        assert layout
        used = [tap for tap in taps if tap.layer == layer]
        steps = torch.cat([by_sample(tap.currents, samples, layout[1]) for tap in used], 1)
        return steps.view(samples, -1, classes, used[0].neurons // classes).float().mean((1, 3))


@torch.no_grad()
def look_inside(forward: Forward, x: Tensor, numbers: int, continuous: bool, steady: bool) -> Interior:
    """x holds a few clean inputs, and the model has that many `numbers` in its weights and buffers.

    `continuous` says that attacks may give an entry any value, and `steady` that the model has no noise.
    """
    x = x[torch.arange(max(len(x), 3)) % len(x)]
    logits, taps = _tapped(forward, x)
    found = Interior(_work(taps, x, numbers), _layouts(taps, _tapped(forward, x[:2])[1], len(x)))
    if not steady:
        return found
    encoder = _find_encoder(forward, x, found) if continuous and found.layouts and found.layouts[0] else None
    counts = _find_counts(logits, taps, found)
    # Behind counts the solver's prices are too rough to be worth its time. Equal rows count once.
    rough = len(logits.unique()) <= len({tuple(row) for row in logits.tolist()}) * logits.shape[1] / 2
    driven = _find_driven(x, taps, found) if continuous and not rough else 0
    return replace(found, encoder=encoder, counts=counts, driven=driven)


@torch.no_grad()
def work_of(forward: Forward, x: Tensor, numbers: int) -> float:
    """Only the `work`, for a model that cannot be run at another batch size than that of `x`."""
    return _work(_tapped(forward, x)[1], x, numbers)


def _work(taps: list[Tap], x: Tensor, numbers: int) -> float:
    seen = sum(tap.currents.numel() * (tap.fan_in + NEURON_WORK) for tap in taps) / len(x)
    entries = x[0].numel()
    return (max(seen, numbers) if taps else UNSEEN_USES * (numbers + entries)) + ENTRY_WORK * entries


def _tapped(forward: Forward, x: Tensor) -> tuple[Tensor, list[Tap]]:
    with tapping() as taps:
        logits = forward(x).float()
    return logits, taps


def _layouts(taps: list[Tap], of_two: list[Tap], samples: int) -> tuple[tuple[int, int] | None, ...]:
    """Where the samples lie in each layer's tensors, found by the first two of them coming out alike alone."""

    def outer(pairs: list[tuple[Tensor, Tensor]]) -> int | None:
        if any(whole.numel() * 2 != two.numel() * samples for whole, two in pairs):
            return None
        shape = pairs[0][0].shape
        merged = [
            shape[: axis + 1].numel() // samples for axis in range(len(shape)) if shape[axis] % samples == 0
        ]
        before = [shape[:axis].numel() for axis in range(len(shape)) if shape[axis] % samples == 0]

        def agreement(outer: int) -> float:
            if any(two.numel() % (2 * outer) for _, two in pairs):
                return 0.0
            alike = [
                by_sample(a, samples, outer)[:2].isclose(by_sample(b, 2, outer), atol=1e-4) for a, b in pairs
            ]
            return float(torch.cat(alike, 1).float().mean())

        best = max([*before, *merged], key=agreement, default=None)
        return best if best and agreement(best) > MOSTLY else None

    if [tap.layer for tap in taps] != [tap.layer for tap in of_two]:
        return ()
    layouts = []
    for layer in dict.fromkeys(tap.layer for tap in taps):
        used = [pair for pair in zip(taps, of_two, strict=True) if pair[0].layer == layer]
        inputs = outer([(whole.inputs, two.inputs) for whole, two in used])
        currents = outer([(whole.currents, two.currents) for whole, two in used])
        layouts.append((inputs, currents) if inputs and currents else None)
    return tuple(layouts)


def _find_encoder(forward: Forward, x: Tensor, found: Interior) -> Encoder | None:
    """An encoder gives each entry several values of its own, which differ and stay flat under a nudge."""
    other, entries = x.roll(1, 0), x[0].numel()
    here = x.lerp(other, 0.37)
    logits, taps = _tapped(forward, here)
    codes = found.inputs(taps, len(x))
    if codes.shape[1] % entries or codes.shape[1] == entries:
        return None
    first = [tap.inputs for tap in taps if not tap.layer]
    with tapping(given=first):
        if not forward(other).float().allclose(logits):  # The input also gets past the encoder.
            return None
    chosen = (torch.rand(x.shape, generator=seeds.generator("encoder")) < 0.5).to(x.device)
    nudged, moved = (
        found.inputs(_tapped(forward, inputs)[1], len(x)) != codes
        for inputs in (here.lerp(other, NUDGE), torch.where(chosen, other, here))
    )
    per_entry = codes.shape[1] // entries
    for after in (size for size in range(1, per_entry + 1) if per_entry % size == 0):
        train, slipped, changed = (by_entry(each, entries, after) for each in (codes, nudged, moved))
        alone = changed.any() and not changed[~chosen.flatten(1)].any()
        if alone and slipped.sum() < (1 - MOSTLY) * changed.sum() and (train != train[..., :1]).any():
            return Encoder(len(first), after)
    return None


def _find_driven(x: Tensor, taps: list[Tap], found: Interior) -> int:
    if len(found.layouts) < 2 or not (layout := found.layouts[0]) or not found.layouts[1]:
        return 0
    neurons, second = taps[0].neurons, next(tap for tap in taps if tap.layer == 1)
    if neurons > MOST_DRIVEN or x[0].numel() > MOST_ENTRIES or second.inputs.shape[-1] != neurons:
        return 0
    currents = torch.cat([by_sample(tap.currents, len(x), layout[1]) for tap in taps if not tap.layer], 1)
    steps = currents.view(len(x), -1, neurons)
    return (
        neurons
        if steps.allclose(steps[:, :1], atol=1e-5) and len(second.inputs.unique()) <= MOST_RATES
        else 0
    )


def by_entry(codes: Tensor, entries: int, after: int) -> Tensor:
    """[N, ...] -> [N, entries, values of each]."""
    return codes.view(len(codes), -1, entries, after).transpose(1, 2).flatten(2)


def _find_counts(logits: Tensor, taps: list[Tap], found: Interior) -> Counts | None:
    values = logits.unique()
    if not 1 < len(values) <= logits.numel() / 2 or not values.isfinite().all():
        return None
    counts, last = Counts(float(values.diff().median())), max(taps, key=lambda tap: tap.layer, default=None)
    if last is None or not found.layouts or not found.layouts[last.layer] or last.neurons % logits.shape[1]:
        return counts
    currents = found.currents(taps, last.layer, logits)
    if not torch.stack([currents.flatten(), logits.flatten()]).corrcoef()[0, 1] > LEAST_CORRELATION:
        return counts
    return Counts(
        counts.quantum, last.layer, float(logits.std() / currents.std()), float(values[-1] - values[0])
    )
