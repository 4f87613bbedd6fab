"""BPTR, RGA and HART on a library's neurons, from the currents that go in and the spikes that come out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.backward.lending import lend
from spikeproof.adapters.foreign.detection.layers import SpikeMap
from spikeproof.adapters.foreign.intercept import unwatched
from spikeproof.adapters.foreign.libraries import constants_of, current_of, takes_sequence
from spikeproof.errors import InputError
from spikeproof.nn.gradients import BPTR, HART, SpikeGradient
from spikeproof.nn.neuron import LIF
from spikeproof.nn.rates import bptr_gain, rga_gain


def rate_neurons(model: nn.Module, spike_map: SpikeMap, gradient: SpikeGradient) -> list[nn.Module]:
    """One neuron module for each spiking layer, or a refusal."""
    modules = dict(model.named_modules())
    neurons = [modules[layer.module] for layer in spike_map.layers]
    stairs = {spike.layer for spike in spike_map.spikes.values() if spike.start}
    for layer, neuron in zip(spike_map.layers, neurons, strict=True):
        if constants_of(neuron) is None or neurons.count(neuron) > 1 or layer in stairs:
            fault = "a known leak and threshold (SpikingJelly's IF, LIF and PLIF, snnTorch's Leaky, Norse's LIFBoxCell)"
        elif gradient.rule is HART and not takes_sequence(neuron):
            fault = "all its steps in one call (SpikingJelly's multi-step mode)"
        else:
            continue
        raise InputError(
            f"The spike gradient {gradient} needs each spiking layer to be a module of its own with {fault}, and "
            f"{layer.module or 'the model'} ({type(neuron).__name__}) is not. Use a surrogate, pdsg or assg."
        )
    return neurons


@contextmanager
def rate_gradients(neurons: list[nn.Module], gradient: SpikeGradient) -> Iterator[None]:
    """Give each neuron the rule's gradient, for one forward pass."""
    with ExitStack() as undo:
        for neuron in neurons:
            undo.enter_context(neuron.register_forward_hook(_Rate(neuron, gradient), with_kwargs=True))
        yield


class _Rate:
    def __init__(self, neuron: Any, gradient: SpikeGradient) -> None:
        self.gradient, self.whole = gradient, takes_sequence(neuron)
        known = constants_of(neuron)
        assert known is not None
        self.leak, self.threshold, self.gain = known
        self.currents: list[Tensor] = []
        self.spikes: list[Tensor] = []

    def __call__(self, neuron: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        spikes, *rest = output if isinstance(output, tuple) else (output,)
        with unwatched():
            given = current_of(neuron, args, kwargs)
            assert given is not None
            currents = given * self.gain
            if self.gradient.rule is HART:
                spikes = lend(spikes, self._our_neuron(neuron)(currents))
            else:
                self.currents += currents.detach() if self.whole else [currents.detach()]
                self.spikes += spikes.detach() if self.whole else [spikes.detach()]
                # The slope needs every step, and the backward pass comes after the last.
                spikes = lend(spikes, currents, lambda: self.slope)
        return (spikes, *rest) if isinstance(output, tuple) else spikes

    @cached_property
    def slope(self) -> Tensor:
        if self.gradient.rule is BPTR:
            return bptr_gain(torch.stack(self.spikes))
        return rga_gain(torch.stack(self.currents), self.leak, self.threshold)

    def _our_neuron(self, neuron: Any) -> LIF:
        tau = None if self.leak == 1 else 1 / (1 - float(self.leak))
        return LIF(
            tau, float(self.threshold), "soft" if neuron.v_reset is None else "hard", surrogate=self.gradient
        )
