"""The training loop. Every random choice is a function of the seed and the step, so a run resumes exactly."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof import progress, seeds
from spikeproof.data.augment import augment
from spikeproof.data.dataset import Split
from spikeproof.defenses.base import Defense, Step
from spikeproof.errors import InputError, is_out_of_memory
from spikeproof.ranks import on_first_rank, rank, ranks, total
from spikeproof.records import run as files
from spikeproof.runs.resolve import Request
from spikeproof.training.checkpoint import Position, TrainingState
from spikeproof.training.optimizers import rate_factor, set_rates
from spikeproof.training.update import Updater
from spikeproof.training.validation import validate_epoch

SECONDS_BETWEEN_CHECKPOINTS = 120.0
# Reading the loss waits for the device, so it is read only this often.
STEPS_BETWEEN_LOOKS = 25


class OutOfTime(Exception):
    """The deadline has passed. The work so far is stored, and the same call resumes it."""


@dataclass
class Loop:
    request: Request
    folder: Path
    model: nn.Module
    called: nn.Module  # The model as a module from inputs to logits.
    defenses: list[Defense]
    training: Split
    validation: Split
    device: torch.device
    deadline: float = math.inf  # on the clock of `time.monotonic`

    def __post_init__(self) -> None:
        self.recipe = self.request.recipe
        self.update = Updater(self.recipe, self.called, self.defenses, self.request.dataset.spec)
        self.state = TrainingState(self.model, self.update.optimizers)
        self.checkpoint = self.folder / files.CHECKPOINT

    def run(self) -> None:
        if self.checkpoint.exists():
            self.state.restore(self.checkpoint)
            progress.say(f"Resuming {self.folder} after {len(self.state.position.metrics)} epochs.")
        else:
            self._save()
        self.called.train()
        # A run of no epochs, such as a plain conversion, still gets a line with its accuracy.
        numbers = range(1, self.recipe.epochs + 1) if self.recipe.epochs else range(1)
        for epoch in numbers[len(self.state.position.metrics) :]:
            try:
                self._run_epoch(epoch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise InputError(
                    f"{self.device} ran out of memory at a batch_size of {self.recipe.batch_size}. Set "
                    "recompute = true and resume; or raise accumulate or lower batch_size, with --overwrite."
                ) from None
        on_first_rank(lambda: self.state.publish(self.folder, self.recipe.tensorboard))
        on_first_rank(self.checkpoint.unlink)

    def _run_epoch(self, epoch: int) -> None:
        position = self.state.position
        if epoch:
            self._train(epoch)
        started = time.perf_counter()
        scores = validate_epoch(self.recipe, self.called, self.training, self.validation, self.device)
        loss = position.loss_sum / position.batches if epoch else scores.loss
        seconds = round(position.seconds + time.perf_counter() - started, 2)
        line = files.Epoch(epoch=epoch, loss=loss, accuracy=scores.accuracy, gtc=scores.gtc, seconds=seconds)
        self.state.position = Position(metrics=[*position.metrics, line])
        self._save()
        on_first_rank(lambda: self.state.publish(self.folder, self.recipe.tensorboard))
        progress.say(_describe(line, self.recipe.epochs))

    def _train(self, epoch: int) -> None:
        position, order = self.state.position, self._batch_order(epoch)
        batches = self.training.batches(
            order[position.batches :], augment_seed=seeds.derive(self.recipe.seed, epoch)
        )
        losses: list[Tensor] = []
        looked = saved = time.perf_counter()
        with progress.track(f"epoch {epoch}/{self.recipe.epochs}", len(order)) as advance:
            advance(position.batches)
            for number, (x, y) in enumerate(batches, position.batches):
                losses.append(self._step(x, y, epoch, (epoch - 1) * len(order) + number, len(order)))
                advance(1)
                # Ranks' clocks differ, and a study, which alone sets a deadline, never has several.
                late = time.monotonic() >= self.deadline
                if late or len(losses) == STEPS_BETWEEN_LOOKS or number + 1 == len(order):
                    self._count(losses, looked)
                    losses, looked = [], time.perf_counter()
                    if late or on_first_rank(lambda: looked - saved >= SECONDS_BETWEEN_CHECKPOINTS):  # noqa: B023
                        self._save()
                        saved = time.perf_counter()
                    if late:
                        raise OutOfTime

    def _batch_order(self, epoch: int) -> list[Tensor]:
        """This rank's share of each batch. A last batch too small to share out is dropped."""
        order = torch.randperm(
            len(self.training), generator=seeds.generator(self.recipe.seed, "order", epoch)
        )
        batches = [
            b for b in order.split(self.recipe.batch_size) if len(b) >= smallest_batch(self.recipe.accumulate)
        ]
        return [batch.tensor_split(ranks())[rank()] for batch in batches]

    def _step(self, x: Tensor, y: Tensor, epoch: int, number: int, per_epoch: int) -> Tensor:
        recipe, steps = self.recipe, per_epoch * self.recipe.epochs
        seed = seeds.derive(recipe.seed, "step", number, rank())
        generator = seeds.generator(seed, device=self.device)
        changes: dict[str, Any] = dict(recipe.augment) | ({"crop": 0} if self.training.streamed else {})
        x = augment(x.to(self.device), generator, **changes)
        step = Step(
            self.called,
            clean=x,
            x=x,
            y=y.to(self.device),
            threat=self.request.threat,
            generator=generator,
            seed=seed,
            progress=number / steps,
            epoch=epoch,
            epochs=recipe.epochs,
            samples=len(self.training),
            per_step_loss=recipe.loss == "per-step",
            count=steps,
            logit_scale=recipe.logit_scale or 1.0,
            smoothing=recipe.label_smoothing or 0.0,
            memory=self.state.memory,
            spec=self.request.dataset.spec,
        )
        set_rates(self.update.optimizers, rate_factor(recipe, number, steps))
        with seeds.global_seed(seed, "global", device=self.device):
            return self.update(step)

    def _count(self, losses: list[Tensor], started: float) -> None:
        position = self.state.position
        position.loss_sum += float(total(torch.stack(losses).sum())) / ranks()
        position.batches += len(losses)
        # Only now has the device finished these steps.
        position.seconds += time.perf_counter() - started
        if not math.isfinite(position.loss_sum):
            raise self._diverged("loss")

    def _save(self) -> None:
        # A neuron that gets NaN just stays silent, so the loss alone would not tell.
        if not all(tensor.isfinite().all() for tensor in self.model.state_dict().values()):
            raise self._diverged("weights")
        self.state.save(self.checkpoint)

    def _diverged(self, what: str) -> InputError:
        kept = f"The last good checkpoint is kept in {self.checkpoint}. " if self.checkpoint.exists() else ""
        return InputError(
            f"Training stopped: the {what} became non-finite, at a learning_rate of {self.recipe.learning_rate}. "
            f"{kept}Lower the rate or raise warmup, and train with another --out or with --overwrite."
        )


def smallest_batch(accumulate: int) -> int:
    """Batch norm needs two samples in every piece of a batch."""
    return 2 * ranks() * accumulate


def _describe(line: files.Epoch, epochs: int) -> str:
    gtc = "" if line.gtc is None else f", GTC {line.gtc:.2f}"
    scores = f"loss {line.loss:.3f}, validation accuracy {line.accuracy:.1%}{gtc}"
    return f"epoch {line.epoch}/{epochs}: {scores} ({line.seconds:.1f} s)"
