"""Gaussian noise from a layer's own stream, on weights and on features."""

import math

import torch
from torch import Tensor, nn

from spikeproof.nn.blocks import over_time
from spikeproof.nn.random import RandomLayer


class ParametricNoise(RandomLayer):
    """PNI's parametrization: W + a·n, with n ~ N(0, std(W)²). No gradient flows through std(W)."""

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale)

    def forward(self, weight: Tensor) -> Tensor:
        spread = weight.detach().std(correction=int(weight.numel() > 1))
        return weight.addcmul(self.scale * spread, self.normal(weight.shape, like=weight))


class GaussianPosterior(RandomLayer):
    """Adv-BNN's parametrization: μ + exp(s)·e, with e standard normal."""

    def __init__(self, mean: Tensor, deviation: float) -> None:
        super().__init__()
        self.log_deviation = nn.Parameter(torch.full_like(mean, math.log(deviation)))

    def forward(self, mean: Tensor) -> Tensor:
        return mean.addcmul(self.log_deviation.exp(), self.normal(mean.shape, like=mean))

    def divergence(self, mean: Tensor, prior: float) -> Tensor:
        """KL(N(μ, exp(s)²) ‖ N(0, prior²)), summed over the elements."""
        log_ratio = self.log_deviation - math.log(prior)
        return (((2 * log_ratio).exp() + (mean / prior).square() - 1) / 2 - log_ratio).sum()


class FeatureNoise(RandomLayer):
    """Learn2Perturb's layer: h + θ ⊙ e on [T, N, *θ.shape], with one draw for all samples and steps."""

    def __init__(self, theta: Tensor) -> None:
        super().__init__()
        self.theta = nn.Parameter(theta)
        self.enabled = True

    def forward(self, h: Tensor) -> Tensor:
        if not self.enabled:
            return h
        noise = self.theta * self.normal(self.theta.shape, like=self.theta)
        return over_time(noise.to(h.dtype).add, h)
