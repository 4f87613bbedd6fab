"""One forward pass with the model's own values and the attack's backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.foreign.backward.lending import Lenders, lend
from spikeproof.adapters.foreign.backward.resets import ARITHMETIC, ResetCutter
from spikeproof.adapters.foreign.backward.straight_through import StraightThrough
from spikeproof.adapters.foreign.detection.layers import SpikeCall, SpikeMap
from spikeproof.adapters.foreign.detection.staircases import Staircase
from spikeproof.adapters.foreign.detection.thresholds import COMPARISONS, shaped_like
from spikeproof.adapters.foreign.intercept import Call, Key, Watcher, tensors_in
from spikeproof.nn.gradients import ARCTAN, GradientRun

# For a spike that has no gradient of its own, when the attack names none.
DEFAULT_GRADIENT = ARCTAN()
DETACHING = ("detach", "data")


def noting_live(live: set[Key]) -> Callable[[Key, Tensor, Tensor], object]:
    """An `on_spikes` that adds to `live` each call that a gradient later passes."""
    return lambda key, spikes, _: spikes.grad_fn and spikes.grad_fn.register_prehook(lambda _: live.add(key))


class Rewiring(Watcher):
    """`run` gives the spikes' slopes. Without one they keep the model's own gradient, where it has any.

    `on_spikes` is told of each call that is swapped, with its spikes and their distance. With `nearest_only`, a
    staircase of even steps has the slope of one threshold, which costs far less than that of all around it.
    """

    def __init__(
        self,
        spike_map: SpikeMap,
        run: GradientRun | None = None,
        through: bool = False,
        cuts: bool = False,
        detach_resets: bool = False,
        on_spikes: Callable[[Key, Tensor, Tensor], object] | None = None,
        nearest_only: bool = False,
    ) -> None:
        super().__init__()
        self._map, self._run, self._cuts, self._on_spikes = spike_map, run, through and cuts, on_spikes
        self._nearest_only = nearest_only
        self._lenders, self._before_detach = Lenders(), Lenders()
        self._through = StraightThrough(self._lenders, cuts) if through else None
        self.resets = ResetCutter() if detach_resets else None
        self._idioms: dict[Key, Tensor] = {}  # The spikes that the sum of each detach idiom will give back.
        self._membranes: dict[Key, Tensor] = {}  # The input of each staircase that has begun.
        self._heeded = {*COMPARISONS, *spike_map.operations, *DETACHING, *ARITHMETIC * detach_resets}

    def heeds(self, name: str) -> bool:
        return name in self._heeded or self._through is not None or self._lenders.in_use

    def in_force(self) -> AbstractContextManager[None]:
        # Seeing every operation is slow, and is not needed where all spikes come from Functions.
        return self.watching(operations=bool(self._through or self.resets or self._map.operations))

    def forward(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with self.in_force():
            outputs = model(x)
            return outputs if outputs.is_floating_point() else outputs.float()

    def on_function(self, call: Call) -> Any:
        key = self.key(call.site)
        spike = self._spike_at(key, call)
        if spike and spike.start:
            return self._staircase(key, spike, call)
        if spike and (self._run or not spike.own_gradient or isinstance(call.source, str)):
            if (distance := self._distance(spike, call.args)) is not None:
                with torch.no_grad():
                    values = call.run()
                return self._with_slope(key, spike, values, distance)
        elif self._through and call.site in self._map.without_gradient:
            result = call.run()
            positions = shaped_like(call.args, result)
            return lend(result, call.args[positions[0]]) if positions else result
        if self._cuts and any(tensor.requires_grad for tensor in tensors_in(call.args)):
            with torch.enable_grad():
                return call.run()
        return call.run()

    def on_operation(self, call: Call) -> Any:
        if call.ours:
            return call.run()
        if call.name in COMPARISONS or call.name in self._map.operations:
            key = self.key(call.site)
            if (spike := self._spike_at(key, call)) and spike.start:
                return self._staircase(key, spike, call)
            if call.name in COMPARISONS:
                return self._compare(key, spike, call)
            if (spikes := self._idioms.pop(key, None)) is not None:
                return self._lenders.give(call, lambda _: spikes)
        result = self._plain(self.resets.cut(call) if self.resets else call)
        if call.name in DETACHING and not result.requires_grad:
            self._before_detach.keep(result, call.args[0])
        return result

    def _spike_at(self, key: Key, call: Call) -> SpikeCall | None:
        """The spikes that this call puts out, if any. Where a staircase begins, its membrane is kept."""
        if (position := self._map.starts.get(key)) is not None:
            with torch.enable_grad():  # A copy, since the staircase may write to it.
                self._membranes[key] = self._differentiable(tensors_in(call.operands)[position]).clone()
        return self._map.spikes.get(key)

    def _differentiable(self, value: Any) -> Any:
        return self._before_detach.of(self._lenders.of(value))

    def _swaps(self, spike: SpikeCall) -> bool:
        # Opened cuts would cancel the gradient that a detach idiom lends itself.
        return bool(self._run or not spike.own_gradient or self._cuts)

    def _plain(self, call: Call) -> Any:
        if self._through:
            return self._through.run(call)
        return self._lenders.carry(call) if self._lenders.involved_in(call) else call.run()

    def _staircase(self, key: Key, spike: SpikeCall, call: Call) -> Any:
        membrane = self._membranes.get(spike.start[0]) if spike.start and self._swaps(spike) else None
        if membrane is None or self._distance(spike, (membrane,)) is None:
            return call.run()
        return self._lenders.give(
            call,
            lambda hard: self._with_slope(key, spike, hard.detach().to(membrane.dtype, copy=True), membrane),
        )

    def _compare(self, key: Key, spike: SpikeCall | None, call: Call) -> Any:
        operands = self._differentiable(call.operands)
        if self._through and (encoder := self._map.encoders.get(key)):
            if not any(tensor.requires_grad for tensor in tensors_in(operands)):
                return call.run()
            with torch.enable_grad():
                excess = encoder.distance(operands)
            return self._lenders.give(call, lambda _: excess)
        if not (spike and self._swaps(spike)):
            return self._plain(call)
        if (distance := self._distance(spike, operands)) is None:
            return call.run()

        def spikes(hard: Tensor) -> Tensor:
            return self._with_slope(key, spike, hard.to(distance.dtype), distance)

        if spike.end is None:
            return self._lenders.give(call, spikes)
        self._idioms[spike.end] = spikes(hard := call.run())
        return hard

    def _distance(self, spike: SpikeCall, args: tuple) -> Tensor | None:
        with torch.enable_grad():
            distance = spike.step.distance(args)
        return distance if distance.requires_grad and spike.fits(distance) else None

    def _with_slope(self, key: Key, spike: SpikeCall, values: Tensor, distance: Tensor) -> Tensor:
        spikes = self._lent(spike, values, distance)
        if self.resets:
            self.resets.note(spikes, distance)
        if self._on_spikes:
            self._on_spikes(key, spikes, distance)
        return spikes

    def _lent(self, spike: SpikeCall, values: Tensor, distance: Tensor) -> Tensor:
        """`values`, with the sum of the rule's slopes at the thresholds as their derivative by `distance`."""
        run, slopes = self._run or GradientRun(DEFAULT_GRADIENT), []
        step, at = spike.step, distance.detach()
        one = self._nearest_only and isinstance(step, Staircase) and step.nearest_edge(at)
        for slot, (edge, height) in enumerate([one] if one else step.edges(at)):
            slope = run.slope((spike.layer, slot), spike.axis.time_first(edge), sample_axis=1)
            slope = spike.axis.restored(slope, distance)
            slopes.append(slope * height if isinstance(height, Tensor) or height != 1 else slope)
        return lend(values, distance, reduce(torch.add, slopes))
