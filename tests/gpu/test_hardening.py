import pytest
import torch
import torch.nn.functional as F

import spikeproof
from spikeproof.auditing.result import AuditResult
from tests.adapters.kit import library
from tests.hardening import networks
from tests.hardening.networks import BY_STEP, WithOurNeurons, hand_made, seeded
from tests.training import tiny

X, Y = tiny.images()["x_train"], tiny.images()["y_train"]


@pytest.mark.parametrize("attack", ["pgd(steps=3)", "fgsm(gradient=rga)"])
def test_the_adversary_spends_its_budget(attack):
    x, y = X.cuda(), Y.cuda()
    found = spikeproof.Adversary(seeded(hand_made).cuda(), x, 0.1, attack, **BY_STEP)(x, y)
    assert found.is_cuda and (found - x).abs().max().item() == pytest.approx(0.1)


def test_the_bounds_and_their_gradient_are_those_of_a_cpu():
    results = []
    for device in ("cpu", "cuda"):
        model, x, y = seeded(WithOurNeurons).to(device).eval(), X.to(device), Y.to(device)
        F.cross_entropy(worst := spikeproof.Bounds(model, x)(x, y, 0.01), y).backward()
        results.append((worst.cpu(), model.head.weight.grad.cpu()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [hand_made, networks.spikingjelly])
def test_hardening_moves_the_weights_and_certifies_a_librarys_neuron(build, tmp_path):
    library("spikingjelly")
    sizes = {"epochs": 2, "settings": {"batch_size": 8, "validation": 0.25}, "attacks": "fgsm", "samples": 6}
    spikeproof.harden(seeded(build).cuda(), tiny.images(), eps=0.05, out=tmp_path, **sizes, **BY_STEP)
    after = AuditResult.read(tmp_path / "after").record
    assert after.device == "cuda:0" and (after.certified is None) == (build is hand_made)
    assert not torch.load(tmp_path / "weights.pt")["1.weight"].cpu().equal(seeded(build)[1].weight)
