import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.nn import faster, reference_kernels, swap_gradient
from spikeproof.nn.faster import FasterForms, faster_call
from spikeproof.nn.kernels import processor
from spikeproof.nn.kernels.fused import normalize_and_fire, ramp_plan
from spikeproof.nn.kernels.packing import Products
from spikeproof.nn.kernels.winograd import convolution as winograd
from spikeproof.nn.kernels.winograd.forms import FOUR_BY_FOUR, TWO_BY_TWO, form_for

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="The fast forms need MKL.")
with_bfloat16 = pytest.mark.skipif(
    not processor.multiplies_bfloat16() or processor.has_matrix_unit(), reason="It needs AVX-512's bfloat16."
)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def layer(**changes):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Conv2d(**{"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1} | changes)


def with_gradients(convolve, images, weight):
    images, weight = images.clone().requires_grad_(), weight.clone().requires_grad_()
    out = convolve(images, weight)
    return out, *torch.autograd.grad(out, (images, weight), noise(*out.shape, seed=2).to(out))


@pytest.mark.parametrize(
    ("form", "count", "height", "width"),
    [
        *((FOUR_BY_FOUR, 3, height, width) for height, width in [(4, 4), (7, 7), (5, 13), (1, 9), (3, 2)]),
        (FOUR_BY_FOUR, 45, 16, 16),  # Several slabs of unequal size.
        (FOUR_BY_FOUR, 1, 90, 70),  # An image larger than a slab.
        *((TWO_BY_TWO, 5, height, width) for height, width in [(2, 2), (1, 2), (2, 1)]),
        (TWO_BY_TWO, 601, 2, 2),
    ],
)
@pytest.mark.parametrize("way", ["bmm", "panels", "blocks"])
def test_each_form_gives_the_exact_convolution_and_its_gradients(
    form, count, height, width, way, monkeypatch
):
    monkeypatch.setattr(winograd, "_is_narrow", lambda *_: way == "blocks" and form is FOUR_BY_FOUR)
    monkeypatch.setattr(processor, "mkl_lags", lambda: way == "panels")
    images, weight = noise(count, 16, height, width), noise(48, 16, 3, 3, seed=1)
    found = with_gradients(lambda x, w: winograd.convolve(x, w, form, Products()), images, weight)
    exact = with_gradients(lambda x, w: torch.conv2d(x, w, padding=1), images.double(), weight.double())
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * theirs.std()


@pytest.mark.parametrize("outputs", [32, 1040], ids=["blocks", "slabs"])
def test_each_gradient_is_the_same_alone_and_on_several_threads(outputs):
    images, weight, upstream = noise(37, 16, 9, 6), noise(outputs, 16, 3, 3, seed=1), noise(37, outputs, 9, 6)
    exact = torch.nn.grad.conv2d_input(images.shape, weight, upstream, padding=1)
    exact = exact, torch.nn.grad.conv2d_weight(images, weight.shape, upstream, padding=1)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for wanted in range(2):
            leaves = [t.clone().requires_grad_(at == wanted) for at, t in enumerate((images, weight))]
            (found,) = torch.autograd.grad(
                winograd.convolve(*leaves, FOUR_BY_FOUR, Products()), leaves[wanted], upstream
            )
            assert (found - exact[wanted]).abs().max() < 1e-4 * exact[wanted].std()
    finally:
        torch.set_num_threads(threads)


def test_second_derivatives_pass_through():
    def curvature(convolve):
        images, weight = noise(2, 16, 4, 4).requires_grad_(), noise(16, 16, 3, 3, seed=1).requires_grad_()
        slopes = torch.autograd.grad(
            (convolve(images, weight) / 9).sin().sum(), (images, weight), create_graph=True
        )
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), (images, weight))

    found = curvature(lambda x, w: winograd.convolve(x, w, FOUR_BY_FOUR, Products()))
    torch.testing.assert_close(
        found, curvature(lambda x, w: torch.conv2d(x, w, padding=1)), rtol=1e-3, atol=1e-3
    )


def test_the_shape_chooses_the_form():
    assert form_for(256, 64, 128, 16, 16) is FOUR_BY_FOUR
    assert form_for(256, 512, 512, 2, 2) is TWO_BY_TWO
    assert form_for(16, 16, 16, 8, 8) is None
    assert form_for(4, 512, 512, 4, 4, kept=True) is FOUR_BY_FOUR
    for shape in [
        (256, 3, 64, 32, 32),
        (256, 40, 64, 8, 8),
        (2, 512, 512, 4, 4),
        (256, 64, 64, 5, 5),
        (0, 64, 64, 8, 8),
    ]:
        assert form_for(*shape) is None


def test_a_bias_and_a_plain_layout_are_taken():
    conv, images = layer(), noise(64, 32, 8, 8)
    torch.testing.assert_close(faster_call(conv, images), conv(images), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": 0},
        {"padding_mode": "reflect"},
        {"kernel_size": 5},
    ],
    ids=str,
)
def test_other_convolutions_are_left_to_pytorch(changes):
    assert faster_call(layer(**changes), noise(64, 32, 8, 8)) is None


def test_a_hook_other_precisions_and_the_reference_keep_the_direct_sum():
    conv, images = layer(), noise(64, 32, 8, 8)
    for context in (
        reference_kernels,
        lambda: torch.autocast("cpu", torch.float16),
        lambda: conv.register_forward_hook(print),
    ):
        with context():
            assert faster_call(conv, images) is None
    assert faster_call(conv.double(), images.double()) is None


