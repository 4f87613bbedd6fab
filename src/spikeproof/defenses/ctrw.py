"""Constrained Trainable Random Weight (Ma, Dong and Xu, NeurIPS 2023)."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from pydantic import Field, model_validator
from torch import Tensor, nn

from spikeproof import progress
from spikeproof.defenses.base import Defense, Descend, Preparation, Step
from spikeproof.defenses.ctrw_bounds import HIGHEST, Formula, derived_ceiling, derived_floor
from spikeproof.errors import InputError, unknown
from spikeproof.models.classifier import Classifier
from spikeproof.nn.ctrw import DEFAULT_CEILING, DEFAULT_FLOOR, RandomWeight
from spikeproof.nn.modes import modules_of
from spikeproof.ranks import ranks
from spikeproof.records.settings import LARGEST, Number

CALIBRATION_SAMPLES = 32


class Ctrw(Defense):
    """Multiplies one tensor by W = μ + σ ⊙ δ, with δ drawn anew at every pass, at inference too.

    μ and σ are trained, and σ is held between a floor and a ceiling. Each bound is either given or derived.
    Derived bounds depend on the weights, so they are worked out before training and again at each epoch.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {"at": {"steps": 10}}

    position: str = "input"
    """Which tensor is multiplied: the normalized `input`, or the output of `stem`, `stage1`, `stage2` and so
    on.
    """
    per_step: bool = False
    """Draw anew at each time step, in place of one draw that lasts for all of them."""
    shared: bool = False
    """Use one draw for the whole batch, as the authors' code does, in place of one for each sample."""
    floor: Number | None = Field(None, ge=0, le=HIGHEST)
    """The least value of every σ. The default is 2/3, which is the authors' 2048 over 3072 elements."""
    ceiling: Number | None = Field(None, ge=0, le=1e6)
    """The greatest average of σ. The default is 2. Times the number of elements, it is the paper's bound on
    Σσ.
    """
    eps_r: float | None = Field(None, gt=0, lt=1)
    """With `alpha`, derives the floor: the cosine that two draws should stay below."""
    alpha: float | None = Field(None, ge=-8, le=8)
    """They should do so with probability F(α), where F is the standard normal distribution function."""
    eps_y: float | None = Field(None, gt=0, le=LARGEST)
    """With `beta`, derives the ceiling: how far the leading logit may differ between two draws."""
    beta: float | None = Field(None, gt=0, le=LARGEST)
    """It should stay within that with probability F(β/√2)."""
    formula: Formula = "printed"
    """Whether to derive the bounds by the supplement's equations as printed, or by corrected ones."""

    @model_validator(mode="after")
    def _one_source_for_each_bound(self) -> Self:
        for bound, pair, default in (
            ("floor", ("eps_r", "alpha"), DEFAULT_FLOOR),
            ("ceiling", ("eps_y", "beta"), DEFAULT_CEILING),
        ):
            given = [key for key in (bound, *pair) if getattr(self, key) is not None]
            if not given:
                setattr(self, bound, default)
            elif given not in ([bound], list(pair)):
                raise InputError(
                    f"Found {', '.join(given)}. Give either {bound}, or both {' and '.join(pair)}."
                )
        if self.formula == "printed" and self.alpha is not None and self.alpha >= 0:
            raise InputError(
                f"alpha is {self.alpha:g}, and Eq. 1 is a lower bound only for a negative one. "
                'Give one below 0, or set formula = "corrected", which takes either sign.'
            )
        return self

    def modify(self, model: nn.Module) -> None:
        if not isinstance(model, Classifier):
            self._check_own_layers(model)
            return
        previous = self._previous_layer(model)
        steps, *shape = model.shape_after(previous)
        if self.per_step and steps < 2:
            raise InputError(
                "ctrw.per_step draws anew at each time step, and this model has only one. "
                "Use a spiking model with steps of 2 or more, or leave per_step out."
            )
        layer = RandomWeight(shape, per_step=self.per_step, shared=self.shared)
        self._start_within(layer, self._floor(layer), HIGHEST if self.ceiling is None else self.ceiling)
        model.insert_after(previous, "ctrw", layer)

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        if not isinstance(model, Classifier):
            return
        (layer,) = modules_of(model, RandomWeight)
        x, _ = next(preparation.batches())
        self._start_within(layer, self._floor(layer), self._ceiling(model, layer, x))
        if self._derives:
            progress.say(f"CTRW starts with {self._describe(float(layer.floor), float(layer.ceiling))}.")
        if self._derives and self.formula == "printed":
            warnings.warn(
                "As printed, Eq. 1 and Eq. 20 need not give the probabilities that they promise. "
                'ctrw.formula = "corrected" does: see docs/methods/ctrw.md.',
                stacklevel=1,
            )

    def update(self, step: Step, descend: Descend) -> None:
        if self._derives and step.epoch > 1 and math.isclose(step.progress * step.epochs, step.epoch - 1):
            self._derive_again(step)
        descend(step)

    def after_update(self, step: Step) -> None:
        for layer in modules_of(step.model, RandomWeight):
            layer.project()

    @property
    def _derives(self) -> bool:
        return self.floor is None or self.ceiling is None

    def _floor(self, layer: RandomWeight) -> float:
        if self.floor is not None:
            return self.floor
        assert self.eps_r is not None and self.alpha is not None
        return derived_floor(layer.mean, self.eps_r, self.alpha, self.formula)

    def _ceiling(self, model: nn.Module, layer: RandomWeight, x: Tensor) -> float:
        if self.ceiling is not None:
            return self.ceiling
        assert self.eps_y is not None and self.beta is not None
        ceiling = derived_ceiling(model, layer, x[:CALIBRATION_SAMPLES], self.eps_y, self.beta, self.formula)
        if ranks() == 1:
            return ceiling
        # Each rank saw other samples, and all must project σ alike.
        lowest = torch.tensor(ceiling, device=x.device)
        dist.all_reduce(lowest, dist.ReduceOp.MIN)
        return float(lowest)

    def _start_within(self, layer: RandomWeight, floor: float, ceiling: float) -> None:
        if floor > ceiling:
            raise InputError(
                f"CTRW's bounds cross: no σ has both {self._describe(floor, ceiling)}. "
                "Lower the floor or raise the ceiling; a larger eps_r or eps_y does that for a derived one."
            )
        layer.set_bounds(floor, ceiling)

    def _derive_again(self, step: Step) -> None:
        """Bounds that come to cross do not end the run. The floor wins, unless the ceiling was a number."""
        (layer,) = modules_of(step.model, RandomWeight)
        floor, ceiling = self._floor(layer), self._ceiling(step.model, layer, step.clean)
        if floor > ceiling:
            kept = floor if self.ceiling is None else ceiling
            warnings.warn(
                f"CTRW's bounds have crossed, with {self._describe(floor, ceiling)}. "
                f"Epoch {step.epoch} holds σ at {kept:.4g}, which meets only one of them.",
                stacklevel=1,
            )
            floor = ceiling = kept
        layer.set_bounds(floor, ceiling)

    def _describe(self, floor: float, ceiling: float) -> str:
        lower = f"eps_r = {self.eps_r}, alpha = {self.alpha}" if self.floor is None else "ctrw.floor"
        upper = f"eps_y = {self.eps_y}, beta = {self.beta}" if self.ceiling is None else "ctrw.ceiling"
        return f"a floor of {floor:.4g} ({lower}) and an average of at most {ceiling:.4g} ({upper})"

    def _previous_layer(self, model: Classifier) -> str:
        """The input is taken as the stem gets it, so STOD's regularizer sees no noise."""
        names = model.positions
        places = {"input": names[names.index("stem") - 1]}
        places |= {name: name for name in names if re.fullmatch(r"stem|stage\d+", name)}
        if self.position not in places:
            raise unknown("ctrw.position", self.position, places)
        return places[self.position]

    def _check_own_layers(self, model: nn.Module) -> None:
        if not modules_of(model, RandomWeight):
            raise InputError(
                f"ctrw cannot place its layer in {type(model).__name__}, which is no built-in model. "
                "Put a spikeproof.nn.RandomWeight in it, and ctrw will keep that within its bounds."
            )
        if self.model_dump() != Ctrw.model_validate({}).model_dump():
            raise InputError(
                f"ctrw's settings do not reach the RandomWeight in {type(model).__name__}. "
                "Give them to its constructor."
            )
