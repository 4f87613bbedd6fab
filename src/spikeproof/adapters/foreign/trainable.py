"""A user's model as training and its defenses take one."""

import torch
from torch import Tensor

from spikeproof.adapters.comparing import differ
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from spikeproof.adapters.foreign.backward.surrogates import DEFAULT_GRADIENT
from spikeproof.nn.gradients import SpikingLayer


class Trainable(SpikingLayer):
    """Inputs to logits from a fresh state, with a gradient through every spike that the audit reaches, in either mode.

    To a defense it is one spiking layer, whose gradient can be swapped and whose resets can be detached. The adapter
    has been prepared, and x holds a few inputs.
    """

    def __init__(self, adapter: ForeignAdapter, x: Tensor) -> None:
        super().__init__(DEFAULT_GRADIENT)
        self.called, self.training, self.detach_reset = adapter.called, adapter.model.training, False
        self._adapter, probe = adapter, adapter.probe
        self._has_own_gradient = probe.takes_gradient and all(
            spike.own_gradient for spike in probe.spike_map.spikes.values()
        )
        with adapter.resumed(0):
            self._through = probe.passes_through and (
                not probe.takes_gradient or differ(*(self._input_gradient(x, on) for on in (True, False)))
            )
            # Whether the model trains just as well when it is called as it is.
            self.is_needless = not (
                probe.spike_map.spikes or self._through or probe.passes.state.changes or adapter.fixed_batch
            ) and self._returns_logits(x)

    def forward(self, x: Tensor) -> Tensor:
        as_built = self.training and self._has_own_gradient and not (self.swapped or x.requires_grad)
        with self._adapter.runnable():
            if as_built or not torch.is_grad_enabled():
                return self.called(x.to(self._adapter.dtype))
            through = self._through and (x.requires_grad or not self._adapter.probe.takes_gradient)
            return self._adapter.differentiable(x, self.swapped, through, self.detach_reset)

    @torch.enable_grad()
    def _input_gradient(self, x: Tensor, through: bool) -> Tensor:
        x = x.detach().clone().requires_grad_()
        with self._adapter.draw(0):
            logits = self._adapter.differentiable(x, None, through, False)
        if not logits.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(logits[:, 0].sum(), x, materialize_grads=True)[0]

    @torch.no_grad()
    def _returns_logits(self, x: Tensor) -> bool:
        driver = self._adapter.probe.passes.driver
        if driver.options.given or self._adapter.dtype != x.dtype or not driver.model_input(x).equal(x):
            return False
        returned = self._adapter.model(x.clone())
        return isinstance(returned, Tensor) and returned.shape == self.called(x).shape
