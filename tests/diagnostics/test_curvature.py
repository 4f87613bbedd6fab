import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call

from spikeproof.diagnostics import curvature, eigenvalues
from spikeproof.diagnostics.curvature import measure_curvature, structured_bound
from spikeproof.diagnostics.eigenvalues import power_iteration
from spikeproof.seeds import global_seed
from tests.diagnostics.networks import TinySpiking, tiny_batch


def with_spectrum(*values):
    with global_seed("basis"):
        basis = torch.linalg.qr(torch.randn(len(values), len(values))).Q
        return basis @ torch.tensor(values).diag() @ basis.T, torch.randn(len(values))


@pytest.mark.parametrize(
    ("values", "top", "norm"),
    [
        ((3.0, -3.0, 1.0, 0.0), 3, 3),
        ((2.0, -7.0, 1.0, 0.5), 2, 7),
        ((3e-25, 1e-25, 0.0), 3e-25, 3e-25),
        ((0.0, 0.0), 0, 0),
        (torch.linspace(-1, 2, 60).tolist(), 2, 2),
    ],
)
def test_power_iteration_finds_the_top_beside_a_negative_twin_and_at_any_scale(values, top, norm):
    matrix, start = with_spectrum(*values)
    assert power_iteration(matrix.mv, start) == (pytest.approx(top, rel=1e-3, abs=0), True)
    assert power_iteration(matrix.mv, start, magnitude=True).value == pytest.approx(norm, rel=1e-3, abs=0)


def test_running_out_of_products_is_reported(monkeypatch):
    monkeypatch.setattr(eigenvalues, "MOST_PRODUCTS", 2)
    assert not measure_curvature(TinySpiking(), *tiny_batch(1), [0], seed=0).converged


def as_function_of_weights(model, x):
    """The flat weights, and a function from them to each step's logits."""
    shapes = {name: p.shape for name, p in model.named_parameters()}
    stepper = nn.Module()
    stepper.model, stepper.forward = model, model.step_logits

    def logits(flat):
        parts = flat.split([shape.numel() for shape in shapes.values()])
        values = {f"model.{name}": part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        return functional_call(stepper, values, x)

    return nn.utils.parameters_to_vector(model.parameters()).detach(), logits


def dense(step_logits, at, y):
    """The Hessian, its Gauss-Newton part, the steps' Jacobians [T, N·K, size] and H_z, written out."""
    loss = lambda z: nn.functional.cross_entropy(z, y)  # noqa: E731
    whole = hessian(lambda v: loss(step_logits(v).mean(0)), at).reshape(at.numel(), -1)
    z = step_logits(at).mean(0)
    steps = jacobian(step_logits, at).reshape(3, z.numel(), -1) / 3
    outer = hessian(loss, z).reshape(z.numel(), -1)
    return whole, steps.sum(0).T @ outer @ steps.sum(0), steps, outer


def top(matrix):
    torch.testing.assert_close(matrix, matrix.T)
    return float(torch.linalg.eigvalsh(matrix)[-1])


@pytest.mark.parametrize("neuron", [{}, {"surrogate": "arctan:2", "reset": "hard", "detach_reset": True}])
def test_every_figure_matches_the_dense_matrices(neuron):
    model, (x, y) = TinySpiking(**neuron), tiny_batch(2)
    found = measure_curvature(model, x, y, [7, 8], seed=0)
    close = lambda value: pytest.approx(float(value), rel=2e-3)  # noqa: E731
    assert found.converged and found.eq24_exact

    weights, logits = as_function_of_weights(model, x)
    whole, gauss_newton, *_ = dense(logits, weights, y)
    assert (found.batch.hessian, found.batch.gauss_newton) == (close(top(whole)), close(top(gauss_newton)))

    sample, x, y = found.samples[1], x[1:], y[1:]
    weights, logits = as_function_of_weights(model, x)
    whole, gauss_newton, steps, outer = dense(logits, weights, y)
    assert (sample.weights.hessian, sample.weights.gauss_newton) == (
        close(top(whole)),
        close(top(gauss_newton)),
    )
    assert sample.weights.hessian != close(sample.weights.gauss_newton)
    input_whole, input_gauss_newton, input_steps, _ = dense(model.step_logits, x, y)
    assert sample.input.hessian == close(top(input_whole))
    assert sample.input.gauss_newton == close(top(input_gauss_newton))

    components = (model(x).softmax(1)[0] - nn.functional.one_hot(y[0], 3)).detach() @ steps
    assert sample.eq5 == close(structured_bound(components @ components.T, absolute=False))
    assert sample.eq24 == close(structured_bound(torch.einsum("ikp,kl,jlp->ij", steps, outer, steps), True))

    centred_norms = [torch.linalg.matrix_norm(j - j.mean(0), 2) for j in (input_steps.sum(0), steps.sum(0))]
    ratio, mu_eff = centred_norms[0] / centred_norms[1], torch.linalg.eigvalsh(outer)[1]
    eta = torch.linalg.matrix_norm(input_whole - input_gauss_newton, 2)
    assert sample.eq44 == close(ratio**2 / mu_eff * top(gauss_newton) + eta)


def test_the_bounds_by_hand():
    gram = torch.tensor([[4.0, -1.0], [-1.0, 1.0]], dtype=torch.float64)
    assert structured_bound(gram, absolute=True) == 2 * 4 * (1 + 0.5)
    assert structured_bound(gram, absolute=False) == 2 * 4 * (1 - 0.5)
    assert structured_bound(gram[:1, :1], absolute=True) == 4


def test_equations_24_and_44_hold_and_equation_5_fails_at_a_confident_sample():
    model, (x, _) = TinySpiking(), tiny_batch(4)
    model.head.bias.data[0] += 5
    for sample in measure_curvature(model, x, torch.zeros(4, dtype=torch.long), range(4), seed=0).samples:
        assert sample.eq5 < sample.weights.gauss_newton <= sample.eq24
        assert sample.input.hessian <= sample.eq44


def test_with_many_classes_equation_24_is_estimated(monkeypatch):
    model, batch = TinySpiking(classes=40), tiny_batch(1)
    estimated = measure_curvature(model, *batch, [0], seed=0)
    monkeypatch.setattr(curvature, "MOST_PROBES", 40)
    exact = measure_curvature(model, *batch, [0], seed=0)
    assert exact.eq24_exact and not estimated.eq24_exact
    assert estimated.samples[0].eq24 == pytest.approx(exact.samples[0].eq24, rel=0.25)


@pytest.mark.parametrize("gap", [0.0, 30.0, 2000.0])
def test_a_linear_models_curvature_is_known_however_confident_it_is(gap):
    model = nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.tensor([[3.0, 4.0], [0.0, 0.0]]), torch.tensor([gap, 0.0])
    (sample,) = measure_curvature(model, torch.zeros(1, 2), torch.tensor([0]), [0], seed=0).samples
    p = torch.tensor(-gap, dtype=torch.float64).sigmoid().item()
    assert sample.input.hessian == pytest.approx(25 * p * (1 - p), rel=1e-2, abs=0)
    # With one step and two classes, Eq. 24 is an equality.
    assert sample.eq24 == pytest.approx(sample.weights.gauss_newton, rel=1e-2, abs=0)
    assert sample.eta == 0 and (sample.eq44 is None) == (p == 0)
