"""The audit's view of a model that spikeproof did not build."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import Misfit
from spikeproof.adapters.foreign.backends import runnable_backends
from spikeproof.adapters.foreign.backward.rates import rate_gradients, rate_neurons
from spikeproof.adapters.foreign.backward.surrogates import Rewiring
from spikeproof.adapters.foreign.calling.fitting import Trial, fit_driver
from spikeproof.adapters.foreign.calling.suggesting import advice
from spikeproof.adapters.foreign.intercept import replaced
from spikeproof.adapters.foreign.loading import unwrapped
from spikeproof.adapters.foreign.options import ForeignOptions
from spikeproof.adapters.foreign.probe import probe
from spikeproof.adapters.state import FreshState
from spikeproof.errors import InputError
from spikeproof.nn.gradients import GradientRun
from spikeproof.records.audit import SpikingLayers


class ForeignAdapter(Adapter):
    """A pass without gradients runs the model untouched, from a fresh state: that is what gets scored."""

    own = False

    def __init__(self, model: nn.Module, options: ForeignOptions) -> None:
        super().__init__(unwrapped(model))
        self._options = options
        self._run: GradientRun | None = None
        self._through = self._detach = False

    @contextmanager
    def prepared(self, x: Tensor, batch_size: int = 64, classes: int | None = None) -> Iterator[None]:
        x = x.to(self.dtype)
        with super().prepared(x), runnable_backends(self.model, x.device) as fallbacks:
            state, same_draw = FreshState(self.model), partial(self.draw, 0)
            trial = Trial(self.model, x, state, same_draw, batch_size)
            try:
                driver = fit_driver(trial, self._options, classes)
            except Misfit as misfit:
                flags = advice(trial, self._options, lambda way: probe(way, state, x, same_draw))
                raise InputError(f"{misfit} {flags}") from misfit.__cause__
            self.probe = probe(driver, state, x, same_draw)
            self._passes = self.probe.passes
            self.notes, self.carried = fallbacks + driver.notes + self.probe.notes, self.probe.carried
            self.fixed_batch = driver.fixed_batch
            with state.settle():
                yield

    def deployed(self, x: Tensor) -> Tensor:
        if self.fixed_batch and len(x) > self.fixed_batch:
            return torch.cat([self.deployed(part) for part in x.split(self.fixed_batch)])
        x = x.to(self.dtype)
        differentiable = self.probe.takes_gradient or self._through
        rewired = torch.is_grad_enabled() and x.requires_grad and differentiable
        with torch.set_grad_enabled(rewired):
            outputs = self._rewired(x) if rewired else self._passes.untouched(x)
            logits = self._passes.driver.logits(outputs)
        return logits[: len(x)] if self._passes.driver.filled_size(len(x)) > len(x) else logits

    @contextmanager
    def swapped(self, run: GradientRun) -> Iterator[None]:
        if run.gradient.rate_based:
            rate_neurons(self.model, self.probe.spike_map, run.gradient)  # Refuses before any work is done.
        with super().swapped(run), replaced(vars(self), "_run", run):
            yield

    @contextmanager
    def straight_through(self) -> Iterator[None]:
        with replaced(vars(self), "_through", self.probe.passes_through):
            yield

    def may_detach_resets(self) -> bool:
        return super().may_detach_resets() or bool(self.probe.spike_map.layers)

    @contextmanager
    def detached_resets(self) -> Iterator[None]:
        with super().detached_resets(), replaced(vars(self), "_detach", True):
            yield

    def spiking_layers(self) -> SpikingLayers:
        own, spike_map = super().spiking_layers(), self.probe.spike_map
        found = own.found + len(spike_map.layers)
        return SpikingLayers(
            found=found, swapped=found - len(spike_map.obstacles), unreached=spike_map.unreached
        )

    def kernel(self) -> str:
        return (
            "the model's own"
            if self.probe.spike_map.layers and super().kernel() == "none"
            else super().kernel()
        )

    def _rewired(self, x: Tensor) -> Tensor:
        run, spike_map = self._run, self.probe.spike_map
        rewiring = partial(
            Rewiring,
            spike_map,
            through=self._through,
            cuts=self.probe.opens_cuts,
            detach_resets=self._detach,
        )
        if run is None or not run.gradient.rate_based:
            return self._passes.rewired(x, rewiring(run))
        with rate_gradients(rate_neurons(self.model, spike_map, run.gradient), run.gradient):
            return self._passes.rewired(x, rewiring(None))
