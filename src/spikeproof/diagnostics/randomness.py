"""How far two draws of a randomized model differ: the quantities that CTRW's two bounds control."""

import torch
from torch import Tensor, nn

from spikeproof.diagnostics.collinearity import cosine_matrix
from spikeproof.diagnostics.observing import histogram, names_of
from spikeproof.nn.ctrw import RandomWeight
from spikeproof.nn.modes import frozen
from spikeproof.nn.random import random_layers
from spikeproof.records.diagnosis import Randomness, RandomWeights

DRAWS = 16


@torch.no_grad()
def is_random(model: nn.Module, x: Tensor) -> bool:
    return bool(random_layers(model)) or not torch.allclose(model(x), model(x), atol=1e-5)


def measure_randomness(model: nn.Module, x: Tensor, y: Tensor) -> Randomness:
    with frozen(model):
        logits, gradients = map(
            torch.stack, zip(*(_one_draw(model, x, y) for _ in range(DRAWS)), strict=True)
        )
    cosines = torch.cat([_pair_cosines(sample) for sample in gradients.transpose(0, 1)])
    true_logits, answers = logits[:, torch.arange(len(y)), y.cpu()], logits.argmax(2)
    first, second = torch.triu_indices(DRAWS, DRAWS, 1)
    return Randomness(
        samples=len(y),
        draws=DRAWS,
        gradient_cosine=float(cosines.mean()) if len(cosines) else None,
        gradient_cosines=histogram(cosines) if len(cosines) else None,
        logit_deviation=float(true_logits.var(0).mean().sqrt()),
        logit_offsets=histogram(true_logits - true_logits.mean(0)),
        agreement=float((answers[first] == answers[second]).double().mean()),
        weights=[_random_weights(name, layer) for layer, name in names_of(model, RandomWeight).items()],
    )


def _one_draw(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [N, K], and the direction [N, D] of the cross-entropy's gradient in the input."""
    x = x.detach().requires_grad_()
    logits = model(x)
    # The log-odds have the cross-entropy's direction, and do not vanish at a confident sample.
    others = logits.scatter(1, y[:, None], -torch.inf).logsumexp(1)
    odds = (others - logits.gather(1, y[:, None])[:, 0]).sum()
    gradient = (
        torch.autograd.grad(odds, x, materialize_grads=True)[0] if odds.requires_grad else 0 * x.detach()
    )
    return logits.detach().cpu(), gradient.flatten(1).cpu()


def _pair_cosines(vectors: Tensor) -> Tensor:
    """The cosine between every two of the rows that are not zero."""
    vectors = vectors[vectors.any(1)]
    first, second = torch.triu_indices(len(vectors), len(vectors), 1)
    return cosine_matrix([vectors])[first, second]


@torch.no_grad()
def _random_weights(name: str, layer: RandomWeight) -> RandomWeights:
    sigma, floor = layer.deviation.flatten().cpu(), float(layer.floor)
    cosines = _pair_cosines(layer.sample(2 * DRAWS).flatten(1))
    return RandomWeights(
        layer=name,
        floor=floor,
        ceiling=float(layer.ceiling),
        sigma_min=float(sigma.min()),
        sigma_mean=float(sigma.mean()),
        sigma_max=float(sigma.max()),
        at_floor=float((sigma <= floor * 1.001).double().mean()),
        sigma_over_mu=float((sigma / layer.mean.flatten().cpu().abs().clamp_min(1e-12)).median()),
        sigmas=histogram(sigma, floor, float(layer.ceiling)),
        expected_cosine=layer.expected_cosine(),
        cosine=float(cosines.mean()),
        cosines=histogram(cosines),
    )
