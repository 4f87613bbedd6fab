"""What happens to one batch: the defenses craft it, and the optimizers descend their loss."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from spikeproof import seeds
from spikeproof.defenses.base import Defense, Descend, Step
from spikeproof.graph.integer.fine_tuning import ROUNDING_START, WeightRounding
from spikeproof.models.classifier import Classifier
from spikeproof.nn.kernels import processor
from spikeproof.ranks import average_buffers, ranks
from spikeproof.records.input import InputSpec
from spikeproof.runs.recipe import Recipe
from spikeproof.training.captured import CapturedSteps, can_capture, phase_of
from spikeproof.training.optimizers import all_optimizers

Objective = Callable[[Step], Tensor]


def precision_on(recipe: Recipe, device: torch.device) -> str:
    """The recipe's precision, unless this is a CPU that would emulate bfloat16, several times as slowly."""
    return "float32" if device.type == "cpu" and not processor.multiplies_bfloat16() else recipe.precision


class Updater:
    def __init__(
        self, recipe: Recipe, model: nn.Module, defenses: list[Defense], spec: InputSpec | None = None
    ) -> None:
        self.recipe, self.model, self.defenses = recipe, model, defenses
        self.optimizers = all_optimizers(recipe, model, defenses)
        if precision_on(recipe, next(model.parameters()).device) != recipe.precision:
            warnings.warn("This processor has no bfloat16, so the run trains in float32.", stacklevel=2)
        self._losses: list[Tensor] = []
        self._runner: nn.Module = _ObjectiveRunner(model)
        self._captured = CapturedSteps(recipe.batch_size) if can_capture(recipe, model, defenses) else None
        self._rounding = WeightRounding(model, recipe.bits, spec) if recipe.bits else None
        if ranks() > 1:
            # A defense may leave parameters out of a pass, during a warm-up or in a second update,
            # and a user's model may have some that it never uses.
            may_skip = bool(defenses) or not isinstance(model, Classifier)
            self._runner = DistributedDataParallel(
                self._runner, find_unused_parameters=may_skip, **_without_buffer_broadcast()
            )

    def __call__(self, step: Step) -> Tensor:
        """Train on one batch and return its loss, without waiting for the device."""
        if self._rounding is None or (step.progress < ROUNDING_START and not self.recipe.init):
            return self._train(step)
        self._rounding.begin(step.clean, step.memory)
        loss = self._train(step)
        self._rounding(step.clean, step.memory)
        return loss

    def _train(self, step: Step) -> Tensor:
        if self._captured and (phase := phase_of(step, self.defenses)) is not None:
            # A replayable defense descends once, so the move can follow its update.
            loss = self._captured(partial(self._update, self._differentiate), step, phase)
            self._move(step)
            return loss
        loss = self._update(self._descend, step)
        with torch.no_grad():
            average_buffers(self.model)
        return loss

    def _update(self, descend: Descend, step: Step) -> Tensor:
        self._losses = []
        step = self._crafted(step)
        for defense in self.defenses:
            descend = _through(defense, descend)
        descend(step)
        return torch.stack(self._losses).mean() if self._losses else step.x.new_zeros(())

    def _crafted(self, step: Step) -> Step:
        for defense in self.defenses:
            with self._precision(step):
                crafted = [defense.craft(part) for part in self._parts(step)]
            step = replace(step, x=crafted[0] if len(crafted) == 1 else torch.cat(crafted))
        return step

    def _whole_loss(self, step: Step) -> Tensor:
        loss = step.task_loss(step.logits)
        for defense in self.defenses:
            loss = defense.loss(step, loss)
        self._losses.append(loss.detach())
        return loss

    def _descend(self, step: Step, objective: Objective | None = None) -> None:
        self._differentiate(step, objective)
        self._move(step)

    def _differentiate(self, step: Step, objective: Objective | None = None) -> None:
        self.model.zero_grad()
        parts = self._parts(step)
        for part in parts:
            postponed = isinstance(self._runner, DistributedDataParallel) and part is not parts[-1]
            with self._runner.no_sync() if postponed else nullcontext():  # type: ignore[operator]
                with self._precision(step):
                    loss = self._runner(lambda part=part: (objective or self._whole_loss)(part))
                (loss * (len(part.y) / len(step.y))).backward()

    def _move(self, step: Step) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        with torch.no_grad():
            for defense in self.defenses:
                defense.after_update(step)

    def _parts(self, step: Step) -> list[Step]:
        """The batch in `accumulate` pieces, each with no cached logits."""
        if self.recipe.accumulate == 1:
            return [replace(step)]
        pieces = zip(
            *(t.tensor_split(self.recipe.accumulate) for t in (step.clean, step.x, step.y)), strict=True
        )
        return [
            replace(step, clean=clean, x=x, y=y, seed=seeds.derive(step.seed, number))
            for number, (clean, x, y) in enumerate(pieces)
        ]

    def _precision(self, step: Step) -> AbstractContextManager[object]:
        if precision_on(self.recipe, step.x.device) == "float32":
            return nullcontext()
        # The cache would hand a cast made while the weights were frozen, in an attack, to the training pass.
        return torch.autocast(step.x.device.type, torch.bfloat16, cache_enabled=False)


class _ObjectiveRunner(nn.Module):
    """To DistributedDataParallel a whole objective is one forward pass, however many it really makes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()


def _without_buffer_broadcast() -> dict[str, Any]:
    """Buffers are averaged instead. Newer releases of PyTorch have renamed the argument."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def _through(defense: Defense, inner: Descend) -> Descend:
    def descend(step: Step, objective: Objective | None = None) -> None:
        if objective:
            inner(step, objective)
        else:
            defense.update(step, inner)

    return descend
