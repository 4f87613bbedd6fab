"""Top eigenvalues of the loss's curvature, beside the STOD paper's bounds on them (its Appendix B).

The loss is the cross-entropy of the mean logits, as there. A spike's derivatives are its surrogate's.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from spikeproof import progress, seeds
from spikeproof.diagnostics.collinearity import network_weights
from spikeproof.diagnostics.eigenvalues import power_iteration
from spikeproof.diagnostics.hessians import Hessian, Softmax, flat_gradient
from spikeproof.models.classifier import step_logits
from spikeproof.records.diagnosis import Curvature, Eigenvalues, SampleCurvature

# Eq. 24 takes T backward passes per class. Past this many classes, as many random mixtures stand in.
MOST_PROBES = 32


class _Solver:
    """Runs the power iterations, and remembers whether all of them converged."""

    def __init__(self, seed: int) -> None:
        self.generator, self.converged = seeds.generator(seed, "curvature"), True

    def top(self, hessian: Hessian, product: Callable[[Tensor], Tensor], magnitude: bool = False) -> float:
        estimate = power_iteration(product, hessian.start(self.generator), magnitude=magnitude)
        self.converged &= estimate.converged
        return estimate.value

    def eigenvalues(self, hessian: Hessian) -> Eigenvalues:
        whole, gauss_newton = self.top(hessian, hessian.whole), self.top(hessian, hessian.gauss_newton)
        return Eigenvalues(hessian=whole, gauss_newton=gauss_newton)


def measure_curvature(model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int], seed: int) -> Curvature:
    """Needs eval mode and `reference_kernels`."""
    solver, samples = _Solver(seed), []
    with progress.track("Curvature", len(x) + 1) as advance:
        for row, index in enumerate(indices):
            samples.append(_one_sample(model, x[row : row + 1], y[row : row + 1], index, solver))
            advance(1)
        logits = step_logits(model, x).mean(0)
        batch = solver.eigenvalues(Hessian(logits, Softmax(logits, y), [*network_weights(model).values()]))
    exact = logits.shape[1] <= MOST_PROBES
    return Curvature(batch=batch, samples=samples, converged=solver.converged, eq24_exact=exact)


def structured_bound(gram: Tensor, absolute: bool) -> float:
    """T·max‖Z[t]‖²·(1 + (T − 1)·max cosine) from the steps' Gram matrix: Eq. 24 if `absolute`, else Eq. 5."""
    steps, lengths = len(gram), gram.diagonal().sqrt().clamp_min(1e-150)
    cosines = (gram / lengths[:, None] / lengths)[~torch.eye(steps, dtype=torch.bool)]
    closest = float((cosines.abs() if absolute else cosines).max()) if steps > 1 else 0.0
    return steps * float(gram.diagonal().max()) * (1 + (steps - 1) * closest)


def _one_sample(model: nn.Module, x: Tensor, y: Tensor, index: int, solver: _Solver) -> SampleCurvature:
    x, weights = x.detach().requires_grad_(), [*network_weights(model).values()]
    per_step = step_logits(model, x)
    logits = per_step.mean(0)
    softmax = Softmax(logits, y)
    in_weights, in_input = Hessian(logits, softmax, weights), Hessian(logits, softmax, [x])
    for_weights = solver.eigenvalues(in_weights)

    # Eq. 44 at its tightest: β = 1, a batch of this one sample, and the least K(x) and η that its proof allows.
    input_gain, weight_gain = (solver.top(each, each.squared_jacobian) for each in (in_input, in_weights))
    squared_ratio = max(input_gain / weight_gain, 0.0) if weight_gain > 0 else 0.0
    mu_eff, eta = softmax.least_curvature(), solver.top(in_input, in_input.residual, magnitude=True)
    eq44 = squared_ratio / mu_eff * for_weights.gauss_newton + eta if mu_eff > 1e-200 else None

    return SampleCurvature(
        index=index,
        loss=float(nn.functional.cross_entropy(logits.detach().cpu().double(), y.cpu())),
        weights=for_weights,
        input=solver.eigenvalues(in_input),
        eq5=structured_bound(_step_gram(per_step, weights, softmax.slope), absolute=False),
        eq24=structured_bound(
            _step_gram(per_step, weights, _probes(softmax, solver.generator)), absolute=True
        ),
        eq44=eq44,
        jacobian_ratio=math.sqrt(squared_ratio),
        mu_eff=mu_eff,
        eta=eta,
    )


def _probes(softmax: Softmax, generator: torch.Generator) -> Tensor:
    """Rows a with Σ aaᵀ = H_z, exactly or in expectation."""
    root = softmax.root()
    if len(root) <= MOST_PROBES:
        return root
    signs = torch.randint(2, (MOST_PROBES, len(root)), generator=generator).double() * 2 - 1
    return signs @ root / math.sqrt(MOST_PROBES)


def _step_gram(per_step: Tensor, weights: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Σ over the rows a of ⟨aᵀJ[i], aᵀJ[j]⟩, [T, T], where J[t] is step t's share of the Jacobian (Eq. 15)."""
    steps = len(per_step)
    gram = torch.zeros(steps, steps, dtype=torch.float64)
    for row in rows:
        if length := float(row.norm()):
            direction = (row / length).to(per_step)
            parts = torch.stack([flat_gradient(per_step[t, 0], weights, direction) for t in range(steps)])
            gram += (parts @ parts.T).cpu().double() * (length / steps) ** 2
    return gram
