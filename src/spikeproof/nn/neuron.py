"""The layer of leaky integrate-and-fire neurons, which runs the step of `step.py` or a fused kernel."""

import math
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError, unknown
from spikeproof.nn import rates
from spikeproof.nn.backend import kernel_takes
from spikeproof.nn.faster import in_search
from spikeproof.nn.gradients import BPTR, HART, RGA, TRIANGLE, GradientRun, SpikeGradient, SpikingLayer
from spikeproof.nn.kernels import fused
from spikeproof.nn.kernels.planning import neuron_plan
from spikeproof.nn.step import Neuron, NeuronState, neuron_step
from spikeproof.nn.surrogates import spike

# The rule for a pass that only scores, which must not move an attack's statistics.
_SCORING = TRIANGLE()


class Trace(NamedTuple):
    """What a layer of neurons did. Each is [T, ...]; membranes are taken before the reset."""

    spikes: Tensor
    membranes: Tensor
    distances: Tensor


class LIF(SpikingLayer):
    """Leaky integrate-and-fire neurons: currents [T, ...] in, spikes [T, ...] out, no state between calls.

        u[t] = λ·(u[t−1] − θ·s[t−1]) + I[t]     soft reset (STOD, Eq. 1)
        u[t] = λ·u[t−1]·(1 − s[t−1]) + I[t]     hard reset
        s[t] = 1 where u[t] ≥ θ

    λ = 1 − 1/tau; with tau None or infinite there is no leak. `initial` is the membrane before the first
    step. `detach_reset` cuts the gradient through the reset; `detach_membrane` cuts all paths through time.
    With `several_spikes`, a step gives one spike for each θ that u holds, as a chip does within a frame.

    A variant overrides `drive`, `jitter` or `emit`, which keeps the fused kernel, or `start`, `leak_at` or
    `threshold_at`, which runs the loop in `_integrate`. The gradient passes through all but `jitter`.
    """

    def __init__(
        self,
        tau: float | None = 1.1,
        threshold: float = 1.0,
        reset: Literal["soft", "hard"] = "soft",
        initial: float = 0.0,
        surrogate: str | SpikeGradient = "triangle:1",
        detach_reset: bool = False,
        detach_membrane: bool = False,
        several_spikes: bool = False,
    ) -> None:
        super().__init__(surrogate)
        if tau is not None and not tau >= 1:
            raise InputError(f"tau is {tau}, but must be at least 1. For a leak factor λ give 1 / (1 − λ).")
        if not 0 < threshold < math.inf:
            raise InputError(f"The threshold is {threshold}, but must be a positive number.")
        if not math.isfinite(initial):
            raise InputError(f"The initial membrane is {initial}, but must be a finite number.")
        if reset not in ("soft", "hard"):
            raise unknown("reset", str(reset), ("soft", "hard"))
        self.tau, self.threshold, self.reset, self.initial = tau, float(threshold), reset, float(initial)
        self.detach_reset, self.detach_membrane = detach_reset, detach_membrane
        self.most_spikes = math.inf if several_spikes else 1

    @property
    def leak(self) -> float:
        """λ, the share of the membrane that is carried to the next step."""
        return 1.0 if self.tau is None else 1 - 1 / self.tau

    @property
    def neuron(self) -> Neuron:
        """The numbers that decide the spikes, as long as no hook is overridden."""
        return Neuron(
            self.leak, self.threshold, self.reset == "hard", self.initial, most_spikes=self.most_spikes
        )

    def drive(self, currents: Tensor) -> Tensor:
        """Hook: the currents [T, ...] as they reach the membrane."""
        return currents

    def emit(self, spikes: Tensor) -> Tensor:
        """Hook: what the layer puts out, given its spikes [T, ...]."""
        return spikes

    def jitter(self, current: Tensor) -> Tensor | None:
        """Hook: float32 noise for the first step's membrane, in the shape of that step's current [N, ...]."""
        return None

    def start(self, current: Tensor) -> Tensor | float:
        """Hook: the membrane before the first step, whose current [N, ...] gives shape and device."""
        return self.initial

    def leak_at(self, step: int) -> Tensor | float:
        """Hook: λ on the way into `step`."""
        return self.leak

    def threshold_at(self, step: int, membrane: Tensor, previous: Tensor | float) -> Tensor | float:
        """Hook: θ at `step`, from that step's membrane and the θ before it (at first, `self.threshold`)."""
        return previous

    def forward(self, currents: Tensor) -> Tensor:
        return self.emit(self.fire(self.drive(_checked(currents))))

    def fire(self, currents: Tensor) -> Tensor:
        """The spikes for currents that have passed `drive`, with the gradient of the rule in force."""
        rule = self.gradient.rule
        if rule is HART:  # The same currents, whose gradient is averaged over time.
            currents = rates.with_gradient_of(currents, currents.mean(0))
        if rule not in (BPTR, RGA):
            return self._spikes(currents)
        with torch.no_grad():
            spikes = self._spikes(currents)
        if rule is BPTR:
            return rates.with_gradient_of(spikes, currents * rates.bptr_gain(spikes).clamp(max=1))
        leak = sum(self.leak_at(step) for step in range(len(currents))) / len(currents)
        return rates.with_gradient_of(spikes, currents * rates.rga_gain(currents, leak, self.threshold))

    def trace(self, currents: Tensor) -> Trace:
        """Spikes (before `emit`), membranes and distances to the threshold, on the reference path."""
        currents = self.drive(_checked(currents))
        steps = self._integrate(currents, GradientRun(self.gradient), self.jitter(currents[0]))
        return Trace(*(torch.stack(series) for series in zip(*steps, strict=True)))

    @property
    def fusable(self) -> bool:
        # PDSG's slope needs the whole batch's membranes, which the kernels never store.
        plain = inherits(self, LIF, "start", "leak_at", "threshold_at")
        return plain and self.neuron.plain and not self.gradient.rule.batch_dependent

    def plan(self, like: Tensor, *inputs: Tensor, jitter: Tensor | None = None) -> fused.KernelPlan:
        """One call for a kernel, with membranes shaped as `like` that are computed from `inputs`."""
        run = self.gradient_run() if _wants_gradient(*inputs) else GradientRun(_SCORING)
        reference = partial(self._reference, run.gradient, jitter)
        plan = neuron_plan(
            self.neuron, run, self, like, reference, self.detach_reset, self.detach_membrane, in_search()
        )
        return plan._replace(jitter=jitter)

    def _spikes(self, currents: Tensor) -> Tensor:
        jitter = self.jitter(currents.detach()[0])
        if not (self.fusable and kernel_takes(currents)):
            return self._reference(
                self.gradient_run() if torch.is_grad_enabled() else _SCORING, jitter, currents
            )
        if currents.ndim == 5 and currents.stride(2) < currents.stride(4):
            pixels, jitter = currents.movedim(2, -1), None if jitter is None else jitter.movedim(1, -1)
            return fused.fire(pixels, self.plan(pixels, currents, jitter=jitter)).movedim(-1, 2)
        return fused.fire(currents, self.plan(currents, currents, jitter=jitter))

    def _reference(
        self, gradient: SpikeGradient | GradientRun, jitter: Tensor | None, currents: Tensor
    ) -> Tensor:
        run = gradient if isinstance(gradient, GradientRun) else GradientRun(gradient)
        return torch.stack([step.spikes for step in self._integrate(currents, run, jitter)]).to(
            currents.dtype
        )

    def _integrate(self, currents: Tensor, run: GradientRun, jitter: Tensor | None) -> list[Trace]:
        # Half precision would round the membrane at every step.
        currents = currents.to(torch.promote_types(currents.dtype, torch.float32))
        carried = self.start(currents[0])
        threshold: Tensor | float = self.threshold
        steps = []
        for number, current in enumerate(currents.unbind()):
            step = neuron_step(
                Neuron(self.leak_at(number), hard_reset=self.reset == "hard", most_spikes=self.most_spikes),
                NeuronState(carried),
                current,
                adapt=partial(self._threshold, number, threshold),
                fire=lambda distance: spike(distance, run.surrogate(self, distance, sample_axis=0)),
                detach_reset=self.detach_reset,
                jitter=None if number else jitter,
            )
            cut = self.detach_membrane or run.gradient.rate_based
            carried, threshold = step.state.carried, step.threshold
            carried = carried.detach() if cut and isinstance(carried, Tensor) else carried
            steps.append(Trace(step.spikes, step.membrane, step.distance))
        return steps

    def _threshold(self, step: int, previous: Tensor | float, membrane: Tensor) -> Tensor | float:
        return self.threshold_at(step, membrane, previous)

    def extra_repr(self) -> str:
        return (
            f"tau={self.tau}, threshold={self.threshold}, reset={self.reset}, "
            f"initial={self.initial}, surrogate={self.surrogate}{', several_spikes=True' * (self.most_spikes > 1)}"
        )


def inherits(module: nn.Module, base: type, *methods: str) -> bool:
    """Whether neither a subclass nor the instance has replaced any of these methods of `base`."""
    return all(
        getattr(type(module), name) is getattr(base, name) and name not in module.__dict__ for name in methods
    )


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _checked(currents: Tensor) -> Tensor:
    if currents.ndim == 0 or currents.shape[0] == 0 or not currents.is_floating_point():
        raise InputError(
            f"LIF got currents of shape {list(currents.shape)} and type {currents.dtype}. "
            "It takes floating-point currents [T, ...] with at least one step."
        )
    return currents
