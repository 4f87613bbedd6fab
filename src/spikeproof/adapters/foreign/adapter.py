"""The audit's view of a model that spikeproof did not build."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import Misfit, checked_logits
from spikeproof.adapters.foreign.backends import runnable_backends
from spikeproof.adapters.foreign.backward.membranes import Membranes
from spikeproof.adapters.foreign.backward.rates import Rates
from spikeproof.adapters.foreign.backward.surrogates import Rewiring
from spikeproof.adapters.foreign.calling.axes import FEWER
from spikeproof.adapters.foreign.calling.driver import DrivenModel
from spikeproof.adapters.foreign.calling.fitting import Trial, fit_driver
from spikeproof.adapters.foreign.calling.suggesting import advice
from spikeproof.adapters.foreign.copying.computation import Uncopyable
from spikeproof.adapters.foreign.faster_layers import faster_layers
from spikeproof.adapters.foreign.intercept import replaced
from spikeproof.adapters.foreign.loading import unwrapped
from spikeproof.adapters.foreign.probe import probe
from spikeproof.adapters.state import FreshState
from spikeproof.errors import InputError
from spikeproof.nn.gradients import GradientRun
from spikeproof.records.audit import SpikingLayers
from spikeproof.records.flags import Driving

COPIED = "Attacks ran on a faster copy that was checked against the model. Every score is the model's own."


class _Way(NamedTuple):
    """What decides a backward pass, apart from the spike gradient's rule."""

    swapped: bool
    through: bool
    detached: bool


