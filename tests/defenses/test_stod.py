import pytest
import torch

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Step
from spikeproof.defenses.stod import Stod, default_patch
from spikeproof.nn import OrthogonalKernels
from tests.defenses.garments import garments
from tests.training import tiny


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Without the regularizer, and with a strong one."""
    short = {"data": garments(14), "defense": "stod", "width": 0.25, "batch_size": 32, "learning_rate": 0.1}
    return [
        tiny.train(tmp_path_factory.mktemp("run"), stod={"gor": gor}, gtc_batches=3, **short)
        for gor in (0, 1)
    ]


def test_the_regularizer_parts_the_steps_lowers_gtc_and_keeps_the_kernels_orthogonal(runs):
    models, x = [run.load() for run in runs], garments(14)["x_test"]
    alike, parted = (OrthogonalKernels.regularizer(model.output_of("stod", x)) for model in models)
    assert parted < alike / 10 and models[1].layers.stod.orthogonality_error() < 1e-5
    without, regularized = (run.metrics[-1] for run in runs)
    assert regularized.gtc < without.gtc and min(regularized.accuracy, without.accuracy) > 0.3


def test_one_checkpoint_infers_with_and_without_kernels(runs):
    x = garments(14)["x_test"]
    with_kernels, without = spikeproof.load(runs[1]), spikeproof.load(runs[1], stod={"kernels": False})
    bare = spikeproof.build("spiking-convnet", shape=(1, 14, 14), classes=10, width=0.25).eval()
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
