"""Learn2Perturb: learned noise on features (Jeddi, Shafiee, Karg, Scharfenberger and Wong, CVPR 2020)."""

import re
from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.defenses.base import Descend, MakeOptimizer, Step, require_classifier
from spikeproof.defenses.randomized import HalfAdversarial, other_attackers
from spikeproof.defenses.variants import recorded_currents
from spikeproof.errors import InputError
from spikeproof.models.classifier import Classifier, PerStep
from spikeproof.models.resnet import ResidualBlock
from spikeproof.nn.blocks import ConvBlock
from spikeproof.nn.modes import assigned, modules_of
from spikeproof.nn.noise import FeatureNoise
from spikeproof.records.settings import LARGEST, Number


class Learn2Perturb(HalfAdversarial):
    """Adds learned noise θ ⊙ δ to the features, with δ drawn at every pass, at inference too.

    The noise comes after the stem's batch norm and after each block's residual sum. In a plain stack it comes
    before each activation. θ has the shape of one feature map, and no weight decay.

    Each batch makes two updates. First θ alone descends −(γ/τ)·Σ√θ, where τ = 1 + ½ + ... + 1/t in the t-th
    epoch of noise. Then everything descends the loss of `pni`. `Ahmadreza-Jeddi/Learn2Perturb` trains as
    `pni` does, but for 350 epochs, with cuts at 150 and 250.
    """

    conflicts: ClassVar[Mapping[str, str]] = other_attackers("learn2perturb")

    noise_from: Number = Field(10 / 350, ge=0, lt=1)
    """The fraction of the run that trains without noise."""
    attack_from: Number = Field(20 / 350, ge=0, lt=1)
    theta: float = Field(0.25, gt=0, le=LARGEST)
    """Where θ starts."""
    floor: float = Field(0.01, gt=0, le=LARGEST)
    """The least value of θ."""
    gamma: float = Field(1e-4, ge=0, le=LARGEST)
    """The weight γ."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        for low, high in (("noise_from", "attack_from"), ("floor", "theta")):
            if getattr(self, low) > getattr(self, high):
                raise InputError(
                    f"{low} is {getattr(self, low):g}, above {high} at {getattr(self, high):g}. "
                    "Lower the one or raise the other."
                )
        return self

    def modify(self, model: nn.Module) -> None:
        model = require_classifier(model, "learn2perturb")
        layers = [site for name in model.positions for site in _add_sites(model, name)]
        with assigned(layers, "enabled", False), recorded_currents(layers) as features:
            model.shape_after("head")
        for layer in layers:
            layer.theta = nn.Parameter(
                next(model.parameters()).new_full(features[layer].shape[2:], self.theta)
            )

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        return [make([layer.theta for layer in modules_of(model, FeatureNoise)], weight_decay=0.0)]

    def update(self, step: Step, descend: Descend) -> None:
        """A step on θ for the regularizer alone, then one on everything for the loss."""
        if noisy := step.progress >= self.noise_from:
            descend(step, self.regularizer)
        with assigned(modules_of(step.model, FeatureNoise), "enabled", noisy):
            descend(step)

    def regularizer(self, step: Step) -> Tensor:
        """−(γ/τ) Σ√θ, with τ = 1 + ½ + ... + 1/t in the t-th epoch of noise."""
        noisy_epochs = step.epoch - int(self.noise_from * step.epochs + 1e-9)
        tau = sum(1 / t for t in range(1, max(noisy_epochs, 1) + 1))
        roots = [layer.theta.sqrt().sum() for layer in modules_of(step.model, FeatureNoise)]
        return -self.gamma / tau * torch.stack(roots).sum()

    def after_update(self, step: Step) -> None:
        for layer in modules_of(step.model, FeatureNoise):
            layer.theta.clamp_(min=self.floor)


def _add_sites(model: Classifier, position: str) -> list[FeatureNoise]:
    """One site in each block of the stem or a stage: before its last activation, or else at its end."""
    if not re.fullmatch(r"stem|stage\d+", position):
        return []
    stage = model.layers.get_submodule(position)
    if isinstance(stage, PerStep):
        blocks: list[nn.Module] = [PerStep(block) for block in stage] if position != "stem" else [stage]
    else:
        blocks = list(stage) if type(stage) is nn.Sequential else [stage]
    sites = [FeatureNoise(torch.empty(0)) for _ in blocks]
    model.layers.set_submodule(position, nn.Sequential(*map(_with_site, blocks, sites)))
    return sites


def _with_site(block: nn.Module, site: FeatureNoise) -> nn.Module:
    if isinstance(block, ConvBlock | ResidualBlock):
        block.activation = nn.Sequential(site, block.activation)
        return block
    return nn.Sequential(block, site)