@pytest.mark.parametrize("name", ["convnet", "resnet20"])
def test_a_model_in_eval_mode_keeps_its_logits_unless_it_is_proposing(name):
    model, x = spikeproof.build(name, shape=(3, 16, 16), classes=4).eval(), noise(64, 3, 16, 16).sigmoid()
    fast = FasterForms()
    with torch.no_grad():
        before = model(x)
        assert not fast.differed(x.device)
        with fast.allowed():
            proposed = model(x)
        assert fast.differed(x.device)
        assert torch.equal(model(x), before)
    assert not torch.equal(proposed, before)
    torch.testing.assert_close(proposed, before, rtol=0, atol=1e-4)


def gap(found, exact):
    return float((found.detach() - exact.detach()).norm() / exact.detach().norm())


@with_bfloat16
@pytest.mark.parametrize("narrow", [True, False], ids=["blocks", "slabs"])
def test_under_autocast_the_form_stays_within_two_percent(narrow, monkeypatch):
    monkeypatch.setattr(winograd, "_is_narrow", lambda *_: narrow)
    images, weight = noise(37, 16, 11, 12), noise(48, 16, 3, 3, seed=1)  # An odd number of tiles in a block.
    found = with_gradients(torch.autocast("cpu")(lambda x, w: faster.conv2d(x, w, padding=1)), images, weight)
    exact = with_gradients(lambda x, w: torch.conv2d(x, w, padding=1), images, weight)
    assert [tensor.dtype for tensor in found] == [torch.bfloat16, torch.float32, torch.float32]
    assert all(0.005 < gap(*pair) < 0.02 for pair in zip(found, exact, strict=True))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="It needs oneDNN.")
@pytest.mark.parametrize("turned", [False, True])
def test_a_dense_layer_gives_the_exact_values_and_two_derivatives(turned, monkeypatch):
    monkeypatch.setattr(processor, "mkl_lags", lambda: True)

    def results(linear, dtype):
        x, weight = (
            noise(3, 50, 260)[..., ::2],
            noise(130, 120, seed=1).T if turned else noise(120, 130, seed=1),
        )
        leaves = [t.to(dtype).requires_grad_() for t in (x, weight / 11, noise(120, seed=2))]
        out = linear(*leaves)
        first = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True)
        slopes = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return out, *first, *torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    assert faster.faster_linear(noise(3, 50, 130), noise(120, 130), None, Products()) is not None
    found, exact = results(faster.linear, torch.float32), results(nn.functional.linear, torch.float64)
    assert all(gap(*pair) < 1e-5 for pair in zip(found, exact, strict=True))


COARSE_LAYERS = {
    "narrow": (layer, (16, 32, 8, 8)),
    "wide": (lambda: layer(in_channels=144, out_channels=128), (3, 144, 8, 7)),
    "turned": (lambda: layer(kernel_size=(5, 3), padding=(1, 2)), (3, 32, 8, 9)),
    "strided": (lambda: layer(out_channels=64, kernel_size=4, stride=2), (3, 32, 8, 9)),
    "first": (lambda: layer(in_channels=3), (3, 3, 8, 9)),
    "dense": (lambda: nn.Linear(130, 140), (128, 130)),
}


@with_bfloat16
@pytest.mark.parametrize("kind", COARSE_LAYERS)
def test_a_coarse_proposal_rounds_only_its_gradient_and_packs_each_weight_once(kind):
    make, shape = COARSE_LAYERS[kind]
    module, x, forms = make().eval().requires_grad_(False), noise(*shape).requires_grad_(), FasterForms(True)
    exact, kept = module(x), []
    for _ in range(2):
        with forms.allowed():
            found = faster_call(module, x)
        slopes = [torch.autograd.grad(out, x, exact.detach(), retain_graph=True)[0] for out in (found, exact)]
        assert gap(found, exact) < 1e-5 and 1e-3 < gap(*slopes) < 0.02
        kept.append([id(packed) for _, packed in forms.products.kept.values()])
    assert kept[0] == kept[1] != []


def test_assg_on_coarse_statistics_keeps_its_direction():
    neuron, currents = spikeproof.nn.LIF(), noise(4, 3, 70).requires_grad_()

    def gradient(coarse):
        with FasterForms(coarse).allowed(), swap_gradient(neuron, "assg"):
            return [torch.autograd.grad(neuron(currents).sum(), currents)[0] for _ in range(20)][-1]

    assert 1e-4 < gap(gradient(True), gradient(False)) < 0.03


def test_a_push_in_bfloat16_moves_the_ramp_as_one_in_float32():
    x, push, norm = noise(1, 3, 4, 4, 20), noise(3, 20, 4, 4, seed=1).bfloat16(), nn.BatchNorm2d(20).eval()
    found = normalize_and_fire(x, norm, 1, False, ramp_plan(1.0, nn.Hardtanh(0, 1), push))
    torch.testing.assert_close(found[0].movedim(3, 1), (norm(x[0].movedim(3, 1)) + push).clamp(0, 1))


def test_a_processor_without_bfloat16_keeps_to_float32(monkeypatch):
    monkeypatch.setattr(processor, "multiplies_bfloat16", lambda: False)
    assert FasterForms(coarse=True).products.backward == torch.float32
    with torch.autocast("cpu"):
        assert faster_call(layer(), noise(64, 32, 8, 8)) is None


@pytest.mark.parametrize("coarse", ["float32", "bfloat16"])
def test_an_audit_records_what_its_searches_may_multiply_in(coarse, monkeypatch):
    monkeypatch.setattr(processor, "multiplies_bfloat16", lambda: coarse == "bfloat16")
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False)), noise(4, 1, 2, 2).sigmoid()
    model[1].weight.data = torch.eye(2, 4)
    result = spikeproof.audit(model, x, model(x).argmax(1), 0.5, level="quick")
    assert (result.precision, result.gradient_precision) == ("float32", coarse) and "numba" in result.products
