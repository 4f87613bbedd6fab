"""What an attack sees of a model.

An attack is one function, `attack(target, x, y, threat, *, setting=default, ...) -> x_adv`. It only
proposes: the audit checks the budget and scores the proposal on the untouched model.

Wherever a method takes `rows`, they are the positions in the attack's `x` of the samples at hand
(default: all of them). An attack drops or adds samples just by passing other rows.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.attacks.route import Route
from spikeproof.attacks.threat import Threat
from spikeproof.attacks.trace import AttackTrace
from spikeproof.nn.faster import FasterForms
from spikeproof.nn.gradients import GradientRun, SpikeGradient

Loss = Callable[[Tensor], Tensor]


class Network(Protocol):
    """A model as the audit has wrapped it."""

    def forward(self, x: Tensor) -> Tensor: ...
    def swapped(self, run: GradientRun) -> AbstractContextManager[object]: ...
    def straight_through(self) -> AbstractContextManager[object]: ...
    def detached_resets(self) -> AbstractContextManager[object]: ...
    def draw(self, seed: int) -> AbstractContextManager[object]: ...


class LossGradient(NamedTuple):
    loss: Tensor
    gradient: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Access:
    """How an attack reaches the model."""

    route: Route = field(default_factory=Route)
    draws: int = 0  # Draws averaged in each call; 0 for a model without randomness.
    held: bool = False  # Every call sees the same draw.
    transfer: bool = False  # The network only stands in for the one that will score.
    batch_size: int = 64
    before_pass: Callable[[], None] | None = None  # May raise to end the attack, so `fooling` is then kept.
    approximate: bool = False  # Gradients may come from a faster form of the model, which rounds otherwise.


class Target:
    """Logits and loss gradients for one run of one attack on the samples `x`, `y`."""

    lifted = False  # The predicted class's logit is raised, so that a margin does not say how near a fall is.

    def __init__(
        self,
        network: Network,
        x: Tensor,
        y: Tensor,
        threat: Threat,
        access: Access | None = None,
        sample_seeds: Sequence[int] | None = None,
    ) -> None:
        self._network, self._x, self._threat, self._access = network, x, threat, access or Access()
        self._seeds = list(range(len(x)) if sample_seeds is None else sample_seeds)
        self._generators: dict[int, torch.Generator] = {}
        self._runs: dict[SpikeGradient, tuple[GradientRun, Tensor]] = {}
        self._all_rows = torch.arange(len(x), device=x.device)
        self._calls = 0
        self._fast = FasterForms(coarse=True)
        self.sharpness = 1.0  # A factor on that of the route's spike gradient, which keeps its statistics.
        self.batch_size = self._access.batch_size
        self.held = bool(self._access.draws) and self._access.held  # Every call sees the same draw.
        self.noisy = bool(self._access.draws) and not self._access.held  # Each call sees other draws.
        self.adaptive = bool((rule := self._access.route.rule) and rule.adaptive)
        self.trace = AttackTrace(y)
        # For an attack that is ended early: each sample's last misclassified iterate, or else its clean input.
        self.fooling, self._y = x.clone() if self._access.before_pass else x, y

    @torch.no_grad()
    def logits(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """[n, ...] -> [n, K], averaged over draws. `n` may exceed the batch size."""
        if len(x) > self.batch_size:
            return torch.cat([self.logits(part) for part in x.split(self.batch_size)])
        draws = max(self._access.draws, 1)
        return torch.stack([self._forward(x, rows) for _ in range(draws)]).mean(0)

    @torch.no_grad()
    def answers(self, x: Tensor) -> Tensor:
        """[n]: the predictions of a model without noise, from its outputs in their own precision."""
        self._count(x)
        return self._network.forward(x).argmax(1)

    def gradient(self, x: Tensor, loss: Loss, rows: Tensor | None = None) -> LossGradient:
        """`loss(logits)`, its gradient in `x` and the logits, each averaged over draws.

        A loss of shape [n] gives a gradient [n, ...]; J losses, [n, J], give [n, J, ...] from one forward
        pass. Non-finite entries are counted and set to zero.
        """
        rows = self._all_rows[: len(x)] if rows is None else rows
        with self._fast.allowed() if self._access.approximate else nullcontext():
            value, gradient, logits = self._slope(x, loss, rows)
        # An attack must not stop on an input that fools only the faster form.
        inexact = self._access.approximate and self._fast.differed(x.device)
        if inexact and (doubted := self.fooled(logits, self._y[rows])).any():
            logits = logits.index_put((doubted,), self.logits(x[doubted], rows[doubted]))
        self.trace.note(rows, logits, gradient)
        if self._access.before_pass:
            wrong = logits.argmax(1) != self._y[rows]
            self.keep_fooling(rows[wrong], x.detach()[wrong])
        return LossGradient(value, gradient.nan_to_num(0.0, 0.0, 0.0), logits)

    def fooled(self, logits: Tensor, y: Tensor) -> Tensor:
        """[n]: whether the attack may stop on each sample. Never after a lucky draw, or on a stand-in."""
        if self._access.transfer or self.noisy:
            return torch.zeros_like(y, dtype=torch.bool)
        return logits.argmax(1) != y

    def keep_fooling(self, rows: Tensor, x: Tensor) -> None:
        """Save misclassified inputs, in case the attack is ended early."""
        if self._access.before_pass:
            self.fooling[rows] = x.to(self.fooling)

    def uniform(self, shape: Sequence[int], rows: Tensor | None = None) -> Tensor:
        """[n, *shape] on [0, 1). Each sample has its own stream, so batching changes no result."""
        chosen = (self._all_rows if rows is None else rows).tolist()
        noise = torch.empty(len(chosen), *shape)
        for position, row in enumerate(chosen):
            if row not in self._generators:
                self._generators[row] = seeds.generator(self._seeds[row])
            noise[position].uniform_(generator=self._generators[row])
        return noise.to(self._x.device)

    def _slope(self, x: Tensor, loss: Loss, rows: Tensor) -> LossGradient:
        return self._backpropagate(x, loss, rows, self._access.route.spike_gradient)

    def _backpropagate(
        self, x: Tensor, loss: Loss, rows: Tensor, spike_gradient: SpikeGradient | None
    ) -> LossGradient:
        run = self._run(spike_gradient, rows) if spike_gradient else None
        through = self._network.straight_through if self._access.route.straight_through else nullcontext
        draws = max(self._access.draws, 1)
        total: list[Tensor] = []
        resets = self._network.detached_resets if self._access.route.detach_reset else nullcontext
        with torch.enable_grad(), resets(), self._network.swapped(run) if run else nullcontext():
            for draw in range(draws):
                if run:
                    run.begin_pass(update=draw == 0)
                leaf = x.detach().requires_grad_()
                with through():
                    logits = self._forward(leaf, rows)
                value = loss(logits)
                parts = [value.detach(), self._differentiate(value, leaf), logits.detach()]
                total = [a + b for a, b in zip(total, parts, strict=True)] if total else parts
                self.trace.backward += value.numel()
        return LossGradient(*(part / draws if draws > 1 else part for part in total))

    def _count(self, x: Tensor) -> None:
        if self._access.before_pass:
            self._access.before_pass()
        self.trace.forward += len(x)

    def _forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        self._count(x)
        if not self._access.draws:
            return self._network.forward(x).float()
        self._calls += not self._access.held
        with self._network.draw(seeds.derive(self._seeds[0], self._calls)):
            if self._access.held and rows is not None:
                # A sample's noise depends on its place in the batch, so each keeps its place.
                return self._network.forward(self._x.index_copy(0, rows, x))[rows].float()
            return self._network.forward(x).float()

    def _run(self, spike_gradient: SpikeGradient, rows: Tensor) -> GradientRun:
        """The spike gradient's statistics, lined up with `rows`."""
        rows = self._all_rows if self._access.held else rows
        run, before = self._runs.get(spike_gradient) or (GradientRun(spike_gradient), rows)
        if spike_gradient.adaptive and not torch.equal(before, rows):
            same = rows[:, None] == before
            stays = same.any(1)
            in_place = torch.arange(len(rows), device=rows.device).clamp_max(len(before) - 1)
            places = torch.where(stays, same.int().argmax(1), in_place)
            if len(rows) != len(before) or not torch.equal(places, in_place):
                run.keep(places)
            if len(new := (~stays).nonzero()[:, 0]):
                run.restart(new)
        run.gradient = spike_gradient.sharpened(self.sharpness) if self.sharpness != 1 else spike_gradient
        self._runs[spike_gradient] = run, rows.clone()
        return run

    def _differentiate(self, value: Tensor, x: Tensor) -> Tensor:
        """Losses are summed over the batch, never averaged: a sample's gradient is the same in any batch."""
        columns = value.reshape(len(x), -1).unbind(1)
        gradients = [
            torch.autograd.grad(
                column.sum(), x, retain_graph=column is not columns[-1], materialize_grads=True
            )[0]
            if column.requires_grad
            else torch.zeros_like(x)
            for column in columns
        ]
        return gradients[0] if value.ndim == 1 else torch.stack(gradients, 1)
