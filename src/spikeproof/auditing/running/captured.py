"""The attacks' passes on a GPU, padded to a few fixed sizes and replayed as CUDA graphs.

A pass is two graphs, forward and backward, so that an attack may put any loss between them. Only
`Adapter.forward` takes this way. Scores come from `deployed`, which stays as it is.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import differ
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.cuda_capture import Recorder
from spikeproof.nn.faster import in_search
from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.modes import unobserved
from spikeproof.nn.random import RandomLayer, random_layers

SHARES_OF_A_BATCH = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
# A capture with its check costs several passes, so a kind of pass must first prove common.
LAUNCHES_BEFORE_CAPTURE = 6
FALLBACK = "The attacks' CUDA graphs were given up, which cost only time."

Forward = Callable[[Tensor], Tensor]


def with_captures(model: Adapter, findings: Findings, stack: ExitStack) -> Adapter:
    """The prepared `model`, with graphs for as long as `stack` lasts if they are safe for it.

    A replay skips Python, and with it a hook, a foreign model's state and the watching of its spikes. Padding
    needs samples that do not affect each other. Autocast's cache does not go with a capture.
    """
    safe = (
        findings.room
        and not model.foreign
        and all(
            check.passed for check in findings.checks if check.name in ("state", "logits", "batch-companions")
        )
        and all(unobserved(module) and "forward" not in vars(module) for module in model.model.modules())
        and not torch.is_autocast_enabled(model.device.type)
    )
    if not safe:
        return model
    capturing = CapturingAdapter(model, findings.batch_size, 2 * findings.room)
    stack.callback(capturing.release)
    return capturing


class CapturingAdapter(Adapter):
    """A pass is padded alike whether it is launched or replayed, so no result depends on what ran before.

    The graphs hold the memory of at most `room` samples together.
    """

    def __init__(self, prepared: Adapter, batch_size: int, room: int) -> None:
        vars(self).update(vars(prepared))
        self._sizes = [math.ceil(share * batch_size) for share in SHARES_OF_A_BATCH]
        self._spiking, self._room, self._recorder = self._neurons(), room, Recorder(self.device)
        self._launches: Counter[Hashable] = Counter()
        self._passes: dict[Hashable, _CapturedPass] = {}

    def forward(self, x: Tensor) -> Tensor:
        rules = tuple((neuron.gradient, neuron.detach_reset) for neuron in self._spiking)
        if not 0 < len(x) <= self._sizes[-1] or any(gradient.rule.batch_dependent for gradient, _ in rules):
            return self.deployed(x)
        size = next(size for size in self._sizes if size >= len(x))
        differentiable = torch.is_grad_enabled() and x.requires_grad
        run = self._spiking[0].swapped if differentiable and self._spiking else None
        kind = size, x.shape[1:], x.dtype, differentiable, rules, run and run.updating, in_search()
        if kind not in self._passes:
            self._launches[kind] += 1
            if self._launches[kind] > LAUNCHES_BEFORE_CAPTURE and size <= self._room:
                self._capture(kind, size, run, x, differentiable)
        captured = self._passes.get(kind)
        return captured(run, x) if captured and captured.serves(run) else self._launch(size, run, x)

    def release(self) -> None:
        self._passes.clear()
        self._launches.clear()
        self._recorder.release()

    def _launch(self, size: int, run: GradientRun | None, x: Tensor) -> Tensor:
        if size == len(x):
            return self.deployed(x)
        rows = torch.arange(size, device=x.device).clamp_max(len(x) - 1)
        if run:
            run.keep(rows)
        logits = self.deployed(torch.cat([x, x.detach()[rows[len(x) :]]]))
        if run:
            run.keep(rows[: len(x)])
        return logits[: len(x)]

    def _capture(
        self, kind: Hashable, size: int, run: GradientRun | None, x: Tensor, differentiable: bool
    ) -> None:
        """Capture on zeros, and keep the graphs if on `x` they do all that a launched pass does."""
        if run and run.gradient.adaptive and not run.tracked:
            return  # An attack's first pass has no statistics to check with.
        if size + sum(len(each.x) for each in self._passes.values()) > self._room:
            self.release()
        effects = partial(self._effects, run, x, differentiable)
        expected = effects(partial(self._launch, size, run))
        try:
            captured = _CapturedPass(
                self, self._recorder, x.new_zeros(size, *x.shape[1:]), differentiable, run
            )
            if any(differ(*pair) for pair in zip(expected, effects(partial(captured, run)), strict=True)):
                raise RuntimeError("A replayed pass differed from a launched one.")
            self._passes[kind] = captured
        except Exception as error:
            self.release()
            self._room = 0
            self.notes.append(f"{FALLBACK} {type(error).__name__}: {' '.join(str(error).split())[:200]}")

    def _effects(
        self, run: GradientRun | None, x: Tensor, differentiable: bool, forward: Forward
    ) -> list[Tensor]:
        """The logits, gradient, statistics and counts of draws after one pass, which is then undone."""
        layers, kept = random_layers(self.model), partial(run.tensors, len(x)) if run else list
        draws, statistics = [layer.draws for layer in layers], [tensor.clone() for tensor in kept()]
        try:
            found = [logits := forward(leaf := x.detach().requires_grad_(differentiable))]
            if differentiable:
                upstream = torch.arange(logits.numel(), device=x.device).cos().view_as(logits).to(logits)
                found += torch.autograd.grad(logits, leaf, upstream)
            found += [*kept(), torch.tensor([1, *(a.draws - b for a, b in zip(layers, draws, strict=True))])]
            # No comparison would see a NaN.
            return [tensor.detach().nan_to_num(0.0, 0.0, 0.0) for tensor in found]
        finally:
            _copy(kept(), statistics)
            for layer, count in zip(layers, draws, strict=True):
                layer.draws = count
            if run:
                run.begin_pass(run.updating)


class _CapturedPass:
    """It has statistics and generators of its own, and each replay borrows the state of the attack's."""

    def __init__(
        self, model: Adapter, recorder: Recorder, x: Tensor, differentiable: bool, like: GradientRun | None
    ) -> None:
        self.x, self.replays = x, 0
        self._run = like and GradientRun(like.gradient)
        self._draws: list[tuple[RandomLayer, torch.Generator]] = []

        def note_draw(layer: RandomLayer, device: torch.device) -> torch.Generator:
            self._draws.append((layer, torch.Generator(device)))
            return self._draws[-1][1]

        def forward(generator_for: Callable[[RandomLayer, torch.device], torch.Generator]) -> Tensor:
            with ExitStack() as stack:
                if like and self._run:
                    self._run.begin_pass(like.updating)
                    stack.enter_context(model.swapped(self._run))
                for layer in random_layers(model.model):
                    vars(layer)["next_generator"] = partial(generator_for, layer)
                    stack.callback(vars(layer).pop, "next_generator")
                return model.deployed(leaf)

        leaf = x.detach().requires_grad_(differentiable)
        # This pass makes the statistics, which a graph would start anew in every replay.
        forward(note_draw)
        generators, leaf = (
            [generator for _, generator in self._draws],
            x.detach().requires_grad_(differentiable),
        )
        with recorder.capturing(generators) as self._forward:
            self._logits = forward(lambda *_: generators.pop(0))
        if differentiable:
            self._upstream = torch.zeros_like(self._logits)
            with recorder.capturing(after=self._forward) as self._backward:
                # Retained, so that one forward pass can serve several losses.
                (self._gradient,) = torch.autograd.grad(self._logits, leaf, self._upstream, retain_graph=True)

    def serves(self, run: GradientRun | None) -> bool:
        """Not for the pass that makes an attack's statistics."""
        return not (run and self._run) or run.tracked == self._run.tracked

    def __call__(self, run: GradientRun | None, x: Tensor) -> Tensor:
        return _Replay.apply(x, self, run)

    def forward(self, run: GradientRun | None, x: Tensor) -> Tensor:
        own, lent = (each.tensors(len(x)) if each else [] for each in (self._run, run))
        self.x[: len(x)].copy_(x)
        _copy(own, lent)
        for layer, generator in self._draws:
            generator.set_state(layer.next_generator(generator.device).get_state())
        self._forward.replay()
        self.replays += 1
        _copy(lent, own)
        return self._logits[: len(x)].clone()

    def backward(self, upstream: Tensor) -> Tensor:
        self._upstream[: len(upstream)].copy_(upstream)
        self._backward.replay()
        return self._gradient[: len(upstream)].clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, captured: _CapturedPass, run: GradientRun | None) -> Tensor:
        logits = captured.forward(run, x)
        ctx.captured, ctx.number = captured, captured.replays
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.number != ctx.captured.replays:
            raise RuntimeError(
                "A later pass has overwritten this one. Take each gradient before the next pass."
            )
        return ctx.captured.backward(upstream), None, None


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