class ForeignAdapter(Adapter):
    """Without gradients, `deployed` runs the model untouched, from a fresh state: that is what gets scored."""

    foreign = True

    def __init__(self, model: nn.Module, options: Driving, taken: str | None = None) -> None:
        super().__init__(unwrapped(model))
        self._options, self._taken = options, taken
        self._run: GradientRun | None = None
        self._through = self._detach = self._hurried = False
        self._clean = torch.zeros(0)  # The samples on which copies are made and checked.
        self._copies: dict[_Way, Callable | None] = {}  # The first serves passes without gradients too.

    @contextmanager
    def prepared(self, x: Tensor, batch_size: int = 64, classes: int | None = None) -> Iterator[None]:
        x = x.to(self.dtype)
        with self._trial(x, batch_size) as (trial, fallbacks):
            state, same_draw = trial.state, trial.same_draw
            try:
                driver = fit_driver(trial, self._options, classes)
            except Misfit as misfit:
                flags = advice(trial, self._options, lambda way: probe(way, state, x, same_draw))
                raise InputError(f"{misfit} {flags}") from misfit.__cause__
            self.probe = probe(driver, state, x, same_draw)
            self._passes, self._rates = self.probe.passes, self._rates_on(x[:FEWER])
            self.called = DrivenModel(self._passes.driver, state)
            self.notes, self.carried = fallbacks + driver.notes + self.probe.notes, self.probe.carried
            self.fixed_batch = driver.fixed_batch
            with state.settle():
                yield

    def first_logits(self, x: Tensor, batch_size: int, classes: int | None) -> Tensor:
        with self._trial(x.to(self.dtype), batch_size) as (trial, _):
            driven = DrivenModel(fit_driver(trial, self._options, classes), trial.state)
            with torch.no_grad(), trial.same_draw():
                return checked_logits(driven, trial.x, "")

    def with_copies(self, x: Tensor) -> Self:
        # The repair of a squashing watches the model's own calls, and our layers have kernels of their own.
        plain = not (self.unsquash or self.fixed_batch or super().spiking_layers().found)
        if not (plain and self.probe.spike_map.spikes and (x.is_cpu, self.dtype) == (True, torch.float32)):
            return self
        adapter = self.without_copies()
        adapter._clean = x.to(self.dtype)
        if not adapter._copy_for(_Way(True, not self.probe.takes_gradient, True)):
            return self
        self.notes.append(COPIED)
        return adapter

    def without_copies(self) -> Self:
        adapter = copy(self)
        adapter._copies = {}
        return adapter

    def forward(self, x: Tensor) -> Tensor:
        run, driver = self._run, self._passes.driver
        # These rules need a neuron's module, or its channels.
        special = run and (run.gradient.rate_based or run.gradient.rule.batch_dependent)
        if not self._copies or special or x.shape[1:] != self._clean.shape[1:]:
            return super().forward(x)
        way = _Way(run is not None, self._through, self._detach)
        with_gradient = torch.is_grad_enabled() and x.requires_grad
        if not (faster := self._copy_for(way if with_gradient else next(iter(self._copies)))):
            return super().forward(x)
        x = x.to(self.dtype)
        return driver.readout.logits(faster(driver.model_input(x) if self._options.encoder else x, run))

    def deployed(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and x.requires_grad and (self.probe.takes_gradient or self._through):
            return self.differentiable(x, self._run, self._through, self._detach)
        with torch.no_grad():
            return self.called(x.to(self.dtype))

    def differentiable(self, x: Tensor, run: GradientRun | None, through: bool, detached: bool) -> Tensor:
        """The logits, with the backward pass that `swapped`, `straight_through` and `detached_resets` would give."""
        rewired = partial(self._rewired, run=run, way=_Way(run is not None, through, detached))
        return self._passes.driver.logits(x.to(self.dtype), rewired)

    def runnable(self) -> AbstractContextManager[object]:
        return runnable_backends(self.model, self.device)

    @contextmanager
    def hurried(self) -> Iterator[None]:
        with faster_layers(self.model), replaced(vars(self), "_hurried", True):
            yield

    @contextmanager
    def swapped(self, run: GradientRun) -> Iterator[None]:
        if run.gradient.rate_based:
            self._rates.require(run.gradient)  # Refuses before any work is done.
        with super().swapped(run), replaced(vars(self), "_run", run):
            yield

    def straight_through(self) -> AbstractContextManager[object]:
        return replaced(vars(self), "_through", self.probe.passes_through)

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

    def reaches_all_but_encoder(self) -> bool:
        """Whether every step that an attack cannot reach comes before the first weights."""
        return all(layer.used and not layer.weights for layer in self.probe.spike_map.obstacles)

    def kernel(self) -> str:
        kernel = super().kernel()
        return "the model's own" if kernel == "none" and self.probe.spike_map.layers else kernel

    @contextmanager
    def _trial(self, x: Tensor, batch_size: int) -> Iterator[tuple[Trial, list[str]]]:
        """Gives the notes on GPU backends that cannot run here, too."""
        with super().prepared(x), runnable_backends(self.model, x.device) as fallbacks:
            state = FreshState(self.model)
            yield Trial(self.model, x, state, partial(self.draw, 0), batch_size, self._taken), fallbacks

    def _copy_for(self, way: _Way) -> Callable | None:
        """A copy begins after the encoder, which may draw random numbers."""
        if way not in self._copies:
            from spikeproof.adapters.foreign.copying.checking import (
                checked_copy,
            )  # Numba takes a while to import.

            encode = self._passes.driver.model_input if self._options.encoder else None
            forward = partial(self._rewired, way=way, encoded=bool(encode))
            try:
                with self.draw(0):
                    self._copies[way] = checked_copy(forward, self._clean, encode, way.swapped)
            except Uncopyable as reason:
                some = "Some attacks" if self._copies else "Attacks"
                self.notes.append(f"{some} ran on the model itself and not on a faster copy, since {reason}.")
                self._copies[way] = None
        return self._copies[way]

    def _rewired(self, x: Tensor, run: GradientRun | None, way: _Way, encoded: bool = False) -> Tensor:
        how: dict[str, Any] = {
            "through": way.through,
            "cuts": self.probe.opens_cuts,
            "detach_resets": way.detached,
            "nearest_only": self._hurried,
        }
        if run is None or not run.gradient.rate_based:
            return self._passes.rewired(x, Rewiring(self.probe.spike_map, run, **how), encoded)
        with self._rates.rewiring(run.gradient, **how) as rewiring:
            return self._passes.rewired(x, rewiring)

    def _rates_on(self, x: Tensor) -> Rates:
        def run_pass(rewiring: Rewiring) -> None:
            with self.draw(0):
                self._passes.rewired(x.detach().clone().requires_grad_(), rewiring)

        found = self.probe
        return Rates(self.model, Membranes(found.spike_map, run_pass, found.passes_through, found.opens_cuts))
