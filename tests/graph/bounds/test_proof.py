import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.graph.bounds import proof
from spikeproof.graph.bounds.margins import Margins, bound_margins
from spikeproof.graph.bounds.proof import prove
from spikeproof.nn import LIF
from tests.graph.bounds.networks import Stack


def detector(steps=4):
    """Class 1 exactly if the neuron fires at least twice: at T = 4, from a mean of both inputs of 0.375 on."""
    model = Stack(nn.Linear(2, 1, bias=False), LIF(None, initial=0.5), nn.Linear(1, 2), steps=steps)
    weights = [[[0.5, 0.5]], [[0.0], [1.0]], [0.3, 0.0]]
    for parameter, values in zip(model.parameters(), weights, strict=True):
        parameter.data = torch.tensor(values)
    return model


def test_certificates_end_at_the_known_boundary():
    means = torch.tensor([0.0, 0.274, 0.276, 0.474, 0.476, 1.0, 1.0])
    found = spikeproof.certify(detector(), means[:, None].expand(-1, 2), [0, 0, 0, 1, 1, 1, 0], eps="1/10")
    assert found.tolist() == [True, True, False, False, True, True, False]


def test_every_input_that_the_audit_accepts_is_covered():
    threat, boundary = Threat("linf", 0.125), torch.full((1, 2), 0.375)
    x = boundary - 0.125 - 2e-6
    assert threat.contains(boundary, x) and detector()(boundary).argmax() == 1
    assert not prove(detector(), x, torch.tensor([0]), threat).certified


def test_a_tie_is_no_certificate():
    model = detector()
    nn.init.constant_(model.layers[2][0].bias, 0)
    assert not spikeproof.certify(model, torch.zeros(1, 2), [0], eps=0)


def test_overflow_is_no_certificate():
    model = Stack(nn.Linear(2, 2, bias=False), nn.Hardtanh(), nn.Linear(2, 2), steps=1)
    nn.init.constant_(model.layers[0][0].weight, 1e20), nn.init.zeros_(model.layers[2][0].weight)
    model.layers[2][0].bias.data = torch.tensor([1.0, 0.0])
    assert spikeproof.certify(model, [[0.0, 0.0], [1.0, 0.0]], [0, 0], eps=0).tolist() == [True, False]


@pytest.mark.parametrize(("norm", "proved"), [("shift", [True, False, True]), ("l0", [False, False, True])])
def test_events_are_certified_under_their_own_threats(norm, proved):
    """Class 1 takes two spikes. Two events give those unless one is lost, or both move into the last frame."""
    model, x = detector(steps=None), torch.zeros(3, 6, 2)
    nn.init.ones_(model.layers[0][0].weight)
    x[0, (0, 5), 0] = x[1, 4] = x[2, :3, 1] = 1
    assert model(x).argmax(1).all()
    assert spikeproof.certify(model, x, [1, 1, 1], eps=1, norm=norm, range=(0, 1)).tolist() == proved


def test_the_caller_finds_everything_as_it_was():
    model, x = (
        spikeproof.build("spiking-compact", shape=(1, 4, 4), classes=2, width=0.1),
        torch.rand(2, 1, 4, 4),
    )
    before, drawn = {key: t.clone() for key, t in model.state_dict().items()}, torch.get_rng_state()
    with torch.inference_mode():
        spikeproof.certify(model, x, [0, 1], eps=0.1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(drawn, torch.get_rng_state())


def test_hopeless_bounds_end_the_work_early():
    model = spikeproof.build("convnet", shape=(1, 8, 8), classes=3, width=0.5)
    x, seen, forward = torch.rand(100, 1, 8, 8), [], model.forward
    model.forward = lambda x: seen.append(len(x)) or forward(x)
    y = torch.zeros(100).long()
    assert "no more were tried" in prove(model, x, y, Threat("linf", 0.1), give_up=True).reason
    assert sum(seen) == 13
    assert prove(model, x, y, Threat("linf", 1e-5), give_up=True).reason is None


def test_bounds_that_miss_the_models_own_logits_prove_nothing(monkeypatch):
    monkeypatch.setattr(
        proof, "bound_margins", lambda *given: Margins(*(2 * t for t in bound_margins(*given)))
    )
    with pytest.raises(spikeproof.InputError, match="outside their bounds"):
        spikeproof.certify(detector(), torch.zeros(1, 2), [0], eps=0.01)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        (lambda: torch.autocast("cpu"), "reduced precision"),
        (lambda: torch.backends.mkldnn.flags(True, fp32_precision="bf16", allow_tf32=None), "in bf16"),
    ],
)
def test_other_arithmetic_is_refused(setting, reason):
    model = spikeproof.build("spiking-compact", shape=(1, 4, 4), classes=2, width=0.1)
    with setting(), pytest.raises(spikeproof.InputError, match=reason):
        spikeproof.certify(model, torch.rand(1, 1, 4, 4), [0], eps=0.1)


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="needs NNPACK")
def test_a_convolution_is_certified_without_onednn_and_the_proof_says_for_what():
    model, x = Stack(nn.Conv2d(1, 2, 3), nn.Flatten(), steps=1), torch.rand(20, 1, 3, 3)
    with torch.backends.mkldnn.flags(False, allow_tf32=None):
        found = prove(model, x, model(x).argmax(1), Threat("linf", 0))
    assert found.certified.all() and "without NNPACK" in found.note


