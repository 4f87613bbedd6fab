"""Replaying a batch's passes as one CUDA graph. At small batches, launching kernels takes longer than they run."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from spikeproof import progress
from spikeproof.cuda_capture import Recorder
from spikeproof.defenses.base import Defense, Step
from spikeproof.models.catalog import MODELS
from spikeproof.nn.random import random_layers
from spikeproof.ranks import ranks
from spikeproof.runs.recipe import Recipe

# Kernels are compiled and libraries set up at first use, which a capture does not allow.
CALLS_BEFORE_CAPTURE = 2
# A graph keeps its own copy of a step's memory. A step that large has nothing to gain from it.
MOST_OF_THE_MEMORY = 0.25

Passes = Callable[[Step], Tensor]


def can_capture(recipe: Recipe, model: nn.Module, defenses: Sequence[Defense]) -> bool:
    return (
        recipe.cuda_graph
        and recipe.model in MODELS
        and (ranks(), recipe.accumulate, recipe.recompute, recipe.bits) == (1, 1, False, None)
        and all(vars(type(defense)).get("replayable_steps") for defense in defenses)
        and not random_layers(model)
    )


def phase_of(step: Step, defenses: Sequence[Defense]) -> Hashable:
    """What the steps that one graph can replay have in common. None if this one must be launched."""
    phases = tuple(defense.phase(step) for defense in defenses)
    return phases if step.x.is_cuda and None not in phases else None


class CapturedSteps:
    """Does what `passes` does, bit for bit: it leaves the gradients on the model and gives the loss."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._calls = batch_size, 0
        self._captured: _Captured | None = None
        self._phase: Hashable = None

    def __call__(self, passes: Passes, step: Step, phase: Hashable) -> Tensor:
        if phase != self._phase:
            self._phase, self._calls, self._captured = phase, 0, None
        if len(step.y) != self._batch_size:
            return passes(step)
        self._calls += 1
        roomy = self._calls <= CALLS_BEFORE_CAPTURE + 1 and _has_room(step.x.device)
        if roomy and self._calls > CALLS_BEFORE_CAPTURE:
            recorder = Recorder(step.x.device)
            try:
                self._captured = _Captured(passes, step, recorder)
            except RuntimeError as error:
                # A capture computes nothing, so the step can still be launched.
                recorder.release()
                progress.say(f"Training goes on without a CUDA graph, which costs only time. {error}")
        return (self._captured or passes)(step)


def _has_room(device: torch.device) -> bool:
    """Whether a graph fits in memory, judged by the peak of the one step since the last call."""
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak < MOST_OF_THE_MEMORY * torch.cuda.get_device_properties(device).total_memory


class _Captured:
    def __init__(self, passes: Passes, step: Step, recorder: Recorder) -> None:
        x, generator = step.x.clone(), torch.Generator(step.x.device)
        self._clock = x.new_zeros((), dtype=torch.float64)
        self.step = replace(step, clean=x, x=x, y=step.y.clone(), generator=generator, clock=self._clock)
        step.model.zero_grad()
        with recorder.capturing([generator]) as self._graph:
            self._loss = passes(self.step)
        self._gradients = [(parameter, parameter.grad) for parameter in step.model.parameters()]

    def __call__(self, step: Step) -> Tensor:
        self.step.x.copy_(step.x)
        self.step.y.copy_(step.y)
        self._clock.fill_(step.progress)
        self.step.generator.set_state(step.generator.get_state())
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss.clone()
