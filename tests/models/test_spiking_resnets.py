import math

import pytest
import torch

import spikeproof
from spikeproof.defenses.stod import Stod
from spikeproof.models.blueprint import Blueprint, ModelSettings
from spikeproof.models.catalog import MODELS
from spikeproof.models.nf_resnet import SPIKE_SCALE, NormalizerFreeBlock, StandardizedConv
from spikeproof.models.sew_resnet import SewBlock
from spikeproof.models.spiking_wrn import MixedBlock
from spikeproof.models.strided import StridedConv
from spikeproof.nn import LIF
from tests.defenses.garments import DISTINCT, accuracy_after_training
from tests.training.cases import ON_IMAGES

RESIDUAL = ["spiking-wrn16", "spiking-nf-resnet18", "sew-resnet18"]
SPIKING = [name for name in ON_IMAGES if MODELS[name].spiking]
PLAN = Blueprint("block", (1, 1, 1), 2, True, ModelSettings())


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [
        ("sew-resnet18", 1000, 11_689_512),  # ResNet-18's: a gain and a bias per channel stand for batch norm
        ("spiking-nf-resnet18", 1000, 11_689_512 + 8),  # ... and one k per block
        ("spiking-wrn16", 10, 2_748_890 + 12),  # WRN-16-4's, and two shares per block
    ],
)
def test_the_parameter_count_is_the_published_one(name, classes, count):
    with torch.device("meta"):
        model = spikeproof.build(name, shape=(3, 224, 224), classes=classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("name", RESIDUAL)
@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 19, 34), (5, 2, 9, 9)])
@pytest.mark.parametrize("width", [0.01, 0.1])
def test_any_size_of_image_or_frame_gives_finite_logits(name, shape, width):
    model = spikeproof.build(name, shape=shape, classes=3, width=width)
    logits = model.step_logits(torch.rand(2, *shape))
    assert logits.shape == (5 if len(shape) == 4 else 4, 2, 3) and logits.isfinite().all()
    assert model.positions[2:4] == ["stem", "stage1"] and model.positions[-1] == "head"


def test_standardized_weights_by_hand():
    conv = StandardizedConv(3, 1, 1, scale=2.0)
    conv.weight.data, conv.gain.data = (
        torch.tensor([1.0, 2, 6]).view(1, 3, 1, 1),
        torch.full((1, 1, 1, 1), 0.5),
    )
    effective = conv(torch.eye(3).view(3, 3, 1, 1)).flatten()
    torch.testing.assert_close(effective, torch.tensor([-2.0, -1, 3]) / math.sqrt(7 * 3 + 1e-4))


@pytest.mark.parametrize("channels", [1, 4, 12])
def test_a_strided_projection_is_right_where_pytorchs_own_crashes(channels):
    conv, exact = StridedConv(channels, 8, 1, 2), torch.nn.Conv2d(channels, 8, 1, 2).double()
    exact.load_state_dict(conv.state_dict())
    x = torch.rand(4, 112, 111, channels).movedim(-1, 1).requires_grad_()
    found, expected = (
        torch.autograd.grad(layer(x.to(layer.weight.dtype)).square().mean(), (x, layer.weight))
        for layer in (conv, exact)
    )
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-3, atol=1e-8)


def test_the_spike_scale_restores_unit_variance():
    spikes = LIF()(torch.randn(1, 200_000, generator=torch.Generator().manual_seed(0)))
    assert float(SPIKE_SCALE * spikes.std()) == pytest.approx(1, abs=0.01)


def test_beta_follows_the_expected_variance():
    model = spikeproof.build("spiking-nf-resnet18", shape=(1, 8, 8), classes=2, width=0.1)
    variances = [block.beta**2 for block in model.modules() if isinstance(block, NormalizerFreeBlock)]
    assert variances == pytest.approx([1, 1.04, 1.08, 1.04, 1.08, 1.04, 1.08, 1.04])


def test_a_normalizer_free_block_starts_as_the_identity_and_adds_alpha_k_of_its_branch():
    block, x = NormalizerFreeBlock(PLAN, 2, 2, 1, beta=2.0), torch.randn(2, 1, 2, 3, 3)
    assert torch.equal(block(x), x)
    block.branch_gain.data.fill_(3)
    block.second.gain.data.zero_()
    block.second.bias.data.fill_(1)
    torch.testing.assert_close(block(x), x + 0.6)


def test_a_sew_block_adds_spikes_to_spikes():
    block, x = SewBlock(PLAN, 1, 1, 1).eval(), torch.tensor([0.0, 1, 2]).view(1, 3, 1, 1, 1)
    for bias, added in [(-9, 0), (9, 1)]:
        block.second.norm.bias.data.fill_(bias)
        assert torch.equal(block(x), x + added)


def test_a_wrn_block_mixes_its_input_and_its_branch():
    block, x = MixedBlock(PLAN, 1, 1, 1).eval(), torch.tensor([0.0, 4]).view(1, 2, 1, 1, 1)
    block.first.norm.bias.data.fill_(9)
    block.second.weight.data.fill_(2)
    block.mixture.shares.data = torch.tensor([0.25, 0.5])
    assert block(x).flatten().tolist() == [1, 2]


@pytest.mark.parametrize("name", SPIKING)
@pytest.mark.parametrize(("shape", "patch"), [((3, 32, 32), 8), ((3, 2, 32, 32), 8), ((3, 224, 224), 16)])
def test_stod_learns_kernels_on_every_spiking_model(name, shape, patch):
    model = spikeproof.build(name, shape=shape, classes=3, width=0.0625)
    Stod().modify(model)
    readout = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    readout.weight.data.normal_(generator=torch.Generator().manual_seed(0))  # NF-ResNet's starts at zero
    blobs = torch.randn(2, *shape[:-2], 4, 4, generator=torch.Generator().manual_seed(0))
    model(blobs.kron(torch.ones(shape[-1] // 4, shape[-1] // 4))).sum().backward()
    kernels = model.layers.stod.kernels
    assert kernels.shape[1:] == (shape[-3] * patch**2,) * 2
    assert kernels.grad.isfinite().all() and (kernels.grad.flatten(1).norm(dim=1) > 0).all()


@pytest.mark.parametrize("name", RESIDUAL)
def test_it_learns_real_images(name, tmp_path):
    """Chance is a third."""
    small = {
        "width": 0.125,
        "steps": 2,
        "epochs": 3,
        "batch_size": 24,
        "optimizer": "adamw",
        "learning_rate": 0.01,
    }
    side, threshold = (8, 0.5) if name != "spiking-nf-resnet18" else (16, 1.0)
    settings = {"model": name, "defense": "stod", "neuron": {"threshold": threshold}, **small}
    assert accuracy_after_training(tmp_path, side, DISTINCT, **settings) > 0.6
