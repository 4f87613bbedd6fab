"""Adv-BNN: adversarial training of a Bayesian network (Liu, Li, Wu and Hsieh, ICLR 2019)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, register_parametrization

from spikeproof.defenses.at import OnAdversarialInputs
from spikeproof.defenses.base import Step
from spikeproof.defenses.randomized import WEIGHTED, other_attackers, weighted_layers
from spikeproof.nn.noise import GaussianPosterior
from spikeproof.records.settings import LARGEST

BAYESIAN = (*WEIGHTED, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class AdvBnn(OnAdversarialInputs):
    """Each weight and bias is μ + exp(s)·δ, with δ drawn at every pass, at inference too.

    The loss is the adversarial cross-entropy plus α/N times the KL divergence from the prior, for N training
    samples. μ starts as the model's own weights, so `--init` works.

    The authors' CIFAR-10 script (`xuanqing94/BayesianDefense`) has `alpha = 1`, `kl = "last"` and `step_size
    = 0.007`. Over all layers α = 1 costs much accuracy on a small data set, so the default is the 0.02 that
    they give for ImageNet-143. They predict from the mean of 50 draws, whereas the audit scores single draws.
    """

    # The KL term is this method's weight decay.
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "weight_decay": 0.0,
    }
    conflicts: ClassVar[Mapping[str, str]] = other_attackers("adv-bnn")

    steps: int = Field(10, ge=1, le=1000)
    random_start: bool = False
    draws: Literal["fixed", "fresh"] = "fresh"
    prior: float = Field(0.05, gt=0, le=LARGEST)
    """The prior's deviation, which is also where exp(s) starts."""
    alpha: float = Field(0.02, ge=0, le=LARGEST)
    """The weight α of the KL divergence. At 1, short runs underfit."""
    kl: Literal["all", "last"] = "all"
    """The layers whose KL divergence counts."""

    def modify(self, model: nn.Module) -> None:
        for layer in weighted_layers(model, "adv-bnn", BAYESIAN):
            for name, mean in list(layer.named_parameters(recurse=False)):
                if name in ("weight", "bias"):
                    register_parametrization(layer, name, GaussianPosterior(mean, self.prior))

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        return super().loss(step, loss) + self.alpha / step.samples * self.divergence(step.model)

    def divergence(self, model: nn.Module) -> Tensor:
        scope = model if self.kl == "all" else weighted_layers(model, "adv-bnn", WEIGHTED)[-1]
        terms = [
            posterior.divergence(tensor.get_parameter("original"), self.prior)
            for tensor in scope.modules()
            if isinstance(tensor, ParametrizationList)
            for posterior in tensor
            if isinstance(posterior, GaussianPosterior)
        ]
        return torch.stack(terms).sum()
