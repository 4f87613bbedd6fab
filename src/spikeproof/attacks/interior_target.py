"""The target through which the audit's searches use what `interior` has found in a model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from spikeproof.attacks.interior import Interior, by_entry
from spikeproof.attacks.taps import Tap, by_sample, tapping
from spikeproof.attacks.target import Loss, Target

EMPHASES = 256  # Random numbers for each run. A larger network's neurons share them.


class InteriorTarget(Target):
    """Where logits are counts, the last currents are added to them, and the predicted class stays on top.

    With `recodes`, a gradient is one in the encoder's spikes: [n, entries, values of each].
    """

    def __init__(self, interior: Interior, recodes: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._interior, self.recodes = interior, recodes
        self.lifted = bool(interior.counts and interior.counts.layer is not None)
        # [n, EMPHASES]: each hidden neuron's share of a gradient is scaled by one of these factors.
        self.emphasis: Tensor | None = None
        self._taps: list[Tap] = []
        self._cut = 0 if recodes else None  # The layer at whose inputs gradients are taken.

    @torch.no_grad()
    def codes(self, x: Tensor) -> Tensor:
        """[n, entries, values of each]: what the encoder makes of `x`."""
        assert self._interior.encoder
        with tapping(first_calls=self._interior.encoder.calls) as taps:
            super()._forward(x, None)
        return self._trains(taps, len(x), 0)

    @torch.no_grad()
    def first_currents(self, x: Tensor) -> Tensor:
        """[n, neurons]: the steady currents of a driven first layer."""
        layout, found = self._interior.layouts[0], []
        assert layout
        for part in x.split(self.batch_size):
            with tapping(first_calls=1) as taps:
                super()._forward(part, None)
            found.append(by_sample(taps[0].currents, len(part), layout[1])[:, : self._interior.driven])
        return torch.cat(found).float()

    @torch.no_grad()
    def first_trains(self, x: Tensor, extra: Tensor) -> Tensor:
        """[n, neurons, values of each]: what that layer puts out with `extra` [n, neurons] added to its currents."""
        layout, found = self._interior.layouts[0], []
        assert layout

        def raised(by: Tensor, currents: Tensor) -> Tensor:
            steps = currents.reshape(layout[1], len(by), -1, by.shape[1])
            return (steps + by[:, None].to(currents.device).to(currents.dtype)).view(currents.shape)

        for part, by in zip(x.split(self.batch_size), extra.split(self.batch_size), strict=True):
            with tapping(change=partial(raised, by)) as taps:
                super()._forward(part, None)
            found.append(self._trains(taps, len(part), 1))
        return torch.cat(found)

    def train_gradient(self, x: Tensor, loss: Loss, rows: Tensor) -> Tensor:
        """The gradient of `loss` in what `first_trains` gives."""
        before, self._cut = self._cut, 1
        try:
            return self._slope(x, loss, rows).gradient
        finally:
            self._cut = before

    def _forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        with tapping(cut=self._cut if x.requires_grad else None) as taps:
            logits = super()._forward(x, rows)
        interior, self._taps = self._interior, taps
        for tap in taps if self.emphasis is not None else ():
            hidden = tap.layer < len(interior.layouts) - 1
            if hidden and tap.currents.requires_grad and (layout := interior.layouts[tap.layer]):
                tap.currents.register_hook(partial(self._emphasized, tap.layer, tap.neurons, layout[1]))
        counts = interior.counts
        if not counts or counts.layer is None:
            return logits
        finer, answer = (
            logits + counts.scale * interior.currents(taps, counts.layer, logits),
            logits.argmax(1, True),
        )
        lead = (finer.amax(1, True) - finer.gather(1, answer)).detach()
        return finer.scatter_add(1, answer, (lead + counts.quantum).clamp_min(counts.span))

    def _differentiate(self, value: Tensor, x: Tensor) -> Tensor:
        taps, self._taps = self._taps, []
        if self._cut is None:
            return super()._differentiate(value, x)
        used = [tap for tap in taps if tap.layer == self._cut]
        if not value.requires_grad:
            return torch.zeros_like(self._trains(used, len(x), self._cut))
        found = torch.autograd.grad(value.sum(), [tap.inputs for tap in used], materialize_grads=True)
        gradients = [tap._replace(inputs=each) for tap, each in zip(used, found, strict=True)]
        return self._trains(gradients, len(x), self._cut)

    def _trains(self, taps: list[Tap], samples: int, layer: int) -> Tensor:
        """What the first layer took, by entry, or what the second took, by neuron of the first."""
        interior = self._interior
        inputs = interior.inputs(taps, samples, layer).float()
        if layer:
            return by_entry(inputs, interior.driven, 1)
        assert interior.encoder
        return by_entry(inputs, self._x[0].numel(), interior.encoder.after)

    def _emphasized(self, layer: int, neurons: int, outer: int, gradient: Tensor) -> Tensor:
        assert self.emphasis is not None
        samples = len(self.emphasis)
        if gradient.numel() % (outer * samples * neurons):
            return gradient
        # Each layer reads the factors from another place on.
        places = (torch.arange(neurons) + 97 * layer) % EMPHASES
        # On mps, an integer network computes on the CPU.
        factors = self.emphasis[:, None, places].to(gradient.device).to(gradient.dtype)
        return (gradient.reshape(outer, samples, -1, neurons) * factors).view(gradient.shape)
