"""What a defense can do to training. Every hook is optional, and the loop names no defense."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.attacks.threat import Threat
from spikeproof.data.dataset import Split
from spikeproof.errors import InputError
from spikeproof.models.classifier import Classifier, is_spiking, step_logits
from spikeproof.records.input import InputSpec
from spikeproof.records.settings import Settings


@dataclass
class Step:
    """One batch on its way through the defenses. `dataclasses.replace(step, x=...)` gives a variant."""

    model: nn.Module
    clean: Tensor  # the augmented inputs
    x: Tensor  # the inputs to train on: `clean`, unless a defense has crafted others
    y: Tensor
    threat: Threat  # the recipe's norm and ε
    generator: torch.Generator  # on the inputs' device; seeded by the step, so a resumed run repeats it
    seed: int = 0  # likewise
    progress: float = 0.0  # the fraction of the run that is done
    epoch: int = 1
    epochs: int = 1
    samples: int = 1  # in the training set
    per_step_loss: bool = True
    memory: dict[str, Tensor] = field(default_factory=dict)  # lasts between steps, and is checkpointed
    count: int = 1  # of the steps in the whole run
    logit_scale: float = 1.0
    smoothing: float = 0.0  # of the labels
    spec: InputSpec | None = None  # what the inputs are
    chip: Callable[[], AbstractContextManager[object]] = nullcontext  # entered around each pass of the model
    clock: Tensor | None = None  # `progress` in a CUDA graph, which would hold a plain number at one value

    @classmethod
    def of(cls, step: "Step", **changes: Any) -> Self:
        """The same batch as a step of this class."""
        return cls(**{each.name: getattr(step, each.name) for each in fields(Step)} | changes)

    @cached_property
    def logits(self) -> Tensor:
        """[T, N, classes] on `x`. The forward pass runs once, when this is first read."""
        return self.logits_on(self.x)

    def logits_on(self, x: Tensor) -> Tensor:
        with self.chip():
            return self.scaled(step_logits(self.model, x))

    def share_of(self, warmup: float) -> Any:
        """How much of the run's first fraction `warmup` is done. In a CUDA graph it is a tensor."""
        if not warmup:
            return 1.0
        return min(1.0, self.progress / warmup) if self.clock is None else (self.clock / warmup).clamp(max=1)

    def scaled(self, logits: Tensor) -> Tensor:
        return logits.float() if self.logit_scale == 1 else self.logit_scale * logits.float()

    def task_loss(self, logits: Tensor) -> Tensor:
        """The recipe's cross-entropy of [T, N, classes] logits."""
        return cross_entropy(logits, self.y, self.per_step_loss, self.smoothing)


def cross_entropy(logits: Tensor, y: Tensor, per_step: bool = True, smoothing: float = 0.0) -> Tensor:
    """The mean over steps of the cross-entropy, or else the cross-entropy of the mean logits."""
    logits, y = (logits.flatten(0, 1), y.repeat(len(logits))) if per_step else (logits.mean(0), y)
    return nn.functional.cross_entropy(logits, y, label_smoothing=smoothing)


class Descend(Protocol):
    def __call__(self, step: Step, objective: Callable[[Step], Tensor] | None = None) -> None:
        """One backward pass and optimizer update, on `objective` or else on the defenses' whole loss."""


class MakeOptimizer(Protocol):
    def __call__(self, parameters: Iterable[Tensor], **changes: float) -> Optimizer:
        """The recipe's kind of optimizer, with `lr` or `weight_decay` changed."""


@dataclass(frozen=True)
class Preparation:
    training: Split
    batch_size: int
    device: torch.device
    load_reference: Callable[[str | None, dict[str, Any]], nn.Module]

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The training data once, in order and without augmentation."""
        for x, y in self.training.batches(torch.arange(len(self.training)).split(self.batch_size)):
            yield x.to(self.device), y.to(self.device)

    def reference(self, run: str | None = None, **changes: Any) -> nn.Module:
        """The model of `run`; or else this recipe without defenses and with `changes`, trained now."""
        return self.load_reference(run, changes).to(self.device)


class Traits(Settings):
    """What training asks of a defense besides its hooks, so that it needs no list of defenses."""

    # Whether its passes launch the same kernels for every batch and draw only from the step's generator or the
    # global one, so that a CUDA graph can replay them. Each class says so itself: a subclass does not inherit it.
    replayable_steps: ClassVar[bool] = False
    # Whether its `craft`, if it has one, needs the recipe's ε.
    crafts_attacks: ClassVar[bool] = True

    def phase(self, step: Step) -> Hashable:
        """One CUDA graph can replay the passes of all steps of a phase, and none those whose phase is None."""
        return "whole"

    def own_budgets(self) -> list[float]:
        """Each ε that it uses in place of the recipe's. They are checked as that one is."""
        return []

    def check_threat(self, name: str, threat: Threat) -> None:
        """Refuse the recipe's norm and ε, if the defense called `name` cannot train against them."""

    def check_users_model(self, name: str, model: nn.Module, x: Tensor) -> None:
        """Refuse a model that is not built in, if the defense called `name` would not work on it. x: two samples."""


class Defense(Traits):
    """Subclass this. Annotated class attributes are its settings; the hooks run in the order below."""

    # Recipe keys that the method's authors set otherwise than our defaults. The user's own values win.
    recipe_defaults: ClassVar[Mapping[str, Any]] = {}
    # Defenses that this one makes no sense with, each with the reason.
    conflicts: ClassVar[Mapping[str, str]] = {}

    def rules_out(self) -> Mapping[str, str]:
        """Its `conflicts`, with any that follow from its settings."""
        return self.conflicts

    def modify(self, model: nn.Module) -> None:
        """Change the fresh model in place, or raise InputError. Runs again whenever the run is loaded."""

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        """Learn from the data, once, before the first step. Keep the result in the model's buffers."""

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        """Optimizers for parameters that the main one must leave alone. They follow the run's schedule."""
        return []

    def craft(self, step: Step) -> Tensor:
        """The inputs to train on."""
        return step.x

    def update(self, step: Step, descend: Descend) -> None:
        """Override to update more than once per batch."""
        descend(step)

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        """The loss to descend, given the loss so far."""
        return loss

    def after_update(self, step: Step) -> None:
        """Runs without gradients after every update: the place for projections."""


def require_classifier(model: nn.Module, defense: str) -> Classifier:
    if not isinstance(model, Classifier):
        raise InputError(
            f"{defense} changes the layers of a built-in model, and cannot see into {type(model).__name__}. "
            "Use a model from `spikeproof list`, or one that `spikeproof.build` made."
        )
    return model


def require_spiking(model: nn.Module, defense: str) -> Classifier:
    classifier = require_classifier(model, defense)
    if not is_spiking(classifier):
        raise InputError(
            f"{defense} works on the time steps of a spiking network, and a ReLU network has none. "
            "Use a spiking model, such as spiking-convnet."
        )
    return classifier
