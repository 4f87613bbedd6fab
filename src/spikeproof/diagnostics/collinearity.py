"""Gradient temporal collinearity (GTC): Eq. 3, 4 and 15 of the STOD paper."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from spikeproof.defenses.base import cross_entropy
from spikeproof.models.classifier import step_logits
from spikeproof.nn.modes import keeping_buffers
from spikeproof.nn.orthogonal import OrthogonalKernels
from spikeproof.nn.random import seeded_draws


def network_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trained parameters, but for STOD's kernels: each of those belongs to one step by construction."""
    kernels = {id(m.kernels) for m in model.modules() if isinstance(m, OrthogonalKernels)}
    return {name: p for name, p in model.named_parameters() if p.requires_grad and id(p) not in kernels}


def by_step(outputs: Sequence[Tensor], slopes: Sequence[Tensor], variables: Sequence[Tensor]) -> list[Tensor]:
    """For each variable, [T, size]: what reaches it from each step of the `outputs` [T, ...], given their `slopes`."""
    steps = []
    for t in range(len(outputs[-1])):
        now, upstream = [output[t] for output in outputs], [slope[t] for slope in slopes]
        steps.append(torch.autograd.grad(now, variables, upstream, retain_graph=True, materialize_grads=True))
    return [torch.stack([part.flatten() for part in parts]) for parts in zip(*steps, strict=True)]


def step_components(model: nn.Module, x: Tensor, y: Tensor, per_step_loss: bool = True) -> dict[str, Tensor]:
    """G[t] = (∂L/∂z[t])·∂z[t]/∂θ for each parameter, as [T, size]. The G[t] sum to the gradient."""
    weights = network_weights(model)
    with torch.enable_grad():
        logits = step_logits(model, x)
        slopes = torch.autograd.grad(cross_entropy(logits, y, per_step_loss), logits)
        return dict(zip(weights, by_step([logits], slopes, [*weights.values()]), strict=True))


def cosine_matrix(components: Iterable[Tensor]) -> Tensor:
    """Eq. 3 for every pair of steps, [T, T], over the given [T, size] pieces. A zero component gives 0."""
    gram = torch.stack([piece @ piece.T for piece in components]).sum(0).cpu().double()
    lengths = gram.diagonal().sqrt().clamp_min(1e-30)
    return gram / lengths[:, None] / lengths


def mean_collinearity(cosines: Tensor) -> float:
    """Eq. 4: the mean over pairs of different steps."""
    rows, columns = torch.triu_indices(len(cosines), len(cosines), offset=1)
    return float(cosines[rows, columns].mean())


def gtc(
    model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], per_step_loss: bool = True
) -> float | None:
    """Definition 2 over `batches`, in the mode that the model is in. None for a model with a single step."""
    values = []
    with keeping_buffers(model), seeded_draws(model, 0):
        for x, y in batches:
            cosines = cosine_matrix(step_components(model, x, y, per_step_loss).values())
            if len(cosines) < 2:
                return None
            values.append(mean_collinearity(cosines))
    return sum(values) / len(values) if values else None
