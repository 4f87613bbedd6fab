"""A spiking network's ReLU twin with the same weights: a source of transfer attacks, and a teacher."""

import copy

from torch import Tensor, nn

from spikeproof.nn.blocks import over_time
from spikeproof.nn.kernels.layout import constant_in_time
from spikeproof.nn.neuron import LIF


def relu_twin(model: nn.Module) -> nn.Module | None:
    """A copy in which each LIF gives its firing rate; None for a model without any."""
    if not any(isinstance(module, LIF) for module in model.modules()):
        return None
    try:
        twin = copy.deepcopy(model)
    except (RuntimeError, TypeError):
        return None
    for parent in list(twin.modules()):
        for name, child in parent.named_children():
            if isinstance(child, LIF):
                setattr(parent, name, _Rate(child))
    return twin


class _Rate(nn.Module):
    """A ReLU clipped at 1, which keeps the scale that later layers were trained on.

    Without a leak it is the neuron's long-run rate, I/θ. The stronger the leak, the more the neuron is a
    step at θ, and the ramp moves to be centered there.
    """

    def __init__(self, neuron: LIF) -> None:
        super().__init__()
        self.neuron = neuron

    def forward(self, currents: Tensor) -> Tensor:
        currents = self.neuron.drive(currents)
        # A sequence that is constant in time stays so, and the whole twin then costs one step.
        ramp = over_time(self._ramp, currents) if constant_in_time(currents) else self._ramp(currents)
        return self.neuron.emit(ramp)

    def _ramp(self, currents: Tensor) -> Tensor:
        return (currents / self.neuron.threshold - (1 - self.neuron.leak) / 2).clamp(
            0, self.neuron.most_spikes
        )
