"""BPTR, RGA and HART on a user's neurons, from the currents that go in and the spikes that come out.

A library's plain neuron is hooked. Any other has its constants measured, and its currents follow from its membranes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.backward.lending import lend
from spikeproof.adapters.foreign.backward.membranes import Membranes, Response, Unmeasurable
from spikeproof.adapters.foreign.backward.surrogates import Rewiring
from spikeproof.adapters.foreign.detection.layers import FoundLayer, SpikeCall
from spikeproof.adapters.foreign.intercept import unwatched
from spikeproof.adapters.foreign.libraries import current_of, simple_neuron, takes_sequence
from spikeproof.errors import InputError, is_out_of_memory
from spikeproof.nn.gradients import BPTR, HART, GradientRun, SpikeGradient
from spikeproof.nn.modes import frozen
from spikeproof.nn.neuron import LIF
from spikeproof.nn.rates import bptr_gain, rga_gain


class Rates:
    """The rate rules for the spikes that `membranes` maps. Measured constants follow the model's weights."""

    def __init__(self, model: nn.Module, membranes: Membranes) -> None:
        self._model, self._membranes, self._map = model, membranes, membranes.spike_map
        modules = dict(model.named_modules())
        self._neurons = {layer: modules[layer.module] for layer in self._map.layers}
        self._responses: dict[FoundLayer, Response] = {}
        self._versions: list[int] = []

    def require(self, gradient: SpikeGradient) -> None:
        """Refuse a rule that some layer cannot take."""
        if gradient.rule is HART:
            for layer, neuron in self._neurons.items():
                if not (self._is_known(layer) and takes_sequence(neuron)):
                    raise self._refusal(gradient, layer, "it is not one in SpikingJelly's multi-step mode")
        elif not all(map(self._is_known, self._neurons)):
            self._measure(gradient)

    @contextmanager
    def rewiring(self, gradient: SpikeGradient, **way: Any) -> Iterator[Rewiring]:
        """For one forward pass. `way` holds the settings of a `Rewiring`."""
        self.require(gradient)
        with ExitStack() as undo:
            if self._responses:
                yield _ByMembranes(self._responses, self._map, GradientRun(gradient), **way)
                return
            for neuron in self._neurons.values():
                undo.enter_context(neuron.register_forward_hook(_Rate(neuron, gradient), with_kwargs=True))
            yield Rewiring(self._map, None, **way)

    def _is_known(self, layer: FoundLayer) -> bool:
        neuron = self._neurons[layer]
        stairs = any(spike.start for spike in self._map.spikes.values() if spike.layer is layer)
        shared = list(self._neurons.values()).count(neuron) > 1
        return simple_neuron(neuron) is not None and not (stairs or shared)

    def _measure(self, gradient: SpikeGradient) -> None:
        # A leak or a threshold may be learnt.
        versions = [parameter._version for parameter in self._model.parameters()]
        if self._responses and versions == self._versions:
            return
        responses = {}
        for layer in self._neurons:
            try:
                with frozen(self._model):
                    responses[layer] = self._membranes.response(layer)
            except Unmeasurable as reason:
                raise self._refusal(gradient, layer, str(reason)) from None
            except (RuntimeError, IndexError, ValueError) as error:  # What was set was no membrane.
                if is_out_of_memory(error):
                    raise
                raise self._refusal(gradient, layer, "its membrane cannot be set") from error
        self._responses, self._versions = responses, versions

    def _refusal(self, gradient: SpikeGradient, layer: FoundLayer, reason: str) -> InputError:
        return InputError(
            f"The spike gradient {gradient} needs plain leaky neurons, and cannot take {layer.module or 'the model'} "
            f"({type(self._neurons[layer]).__name__}): {reason}. Use a surrogate, pdsg or assg."
        )


def _gain(
    gradient: SpikeGradient, spikes: list[Tensor], currents: list[Tensor], leak: Any, threshold: Any
) -> Tensor:
    if gradient.rule is BPTR:
        return bptr_gain(torch.stack(spikes))
    return rga_gain(torch.stack(currents), leak, threshold)


class _ByMembranes(Rewiring):
    """A step's current is its membrane less what was carried over. So no gradient passes through time."""

    def __init__(self, responses: dict[FoundLayer, Response], *arguments: Any, **way: Any) -> None:
        way["detach_resets"] = True
        super().__init__(*arguments, **way)
        assert self._run is not None
        self._layers = {layer: _MeasuredRate(found, self._run.gradient) for layer, found in responses.items()}

    def _lent(self, spike: SpikeCall, values: Tensor, distance: Tensor) -> Tensor:
        rate, axis = self._layers[spike.layer], spike.axis
        with torch.enable_grad():
            current = axis.restored(rate.current(axis.time_first(values), axis.time_first(distance)), values)
        ((like, height),) = spike.step.edges(distance.detach())
        return lend(values, current, lambda: axis.restored(rate.slope, like) * height)


class _MeasuredRate:
    def __init__(self, response: Response, gradient: SpikeGradient) -> None:
        self._response, self._gradient = response, gradient
        self._carried: Tensor | float = 0.0
        self._currents: list[Tensor] = []
        self._spikes: list[Tensor] = []

    def current(self, step: Tensor, distance: Tensor) -> Tensor:
        membrane, fired = self._response.membrane(distance), self._response.fired(step)
        current, self._carried = membrane - self._carried, self._response.carried(membrane, fired)
        self._currents.append(current.detach())
        self._spikes.append(fired.to(current.dtype))
        return current

    @cached_property
    def slope(self) -> Tensor:
        known = self._response
        gain = _gain(self._gradient, self._spikes, self._currents, known.leak, known.threshold)
        return gain * known.scale.sign()


class _Rate:
    def __init__(self, neuron: Any, gradient: SpikeGradient) -> None:
        self.gradient, self.whole = gradient, takes_sequence(neuron)
        known = simple_neuron(neuron)
        assert known is not None
        self.leak, self.threshold, self.gain = known.leak, known.threshold, known.gain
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
        return _gain(self.gradient, self.spikes, self.currents, self.leak, self.threshold)

    def _our_neuron(self, neuron: Any) -> LIF:
        tau = None if self.leak == 1 else 1 / (1 - float(self.leak))
        return LIF(
            tau, float(self.threshold), "soft" if neuron.v_reset is None else "hard", surrogate=self.gradient
        )
