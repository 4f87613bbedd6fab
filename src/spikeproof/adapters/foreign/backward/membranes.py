"""Measuring the leak, threshold and reset of any neuron, by setting its membrane and reading the next one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from spikeproof.adapters.foreign.backward.surrogates import DEFAULT_GRADIENT, Rewiring
from spikeproof.adapters.foreign.detection.layers import FoundLayer, SpikeCall, SpikeMap
from spikeproof.adapters.foreign.intercept import Call, Key
from spikeproof.nn.gradients import GradientRun

TOLERANCE = 1e-3  # As a share of the threshold.

# Runs the same inputs with the same draws under a rewiring. They ask for a gradient, and no weight does.
Pass = Callable[[Rewiring], object]


class Unmeasurable(Exception):
    """The layer is no plain leaky neuron. The text says how it differs."""


class Response(NamedTuple):
    """What a layer does with its membrane u. The spike is a step at scale·(u − threshold) = 0.

    Each is [1, 1, ...], with an entry for each neuron, to go with tensors [1, N, ...].
    """

    scale: Tensor
    threshold: Tensor
    leak: Tensor
    fired_leak: Tensor
    fired_shift: Tensor

    def membrane(self, distance: Tensor) -> Tensor:
        return distance / self.scale + self.threshold

    def fired(self, step: Tensor) -> Tensor:
        """A comparison with < is true where the neuron is silent."""
        return (step > 0) ^ (self.scale < 0)

    def carried(self, membrane: Tensor, fired: Tensor) -> Tensor:
        """What is left of it at the next step, before that step's current."""
        return membrane * torch.where(fired, self.fired_leak, self.leak) + fired * self.fired_shift


@dataclass(frozen=True)
class Membranes:
    """`through` and `cuts` are as for `Rewiring`."""

    spike_map: SpikeMap
    run_pass: Pass
    through: bool = False
    cuts: bool = False

    def response(self, layer: FoundLayer) -> Response:
        """Measured on the last two steps, and checked on earlier ones with random membranes."""
        seen = self._watched(layer)
        if len(seen.steps) < 2 or any(len(step.distance) > 1 or step.call.start for step in seen.steps):
            raise Unmeasurable("it does not fire once at each of several steps")
        last, early = len(seen.steps) - 2, min(1, len(seen.steps) - 2)
        response = self._measured(layer, seen.operation_of(last), last)
        if not (response.threshold > 0).all() or not all(part.isfinite().all() for part in response):
            raise Unmeasurable("it has no fixed threshold above its resting membrane")
        self._check(layer, response, seen.operation_of(early), early)
        if seen.passes_reset(early):
            raise Unmeasurable("the gradient through its reset cannot be cut")
        return response

    def _measured(self, layer: FoundLayer, operation: int, step: int) -> Response:
        def distances(membrane: Tensor | float) -> tuple[Tensor, Tensor]:
            now, after = self._watched(layer, operation, membrane).steps[step : step + 2]
            return now.distance.detach()[:, :1], after.distance.detach()[:, :1]

        at_rest, from_rest = distances(0.0)
        scale = distances(1.0)[0] - at_rest
        threshold = -at_rest / scale
        half, above, further = ((distances(k * threshold)[1] - from_rest) / scale for k in (0.5, 1.25, 1.75))
        fired_leak = 2 * (further - above) / threshold
        leak = 2 * half / threshold
        return Response(scale, threshold, leak, fired_leak, above - 1.25 * threshold * fired_leak)

    def _check(self, layer: FoundLayer, response: Response, operation: int, step: int) -> None:
        from_rest = self._watched(layer, operation, 0.0).steps[step + 1].distance.detach()
        shares = torch.rand(from_rest.shape, generator=torch.Generator().manual_seed(0)).to(from_rest)
        membrane = (3 * shares - 1) * response.threshold
        now, after = self._watched(layer, operation, membrane).steps[step : step + 2]
        errors = (
            response.membrane(now.distance) - membrane,
            (after.distance - from_rest) / response.scale
            - response.carried(membrane, response.fired(now.spikes)),
        )
        allowed = TOLERANCE * (response.threshold + (from_rest / response.scale).abs())
        if not all((error.abs() <= allowed).all() for error in errors):
            raise Unmeasurable("its next membrane is not a leak and a reset of the one before")
        fired = response.carried(response.threshold, torch.ones_like(response.leak, dtype=torch.bool))
        if not (response.leak * response.threshold - fired > TOLERANCE * response.threshold).any():
            raise Unmeasurable("it has no reset")

    def _watched(
        self, layer: FoundLayer, operation: int = -1, membrane: Tensor | float = 0.0
    ) -> "_Intervention":
        watcher = _Intervention(self, layer, operation, membrane)
        with torch.enable_grad():
            self.run_pass(watcher)
        return watcher


class _Step(NamedTuple):
    call: SpikeCall
    given_spikes: Tensor
    given_distance: Tensor

    @property
    def spikes(self) -> Tensor:
        return self.call.axis.time_first(self.given_spikes)

    @property
    def distance(self) -> Tensor:
        return self.call.axis.time_first(self.given_distance)


class _Intervention(Rewiring):
    """A pass that notes the steps of `layer`, and in which the operation numbered `operation` gives `membrane`."""

    def __init__(self, bench: Membranes, layer: FoundLayer, operation: int, membrane: Tensor | float) -> None:
        run = GradientRun(DEFAULT_GRADIENT)
        super().__init__(bench.spike_map, run, bench.through, bench.cuts, True, self._note)
        self._layer, self._operation, self._membrane = layer, operation, membrane
        self._numbers: dict[Node, int] = {}
        self.steps: list[_Step] = []

    def heeds(self, name: str) -> bool:
        return True

    def on_operation(self, call: Call) -> Any:
        result = super().on_operation(call)
        if isinstance(result, Tensor) and result.grad_fn and result.grad_fn not in self._numbers:
            if len(self._numbers) == self._operation:
                self._overwrite(result)
            self._numbers[result.grad_fn] = len(self._numbers)
        return result

    def operation_of(self, step: int) -> int:
        """The one that makes the membrane: the last before this step's spike on which the next step builds."""
        now, after = self.steps[step : step + 2]
        later = set(_ancestors(after.given_distance.grad_fn, now.given_spikes.grad_fn))
        node = now.given_distance.grad_fn
        while node is not None and not (node in later and node in self._numbers):
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            node = parents[0] if len(parents) == 1 else None
        if node is None:
            raise Unmeasurable("no membrane was found that it carries from step to step")
        return self._numbers[node]

    @torch.enable_grad()
    def passes_reset(self, step: int) -> bool:
        now, after = self.steps[step : step + 2]
        (slope,) = torch.autograd.grad(after.given_distance.sum(), now.given_spikes, allow_unused=True)
        return slope is not None and bool(slope.any())

    def _note(self, key: Key, spikes: Tensor, distance: Tensor) -> None:
        if (call := self._map.spikes[key]).layer is self._layer:
            self.steps.append(_Step(call, spikes, distance))

    def _overwrite(self, result: Tensor) -> None:
        axis = next(call.axis for call in self._map.spikes.values() if call.layer is self._layer)
        values = torch.zeros_like(axis.time_first(result)) + self._membrane
        result.data.copy_(axis.restored(values, result))


def _ancestors(start: Node | None, barrier: Node | None) -> Iterator[Node]:
    seen, waiting = {None, barrier}, [start]
    while waiting:
        if (node := waiting.pop()) not in seen and node is not None:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node
