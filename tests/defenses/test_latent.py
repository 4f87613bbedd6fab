import contextlib

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.at import AdversarialTraining
from spikeproof.defenses.base import Step
from spikeproof.nn import reference_kernels
from tests.training import tiny

LATENT = {"defense": "at", "model": "convnet", "activation": "clipped"}


def pushed_step(model, **settings):
    """The step that the defense hands on. With no ε, its inputs are those at which the pushes were found."""
    x, y, handed = tiny.images()["x_train"], tiny.images()["y_train"], []
    step = Step(model, x, x, y, Threat("linf", 0.0), torch.Generator(), progress=0.1)
    defense = AdversarialTraining(**settings)
    assert torch.equal(defense.craft(step), x)
    defense.update(step, handed.append)
    return handed[0]


def by_hooks(model, step, size):
    """The same logits from plain hooks on every activation."""
    relus, seen = [module for module in model.modules() if isinstance(module, nn.Hardtanh)], {}

    def logits(hook):
        with contextlib.ExitStack() as hooks:
            for relu in relus:
                hooks.enter_context(relu.register_forward_pre_hook(hook))
            return Step.logits_on(step, step.x)

    slopes = torch.autograd.grad(
        step.task_loss(logits(lambda m, x: seen.update({m: x[0]}))), [*seen.values()]
    )
    signs = dict(zip(seen, slopes, strict=True))
    return logits(lambda relu, x: x[0] + size * signs[relu].sign())


@pytest.mark.parametrize("kernels", [contextlib.nullcontext, reference_kernels])
@pytest.mark.parametrize("name", ["convnet", "resnet20"])
def test_each_activation_moves_up_the_slope_of_the_loss(name, kernels):
    model = spikeproof.build(name, shape=(1, 8, 8), classes=3, width=0.25, activation="clipped").eval()
    model.layers.stem[0].norm.weight.data[::2] *= -1
    with kernels():
        step = pushed_step(model, latent=0.04, warmup=0.4)
        found, plain = step.logits, step.logits_on(step.x)
    expected = by_hooks(model, step, 0.01)
    torch.testing.assert_close(found, expected)
    assert step.task_loss(found) > step.task_loss(plain) + 1e-3
    assert torch.allclose(plain[0], model(step.x), atol=1e-5)
    slopes = (torch.autograd.grad(step.task_loss(each), [*model.parameters()]) for each in (found, expected))
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2, "precision": "bfloat16"}])
def test_it_changes_a_run_which_resumes_bit_for_bit(settings, tmp_path):
    settings = {**LATENT, **settings, "epochs": 1}
    plain, whole = (tiny.train(tmp_path / str(n), **settings, at={"latent": n}) for n in (1e-20, 0.05))
    assert tiny.weights(plain) != tiny.weights(whole)
    with tiny.killed_at(2):
        tiny.train(tmp_path / "killed", **settings, at={"latent": 0.05})
    assert tiny.weights(tiny.train(tmp_path / "killed", **settings, at={"latent": 0.05})) == tiny.weights(
        whole
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "spiking-convnet", "activation": "relu"}, "Train a twin"),
        ({"data": tiny.frames(), "eps": 1}, "still images"),
        ({"recompute": True}, "Use accumulate"),
    ],
)
def test_a_network_that_it_would_not_reach_is_refused(settings, message, tmp_path):
    with pytest.raises(spikeproof.InputError, match=message):
        tiny.train(tmp_path, **{**LATENT, **settings}, at={"latent": 0.01})
