"""The rule for neurons in training: differentiable, with one kind of interval, and fused where it can be."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spikeproof.graph import layers
from spikeproof.graph.bounds import neurons, steady
from spikeproof.graph.bounds.arithmetic import EXACT
from spikeproof.graph.bounds.interval import Interval, repeated
from spikeproof.graph.bounds.rules import added_to, bound
from spikeproof.nn.backend import kernel_takes
from spikeproof.nn.kernels import counts
from spikeproof.nn.rates import with_gradient_of
from spikeproof.nn.step import Neuron, Number, heaviside, is_number, spike_train
from spikeproof.nn.surrogates import Slope, rectangle, spike


@dataclass(frozen=True, eq=False)
class Firing:
    """One layer of neurons, and what is needed of it."""

    neuron: Neuron
    steps: int
    timed: bool  # Whether a later layer depends on when its spikes come, and not only on their number.
    last: bool  # Whether its spikes are the logits.
    sharp: bool = False  # Whether its rate is 0 below the middle of its onset, and 1 from there on.

    def in_time(self, x: Interval, norm: layers.BatchNorm | None) -> Interval:
        """Bounds on the counts, or on single steps if the neuron loses charge and its timing matters."""
        neuron, steps, span = self._simplest(x), self.steps, (0.0, float(self.neuron.most_spikes))
        counting = neurons.counts_spikes(neuron)
        joined = not counting and (self.timed or not neurons.counts_rise(neuron))
        x = x if counting and not neuron.synapse else x.per_step()
        if x.centre.is_cpu and _fuses(neuron, x) and (fields := _fields(neuron)):
            gain = neuron.gain * (neuron.synapse.gain if neuron.synapse else 1.0)
            fields |= {"steps": steps, "joined": joined, "summed": x.cumulative and len(x.centre) > 1}
            unit = gain / neuron.threshold, neuron.drift / neuron.threshold
            return Interval(*_fused(x, norm, *unit, neuron.leak, fields), not joined, span)
        added = added_to(layers.Fire(neuron, steps), EXACT, bound(norm, EXACT, x) if norm else x)
        width = torch.as_tensor(neuron.threshold).detach().abs()
        box = Slope(rectangle, width.where(width > 0, 1.0))

        def fire(distance: Tensor) -> Tensor:
            return spike(distance, box)

        if counting:
            return neurons.spike_bounds(added, neuron, steps, fire, counts_only=True)
        added = added.over(steps)
        found = (
            neurons.membrane_bounds(added, neuron, fire)[0]
            if joined
            else neurons.counts_of_two_runs(added, neuron, fire)
        )
        return Interval(found.centre, found.radius, found.cumulative, span)

    def on_rates(self, x: Interval, norm: layers.BatchNorm | None) -> Interval:
        """Bounds on the share of steps at which it fires under the constant x, with the gradient of a ramp.

        The ramp of an output goes on past the band on the side of a wrong answer, which it could else never leave.
        """
        neuron, steps, most = self._simplest(x), self.steps, float(self.neuron.most_spikes)
        first, last = (steady.onset if self.sharp else steady.band)(neuron, steps, x.centre)
        beyond = math.inf if self.last else 0.0
        alike = all(tensor.numel() == 1 for tensor in steady.tensors_of(neuron))
        on_cpu = x.centre.is_cpu and alike and (most == 1 or not (neuron.synapse or neuron.hard_reset))
        if (on_cpu or (most == 1 and not steady.tensors_of(neuron))) and _fuses(neuron, x):
            edges = torch.tensor([0.5]) if self.sharp else steady.edges(neuron, steps)
            fields = {
                "steps": 1,
                "edges": edges,
                "most": most,
                "below": beyond,
                "above": beyond,
            }
            return Interval(*_fused(x, norm, 1 / (last - first), -first / (last - first), 1.0, fields))
        x, ends = bound(norm, EXACT, x) if norm else x, []
        for end, ramp in ((x.lower, (-beyond, most)), (x.upper, (0, most + beyond))):
            share = (end - first) / (last - first)
            with torch.no_grad():
                rate = (
                    heaviside(share - 0.5)
                    if self.sharp
                    else spike_train(repeated(end, steps), neuron).mean(0, True)
                )
            ends.append(with_gradient_of(rate, torch.nn.functional.hardtanh(share, *ramp)))
        return Interval.between(ends[0], ends[1])

    def _simplest(self, x: Interval) -> Neuron:
        """With plain numbers for tensors that are neither learnt nor differ by neuron, where reading them is free."""

        def plain(tensor: Tensor) -> Number:
            return float(tensor) if tensor.numel() == 1 and not tensor.requires_grad else tensor

        return tree_map_only(Tensor, plain, self.neuron) if x.centre.is_cpu else self.neuron


def _fuses(neuron: Neuron, x: Interval) -> bool:
    """The kernel takes one number for each channel."""
    channel = (x.centre.shape[2], *[1] * (x.centre.ndim - 3))
    shapes = (tensor.shape for tensor in steady.tensors_of(neuron))
    by_channel = torch.broadcast_shapes(channel, *shapes) == channel
    return by_channel and kernel_takes(x.centre) and x.centre.dtype == torch.float32


def _fields(neuron: Neuron) -> dict[str, Any] | None:
    """The neuron as the kernel takes it, in units of its threshold, if it can."""
    synapse, usual_reset = neuron.synapse, neuron.reset_value is None
    starts_at_zero = is_number(neuron.initial, 0)
    if neuron.hard_reset:
        usual_reset = is_number(neuron.reset, 0) and neuron.timing == "at once" and neuron.most_spikes == 1
    if (
        not usual_reset
        or neuron.timing == "withheld"
        or neuron.floor is not None
        or neuron.integer
        or not torch.as_tensor(neuron.threshold).gt(0).all()
        or (not starts_at_zero and isinstance(neuron.initial / neuron.threshold, Tensor))
        or (synapse and isinstance(synapse.leak, Tensor))
        or (synapse and not all(is_number(n, 0) for n in (synapse.drift, synapse.initial, neuron.drift)))
    ):
        return None
    return {
        "initial": 0.0 if starts_at_zero else neuron.initial / neuron.threshold,
        "most": float(neuron.most_spikes),
        "hard": neuron.hard_reset,
        "late": neuron.timing == "late",
        "synapse": synapse.leak if synapse else 0.0,
    }


def _fused(
    x: Interval,
    norm: layers.BatchNorm | None,
    gain: Number,
    drift: Number,
    leak: Number,
    fields: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    zeros = x.centre.new_zeros(x.centre.shape[2])
    gain, drift, leak = (
        zeros + (n.flatten().to(zeros) if isinstance(n, Tensor) else n) for n in (gain, drift, leak)
    )
    if norm:
        scale, shift = norm.scale_and_shift()
        gain, drift = gain * scale, gain * shift + drift
    return counts.bound_spikes(x.centre, x.radius, gain, drift, leak, **fields)
