"""Batch norm as one product and one sum for each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor


def scale_and_shift(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Batch norm is scale·x + shift. On a CPU PyTorch computes both, so that they are its own to the last bit."""
    if weight.is_cuda:
        scale = weight * (variance + eps).rsqrt()
        return scale, bias.addcmul(scale, mean, value=-1)
    zeros = torch.zeros_like(mean)
    scale = F.batch_norm(torch.ones_like(mean)[None], zeros, variance, weight, None, eps=eps)
    return scale[0], F.batch_norm(zeros[None], mean, variance, weight, bias, eps=eps)[0]
