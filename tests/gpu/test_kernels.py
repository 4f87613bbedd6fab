import pytest
import torch

import spikeproof
from spikeproof.devices import repeatable_convolutions
from spikeproof.nn import LIF, backend
from spikeproof.nn.kernels import tensor_cores
from tests.nn.comparing import assert_blocks_match, assert_neurons_match, assert_rates_match, noise


def network():
    return spikeproof.build("spiking-convnet", shape=(3, 32, 32), classes=10).cuda()


def gradients(model, x):
    return torch.autograd.grad(model(x).float().square().mean(), list(model.parameters()))


def assert_aligned(found, expected, cosine):
    """A spike that rounds the other way changes single entries, but hardly the direction."""
    for a, b in zip(found, expected, strict=True):
        assert torch.cosine_similarity(a.flatten(), b.flatten(), 0, 1e-20) > cosine


def test_the_kernel_passes_its_own_check():
    assert backend.kernel_name(LIF(), "cuda") == "triton"


def test_neurons_match_the_reference():
    assert_neurons_match("cuda")


@pytest.mark.parametrize(("channels", "stride"), [(3, 1), (64, 1), (24, 2)])
@repeatable_convolutions(full_precision=True)
def test_a_searchs_convolution_is_as_exact_as_float32_and_its_gradient_as_bfloat16(channels, stride):
    layer = torch.nn.Conv2d(channels, 40, 3, stride, 1).requires_grad_(False).cuda()
    x = noise(5, channels, 9, 12).cuda().requires_grad_()
    found, expected = tensor_cores.convolve(x, layer), layer(x)
    assert (found - expected).norm() < 1e-5 * expected.norm()
    found, expected = (torch.autograd.grad(out, x, expected)[0] for out in (found, expected))
    assert (found - expected).norm() < 1e-2 * expected.norm()


def test_bounds_on_rates_match_their_formula():
    assert_rates_match("cuda")


@repeatable_convolutions(full_precision=True)
def test_blocks_match_their_layers():
    assert_blocks_match("cuda")


@repeatable_convolutions(full_precision=True)
def test_a_full_size_network_agrees_with_the_cpu():
    model, x = network(), noise(64, 3, 32, 32).sigmoid()
    found = [gradient.cpu() for gradient in gradients(model, x.cuda())]
    assert_aligned(found, gradients(model.cpu(), x), 0.999)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    model, x = network(), noise(64, 3, 32, 32).sigmoid().cuda()
    with torch.autocast("cuda", dtype):
        found = gradients(model, x)
    assert_aligned(found, gradients(model, x), 0.8)


@repeatable_convolutions(full_precision=True)
def test_it_compiles_to_one_graph():
    model, x = network(), noise(16, 3, 32, 32).sigmoid().cuda()
    assert_aligned(gradients(torch.compile(model, fullgraph=True), x), gradients(model, x), 0.99)
