"""Firing rates, dead and saturated neurons, and where membranes lie around the threshold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from spikeproof.diagnostics.observing import BINS, as_histogram, bin_counts, names_of
from spikeproof.nn.modes import hooked
from spikeproof.nn.neuron import LIF
from spikeproof.records.diagnosis import Firing

# In units of the threshold.
DISTANCE_RANGE = (-5.0, 3.0)
NEAR = 0.5


class _Tally:
    def __init__(self) -> None:
        self.samples, self.near = 0, 0
        self.fired = torch.zeros((), dtype=torch.long)  # Grows to [T, neurons].
        self.distances = torch.zeros(BINS, dtype=torch.long)

    def add_spikes(self, spikes: Tensor) -> None:
        """spikes: [T, N, neurons], boolean."""
        self.samples += spikes.shape[1]
        self.fired = self.fired + spikes.sum(1).cpu()

    def add_distances(self, distances: Tensor) -> None:
        self.near += int((distances.abs() < NEAR).sum())
        self.distances += bin_counts(distances, *DISTANCE_RANGE)

    def record(self, name: str, foreign: bool = False) -> Firing:
        rates, seen = self.fired.double() / self.samples, int(self.distances.sum())
        return Firing(
            layer=name,
            neurons=rates.shape[1],
            rate=float(rates.mean()),
            rates=rates.mean(1).tolist(),
            dead=float((rates == 0).all(0).double().mean()),
            saturated=float((rates == 1).all(0).double().mean()),
            near_threshold=self.near / seen if seen else None,
            distances=as_histogram(self.distances, *DISTANCE_RANGE) if seen else None,
            foreign=foreign,
        )


@torch.no_grad()
def measure_firing(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    forward: Callable[[Tensor], object] | None = None,
) -> list[Firing]:
    """For each layer of our neurons or, if there is none, of ReLUs. A layer that runs twice counts as two.

    `forward` runs a model that a plain call would not.
    """
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    calls: Counter[str] = Counter()
    names = names_of(model, LIF) or names_of(model, nn.ReLU | nn.Hardtanh)

    def count(layer: nn.Module, inputs: tuple, output: Tensor) -> None:
        calls[name := names[layer]] += 1
        name = name if calls[name] == 1 else f"{name} (call {calls[name]})"
        if isinstance(layer, LIF):
            trace = layer.trace(inputs[0])
            tallies[name].add_spikes(trace.spikes.reshape(len(output), len(x), -1) > 0)
            tallies[name].add_distances(trace.distances / layer.threshold)
        elif len(x) in output.shape[:2]:
            tallies[name].add_spikes(output.reshape(1, len(x), -1) > 0)

    with hooked(names, after=count):
        for x, _ in batches:
            calls.clear()
            (forward or model)(x)
    return [tally.record(name) for name, tally in tallies.items()]


def foreign_firing(batches: Iterable[Mapping[str, Tensor]]) -> list[Firing]:
    """Each batch says for each layer which neurons fired, as [T, N, neurons]."""
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for batch in batches:
        for name, spikes in batch.items():
            tallies[name].add_spikes(spikes)
    return [tally.record(name, foreign=True) for name, tally in tallies.items()]