class Moody(nn.Module):
    """Where `when` holds, a little is added to the right class out of the walk's sight, which breaks no bound."""

    def __init__(self, when):
        super().__init__()
        self.inner, self.when = detector(), when

    def forward(self, x):
        logits = self.inner(x)
        if not torch.overrides.has_torch_function((x,)) and self.when(x):
            logits[:, 0] += 1e-4
        return logits


@pytest.mark.parametrize(
    ("when", "how"),
    [
        (lambda x: len(x) > 32, "in a batch"),
        (lambda x: len(x) == 1, "on one sample alone"),
        (lambda x: x.max() > 0.1, "in a batch"),
    ],
)
def test_a_proof_checks_itself_against_the_untouched_model(when, how):
    x, y = torch.full((4, 2), 0.1), torch.zeros(4).long()
    assert prove(Moody(lambda x: False), x, y, Threat("linf", 0.05)).certified.all()
    assert f"void: {how}" in prove(Moody(when), x, y, Threat("linf", 0.05)).reason


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_mean_std_and_a_final_softmax_leave_a_linear_models_certificate_exact(last):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(147, 4), last), 0.1 + 0.8 * torch.rand(24, 3, 7, 7)
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.1, 0.3, 0.9]]).view(2, 3, 1, 1)
    logits, weight = model[:2]((x - mean) / std), (model[1].weight.view(4, 3, 7, 7) / std).flatten(1)
    y = logits.argmax(1)
    leads = logits.gather(1, y[:, None]) - logits - 0.015 * (weight[y][:, None] - weight).abs().sum(2)
    proved = spikeproof.certify(model, x, y, 0.015, mean=[0.4, 0.5, 0.6], std=[0.1, 0.3, 0.9])
    assert torch.equal(proved, (leads > 0).sum(1) == 3) and 0 < proved.sum() < 24


def test_depthwise_convolutions_are_refused_where_they_take_winograds_form(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    model, x = Stack(nn.Conv2d(2, 2, 3, groups=2), nn.Flatten(), steps=1), torch.rand(1, 2, 3, 3)
    with pytest.raises(spikeproof.InputError, match="On aarch64"):
        spikeproof.certify(model, x, [0], eps=0)
    assert spikeproof.certify(model.double(), x, model(x.double()).argmax(1), eps=0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": detector().bfloat16()}, "reduced precision"),
        ({"model": Stack(nn.Linear(2, 2), nn.GELU(), steps=1)}, r"layers.1.0 \(GELU\): gelu has no rule"),
        ({"model": Stack(nn.Linear(2, 1), steps=1)}, "one number per sample|one logit"),
        ({"model": Stack(nn.BatchNorm2d(2), steps=1)}, "The model failed"),
        ({"norm": "l2"}, "and not l2"),
        ({"norm": "shift", "eps": 1}, "moves events in time"),
        ({"y": [2]}, "has 2 classes"),
        ({"y": [0, 1]}, "one label per sample"),
        ({"x": torch.full((1, 2), 2.0)}, "ranges from"),
        ({"x": torch.zeros(1, 5)}, "The model failed"),
        ({"eps": [0.1, 0.2]}, "takes one ε"),
        ({"eps": 8}, "8/255"),
    ],
)
def test_bad_input_gets_its_reason(changes, reason):
    with pytest.raises(spikeproof.InputError, match=reason):
        spikeproof.certify(**{"model": detector(), "x": torch.zeros(1, 2), "y": [0], "eps": 0.1, **changes})
