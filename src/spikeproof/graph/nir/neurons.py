"""NIR's neuron nodes as layers. Each takes [T, N, ...] and a state, and gives [T, N, ...] and the next state."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spikeproof.graph.nir.readings import Equations, Filter, Values
from spikeproof.nn import rates
from spikeproof.nn.gradients import BPTR, HART, RGA, GradientRun, SpikingLayer
from spikeproof.nn.step import Neuron, NeuronState, NeuronStep, neuron_step
from spikeproof.nn.surrogates import spike


class Integrator(nn.Module):
    """A `Filter` in time: a synapse, or a membrane that never fires."""

    leak: Tensor
    gain: Tensor
    drift: Tensor
    start: Tensor

    def __init__(self, equation: Filter) -> None:
        super().__init__()
        for name, values in vars(equation).items():
            self.register_buffer(name, _compact(values))

    def drive(self, x: Tensor) -> Tensor:
        """What each step adds to the leaked value."""
        return self.gain * x + self.drift

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        value, values = self.start if state is None else state, []
        for added in self.drive(x).unbind():
            value = self.leak * value + added
            values.append(value)
        return torch.stack(values), value


class Unfired(nn.Module):
    """I, LI or CubaLI, which put out their membrane."""

    def __init__(self, equations: Equations) -> None:
        super().__init__()
        self.synapse = Integrator(equations.synapse) if equations.synapse else None
        self.membrane = Integrator(equations.membrane)

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        current, membrane = state or (None, None)
        if self.synapse:
            x, current = self.synapse(x, current)
        x, membrane = self.membrane(x, membrane)
        return x, (current, membrane)


class Neurons(SpikingLayer):
    """IF, LIF, CubaLIF or Threshold.

    The spike's gradient sees the distance to the threshold as a share of the way from the reset to the
    threshold, so that a width means the same whether the file counts in volts or in integers.
    """

    threshold: Tensor
    reset: Tensor | None
    floor: Tensor | None
    span: Tensor

    def __init__(self, equations: Equations) -> None:
        super().__init__("triangle:1")
        firing = equations.firing
        assert firing
        self.synapse = Integrator(equations.synapse) if equations.synapse else None
        self.membrane = Integrator(equations.membrane)
        self.rule, self.detach_reset = firing.rule, False
        span = np.abs(firing.threshold - (0.0 if firing.reset is None else firing.reset))
        self.register_buffer("span", _compact(np.where(span > 0, span, 1.0)))
        for name in ("threshold", "reset", "floor"):
            values = getattr(firing, name)
            self.register_buffer(name, None if values is None else _compact(values))

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        current, carried = state or (None, self.membrane.start)
        if self.synapse:
            x, current = self.synapse(x, current)
        x, rule = self.membrane.drive(x), self.gradient.rule
        if rule is HART:
            x = rates.averaging_gradient(x)
        by_gain = rule in (BPTR, RGA)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not by_gain):
            spikes, carried = self._integrate(x, carried)
        if by_gain:
            shares = x / self.span
            fired = rates.bptr_gain(spikes).clamp(max=1)
            gain = fired if rule is BPTR else rates.rga_gain(shares, self.membrane.leak, 1.0)
            spikes = rates.with_gradient_of(spikes, shares * gain)
        return spikes, (current, carried)

    def step(self, carried: Tensor, current: Tensor, **firing: Any) -> NeuronStep:
        neuron = Neuron(self.membrane.leak, self.threshold, self.reset is not None)
        return neuron_step(neuron, NeuronState(carried), current, **firing)

    def _integrate(self, currents: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        fire, spikes = partial(self._fire, self.gradient_run()), []
        for current in currents.unbind():
            step = self.step(carried, current, fire=fire, detach_reset=self.detach_reset)
            carried = step.state.carried
            if self.reset is not None:
                carried = carried + self.reset * (step.spikes.detach() if self.detach_reset else step.spikes)
            if self.floor is not None:
                carried = torch.maximum(carried, self.floor)
            if self.gradient.rate_based:
                carried = carried.detach()
            spikes.append(step.spikes)
        return torch.stack(spikes), carried

    def _fire(self, run: GradientRun, distance: Tensor) -> Tensor:
        shares = distance / self.span
        if self.rule == "multiples":
            spikes = (shares.floor() + 1).clamp(min=0)
            shares = shares - shares.detach().round().clamp(min=0)  # to the nearest of its thresholds
        else:
            spikes = (distance > 0 if self.rule == "above" else distance >= 0).to(distance.dtype)
        if not torch.is_grad_enabled():
            return spikes
        return rates.with_gradient_of(spikes, spike(shares, run.surrogate(self, shares, sample_axis=0)))

    def extra_repr(self) -> str:
        return f"rule={self.rule}"


def _compact(values: Values) -> Tensor:
    """In float32, and as one number where all neurons share it."""
    tensor = torch.as_tensor(values).float()
    return tensor.flatten()[0].clone() if tensor.min() == tensor.max() else tensor
