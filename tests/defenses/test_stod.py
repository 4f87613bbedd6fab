import pytest
import torch

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Step
from spikeproof.defenses.stod import Stod, default_patch
from tests.training import tiny


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [
        spikeproof.train(
            tmp_path_factory.mktemp(name), data="fashion-mini", defense=name, epochs=5, width=0.25
        )
        for name in ("none", "stod")
    ]


def test_five_epochs_lower_gtc_by_a_tenth_and_keep_the_kernels_orthogonal(runs):
    plain, stod = (run.metrics[-1] for run in runs)
    assert stod.gtc <= plain.gtc - 0.1
    assert min(stod.accuracy, plain.accuracy) > 0.75
    assert runs[1].load().layers.stod.orthogonality_error() < 1e-5


def test_one_checkpoint_infers_with_and_without_kernels(runs):
    x = tiny.images(28)["x_test"]
    with_kernels, without = spikeproof.load(runs[1]), spikeproof.load(runs[1], stod={"kernels": False})
    bare = spikeproof.build("spiking-convnet", shape=(1, 28, 28), classes=10, width=0.25).eval()
    bare.load_state_dict({key: value for key, value in without.state_dict().items() if "stod" not in key})
    torch.testing.assert_close(without(x), bare(x))
    assert not torch.allclose(without(x), with_kernels(x))


@pytest.mark.parametrize(
    ("side", "patch"), [(32, 8), (224, 16), (28, 7), (34, 8), (48, 12), (128, 16), (8, 2)]
)
def test_default_patch(side, patch):
    assert default_patch(side) == patch


@pytest.mark.parametrize(("of_means", "expected"), [(None, 0.0), (True, 1.0)])
def test_the_authors_regularizer_compares_the_batchs_means(of_means, expected):
    model = spikeproof.build("spiking-convnet", shape=(1, 8, 8), classes=2, width=0.125, steps=2)
    stod = Stod(patch=2, gor=1, gor_of_means=of_means)
    stod.modify(model)
    # The second kernel swaps a patch's first two pixels: it turns each image into the other, and keeps their mean.
    x = torch.zeros(2, 1, 8, 8)
    x[0, 0, 0, 0] = x[1, 0, 0, 1] = 1
    step = Step(model, x, x, torch.arange(2), Threat("linf", 0.1), torch.Generator())
    assert stod.loss(step, torch.zeros(())).item() == pytest.approx(expected)
