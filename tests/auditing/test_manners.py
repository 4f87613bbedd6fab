"""The audit leaves the caller's model and generators alone, and its result depends on the seed alone."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.route import Route
from spikeproof.attacks.sa_pgd import sa_pgd
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.nn.gradients import ASSG
from tests.auditing.toys import EPS, Tricked, blobs, trained

X, Y = blobs(24, 1)
SHORT = {"eps": EPS, "attacks": "pgd,sa-pgd(steps=10)"}


def test_a_model_in_training_comes_back_untouched():
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), trained()).train()
    model[2][1].eval().bias.requires_grad_(False)
    model[0].weight.grad = torch.ones(1)
    weights = copy.deepcopy(model.state_dict())

    def state():
        gradients = [
            (p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()
        ]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return [module.training for module in model.modules()], gradients, generators

    before, x = state(), X.clone()
    result = spikeproof.audit(model, x, Y, **SHORT)
    assert state() == before and not result.randomized and torch.equal(x, X)
    assert all(torch.equal(value, weights[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_the_caller_switched_gradients_off(mode):
    model = trained()
    expected = spikeproof.audit(model, X, Y, **SHORT)
    with mode():
        result = spikeproof.audit(model, X.clone(), Y.clone(), **SHORT)
    assert np.array_equal(result.adversarial.x, expected.adversarial.x) and result.robust != result.clean


@pytest.mark.parametrize("attacks", ["pgd", "sa-pgd(steps=15)", "pgd(steps=3,gradient=choice)"])
def test_the_batch_size_changes_nothing_and_the_seed_does(attacks):
    def inputs(**options):
        return spikeproof.audit(trained(True), X, Y, eps=EPS, attacks=attacks, **options).adversarial.x

    def changed(x):
        return (np.abs(x - whole) > 1e-4).any((1, 2, 3)).sum()

    whole = inputs()
    # A spiking loss is flat in places, and rounding decides between iterates that tie.
    assert changed(inputs(batch_size=5)) <= 2 and changed(inputs(seed=1)) > 12


def test_no_pass_asks_for_a_weight_gradient():
    model, asked = trained(), []
    model.register_forward_pre_hook(lambda m, _: asked.append(any(p.requires_grad for p in m.parameters())))
    spikeproof.audit(model, X, Y, **SHORT)
    assert len(asked) > 20 and not any(asked)


def test_memory_is_flat_across_steps():
    model, sizes = trained(True), []

    def live_bytes(*_):
        sizes.append(None)
        if len(sizes) in (5, 50):
            tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.ndim > 1]
            sizes[-1] = sum(t.nbytes for t in tensors)

    model.register_forward_pre_hook(live_bytes)
    threat = Threat("linf", EPS)
    gc.collect()
    sa_pgd(Target(Adapter(model), X, Y, threat, Access(Route(ASSG()), transfer=True)), X, Y, threat, steps=50)
    assert 0 < sizes[49] <= sizes[4]


def test_the_model_scores_in_its_own_precision():
    model = trained().bfloat16()
    result = spikeproof.audit(model, X, Y, **SHORT)
    again = model(torch.from_numpy(result.adversarial.x).bfloat16()).argmax(1) == Y
    assert result.precision == "bfloat16" and result.robust.accuracy == int(again.sum()) / len(Y) < 0.9


def test_a_model_that_changes_its_input_in_place_harms_no_sample():
    model = Tricked(trained(), before=lambda x: x.sub_(0.25).add_(0.25))
    assert spikeproof.audit(model, X, Y, **SHORT).robust == spikeproof.audit(trained(), X, Y, **SHORT).robust


def test_tied_logits_go_to_the_lower_class():
    model = Tricked(trained(), after=lambda z: 0 * z)
    result = spikeproof.audit(model, X, Y, **SHORT)
    assert result.clean.accuracy == result.robust.accuracy == 0.25 and not result.trusted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "zero or more"),
        ({"eps": float("nan")}, "finite"),
        ({"eps": []}, "0 values"),
        ({"x": 4 * X - 2}, "normalized"),
        ({"x": X[:, :, :5]}, r"\[\d+, 1, 5, 6\]"),
        ({"y": Y[:-1]}, "24 samples but y has 23"),
        ({"y": Y + 1}, "labels go up to 4"),
        ({"model": "model.pt"}, "nn.Module"),
        ({"model": Tricked(trained(), after=lambda z: z[:, :1])}, "one number per sample|single|one logit"),
        ({"model": Tricked(trained(), after=lambda z: z / 0)}, "infinite"),
        ({"norm": "l1"}, "Unknown norm"),
        ({"norm": "l0", "eps": None}, "--eps 200"),
        ({"norm": "l0", "eps": 3}, "whole counts"),
        ({"level": "quik"}, "Did you mean 'quick'"),
        ({"sample": 3}, "Did you mean 'samples'"),
        ({"attacks": "fgsm,pdg"}, "Did you mean 'pgd'"),
        ({"attacks": "pgd(stpes=3)"}, "Did you mean 'steps'"),
        ({"attacks": "pgd(steps=0)"}, "positive"),
        ({"attacks": "pgd(steps=many)"}, "integer"),
        ({"attacks": "pgd(gradient=rgb)"}, "Did you mean 'rga'"),
        ({"attacks": "pgd(source=source)"}, "--source"),
        ({"attacks": "sda"}, "--norm l0"),
        ({"gradient": "rga"}, "--attacks"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(change, message, tmp_path):
    arguments = {"model": trained(), "x": X, "y": Y, "eps": EPS, **change}
    with pytest.raises(spikeproof.InputError, match=message):
        spikeproof.audit(**arguments, out=tmp_path / "audit")
    assert not list(tmp_path.iterdir())


def test_a_range_error_the_size_of_rounding_is_tolerated():
    assert spikeproof.audit(trained(), X.where(X > 0.3, -3e-8), Y, **SHORT).adversarial.x.min() == 0


@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["older-switch", "newer-switch"],
)
def test_matrix_products_run_in_full_precision_and_the_callers_choice_comes_back(lower):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    model, seen, (cuda, cpu) = trained(), set(), precisions()
    model.register_forward_pre_hook(
        lambda *_: seen.add((*precisions(), torch.backends.cuda.matmul.allow_tf32))
    )
    try:
        lower()
        chosen = precisions()
        spikeproof.audit(model, X, Y, eps=EPS, attacks="fgsm")
        assert seen == {("ieee", "ieee", False)} and precisions() == chosen
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = cuda, cpu
