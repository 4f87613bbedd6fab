"""One forward pass with the model's own values and the attack's backward pass."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.foreign.backward.lending import StandIns, lend
from spikeproof.adapters.foreign.backward.resets import ResetCutter
from spikeproof.adapters.foreign.backward.straight_through import StraightThrough
from spikeproof.adapters.foreign.detection.layers import Plan, Spike
from spikeproof.adapters.foreign.detection.thresholds import COMPARISONS, Step, shaped_like
from spikeproof.adapters.foreign.intercept import Call, Key, Watcher, tensors_in
from spikeproof.nn.gradients import ARCTAN, GradientRun

# For a spike that has no gradient of its own, when the attack names none.
DEFAULT_GRADIENT = ARCTAN()


class Rewiring(Watcher):
    """`run` gives the spikes' slopes; without one they keep the model's own, where it has any."""

    def __init__(
        self,
        plan: Plan,
        run: GradientRun | None,
        through: bool = False,
        cuts: bool = False,
        detach_resets: bool = False,
    ) -> None:
        super().__init__()
        self.on_backward: Callable[[Key], object] | None = None
        self._plan, self._run = plan, run
        self._stand_ins = StandIns()
        self._through = StraightThrough(self._stand_ins, cuts) if through else None
        self._cuts = through and cuts
        self._idioms: dict[Key, Tensor] = {}
        self._membranes: dict[Key, Tensor] = {}
        self._detached_from = StandIns()
        self.resets = ResetCutter() if detach_resets else None

    def forward(self, model: Callable[[], Tensor]) -> Tensor:
        with self.watching(operations=bool(self._through or self.resets or self._plan.has_comparisons)):
            outputs = model()
            return outputs if outputs.is_floating_point() else outputs.float()

    def on_function(self, call: Call) -> Any:
        key = self.key(call.site)
        flat = call.site in self._plan.flat_functions
        spike = self._at(key, call)
        if spike and spike.start:
            return self._staircase(key, spike, call)
        if spike and (self._run or flat or isinstance(call.site, str)):
            if (distance := self._distance(spike, call.args)) is not None:
                with torch.no_grad():
                    values = call.run()
                return self._spike(key, spike, values, distance)
        elif flat and self._through:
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
        if call.name in self._plan.operations:
            key = self.key(call.site)
            if (spike := self._at(key, call)) and spike.start:
                return self._staircase(key, spike, call)
            if call.name in COMPARISONS:
                return self._compare(key, call)
            if (stand_in := self._idioms.pop(key, None)) is not None:
                return self._stand_ins.give(call, lambda _: stand_in)
        result = self._plain(self.resets.cut(call) if self.resets else call)
        if call.name in ("detach", "data") and not result.requires_grad:
            self._detached_from.keep(result, call.args[0])
        return result

    def _at(self, key: Key, call: Call) -> Spike | None:
        """The spike that this call puts out, if any. Where a staircase starts, its membrane is kept."""
        if (position := self._plan.starts.get(key)) is not None:
            with torch.enable_grad():  # A copy, since the staircase may write to it.
                self._membranes[key] = self._sources(tensors_in(call.operands)[position]).clone()
        return self._plan.spikes.get(key)

    def _sources(self, value: Any) -> Any:
        return self._detached_from.of(self._stand_ins.of(value))

    def _plain(self, call: Call) -> Any:
        if self._through:
            return self._through.run(call)
        return self._stand_ins.carry(call) if self._stand_ins.involved_in(call) else call.run()

    def _staircase(self, key: Key, spike: Spike, call: Call) -> Any:
        membrane = self._membranes.get(spike.start[0]) if spike.start else None
        swaps = self._run or spike.bare or self._cuts
        if not swaps or membrane is None or not (membrane.requires_grad and spike.fits(membrane)):
            return call.run()
        return self._stand_ins.give(
            call, lambda hard: self._spike(key, spike, hard.detach().to(membrane.dtype, copy=True), membrane)
        )

    def _compare(self, key: Key, call: Call) -> Any:
        operands = self._sources(call.operands)
        if self._through and (step := self._plan.encoders.get(key)):
            if not any(tensor.requires_grad for tensor in tensors_in(operands)):
                return call.run()
            with torch.enable_grad():
                excess = step.distance(operands)
            return self._stand_ins.give(call, lambda _: excess)
        spike = self._plan.spikes.get(key)
        # Opened cuts would cancel the gradient that an idiom lends itself.
        if not (spike and (self._run or spike.bare or self._cuts)):
            return self._plain(call)
        if (distance := self._distance(spike, operands)) is None:
            return call.run()
        if spike.end is None:
            return self._stand_ins.give(
                call, lambda hard: self._spike(key, spike, hard.to(distance.dtype), distance)
            )
        hard = call.run()
        self._idioms[spike.end] = self._spike(key, spike, hard.to(distance.dtype), distance)
        return hard

    def _distance(self, spike: Spike, args: tuple) -> Tensor | None:
        assert isinstance(spike.step, Step)
        with torch.enable_grad():
            distance = spike.step.distance(args)
        return distance if distance.requires_grad and spike.fits(distance) else None

    def _spike(self, key: Key, spike: Spike, values: Tensor, distance: Tensor) -> Tensor:
        """`values`, with the rule's slope at every threshold as their derivative by `distance`."""
        run, slopes = self._run or GradientRun(DEFAULT_GRADIENT), []
        for slot, (edge, height) in enumerate(spike.step.edges(distance.detach())):
            slope = run.slope((spike.layer, slot), spike.axis.time_first(edge), sample_axis=1)
            slope = spike.axis.restored(slope, distance)
            slopes.append(slope * height if isinstance(height, Tensor) or height != 1 else slope)
        spikes = lend(values, distance, reduce(torch.add, slopes))
        if self.resets:
            self.resets.note(spikes, distance)
        if (report := self.on_backward) and spikes.grad_fn:
            spikes.grad_fn.register_prehook(lambda _: report(key) and None)
        return spikes
