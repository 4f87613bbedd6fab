import pytest
import torch
from torch import nn

from spikeproof.nn import LIF, swap_gradient
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.blocks import ConvBlock, over_time
from spikeproof.nn.gradients import RULES, GradientRun
from tests.nn.comparing import assert_matches_reference, block, everything, noise, operators_run, sequence


def saved_sizes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: None):
        model(x)
    return sizes


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("pool", [True, None, nn.MaxPool2d(2), nn.AvgPool2d(2, ceil_mode=True)])
@pytest.mark.parametrize("shape", [(5, 6, 6), (1, 7, 5), (17, 2, 3), (40, 21, 18)])
def test_fused_block_matches_its_layers(training, constant, pool, shape):
    channels, height, width = shape
    x = sequence(1 if constant else 3, 4, height, width)
    assert_matches_reference(block(channels, pool).train(training), x, 3 if constant else None)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("pool", [True, None])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Hardtanh(0.0, 1.0)])
def test_a_relu_is_fused_too_and_keeps_a_nan(training, pool, activation):
    model = block(19, pool, activation).train(training)
    assert_matches_reference(model, sequence(2, 4, 7, 6))
    assert "spikeproof::fire" in operators_run(model, sequence())
    assert model(sequence() * torch.nan).isnan().all()


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_other_batch_norms_work(options):
    assert_matches_reference(block(**options), sequence())


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_matches_the_reference_while_the_batch_changes(rule):
    def gradients():
        model, run, x, found = block().eval(), GradientRun(rule), sequence(), []
        with swap_gradient(model, run):
            for step in range(5):
                run.begin_pass(update=step != 1)
                point = (x + step / 10).requires_grad_()
                found += torch.autograd.grad(model(point).square().sum(), point)
                if step == 2:
                    run.keep(torch.tensor([3, 0, 1]))
                    run.restart(torch.tensor([1]))
                    x = x[:, [3, 2, 1]]
        return found

    with reference_kernels():
        expected = gradients()
    torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-5)


def test_block_saves_one_tensor_of_the_neurons_size():
    neurons = 3 * 4 * 16 * 6 * 6
    assert [size for size in saved_sizes(block(16), sequence()) if size > neurons / 8] == [neurons]


def test_constant_input_is_convolved_and_saved_once():
    assert max(saved_sizes(block(16), sequence(1).expand(9, -1, -1, -1, -1))) == 4 * 16 * 6 * 6


def test_over_time_keeps_a_constant_sequence_constant():
    x = torch.randn(2, 3).expand(4, 2, 3)
    layer = nn.Linear(3, 5)
    assert over_time(layer, x).stride(0) == 0
    torch.testing.assert_close(over_time(layer, x), over_time(layer, x.contiguous()))


def test_eval_spikes_equal_the_plain_layers_even_at_the_threshold():
    model = block(24, pool=None).eval()
    model.conv, norm = nn.Identity(), model.norm
    crossing = (
        (1 - norm.bias) / norm.weight * (norm.running_var + norm.eps).sqrt() + norm.running_mean
    ).detach()
    x = (crossing[:, None] + 3e-8 * torch.arange(-32, 32)).view(1, 1, 24, 8, 8)
    with reference_kernels():
        expected = model(x)
    assert 0.3 < expected.mean() < 0.7
    assert torch.equal(model(x), expected)


def test_batch_statistics_survive_a_large_mean():
    model = block(2, momentum=1.0)
    model.conv = nn.Identity()
    x = 1000 + sequence(samples=50) / 20
    model(x)
    torch.testing.assert_close(
        model.norm.running_var, x.double().var((0, 1, 3, 4)).float(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("child", ["conv", "norm", "activation", "pool"])
def test_hooks_see_their_layer(child):
    model, seen = block().eval(), []
    expected = model(sequence())
    getattr(model, child).register_forward_hook(lambda *_: seen.append(child))
    assert torch.equal(model(sequence()), expected)
    assert seen == [child]


class Amplified(LIF):
    def drive(self, currents):
        return 1.5 * currents


class Inverted(LIF):
    def emit(self, spikes):
        return (1 - spikes) * torch.linspace(0, 1, spikes.shape[-1])


class Delayed(LIF):
    def forward(self, currents):
        return super().forward(currents).roll(1, 0)


@pytest.mark.parametrize("variant", [Amplified, Inverted, Delayed])
def test_variants_keep_their_own_code_and_the_kernel(variant):
    model = block(neuron=variant())
    assert_matches_reference(model, sequence())
    assert "spikeproof::fire" in operators_run(model, sequence())


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_match_the_reference(training):
    def curvature():
        model, x = block(neuron=LIF(surrogate="sigmoid")).train(training), sequence(1).requires_grad_()
        (slope,) = torch.autograd.grad(
            model(x.expand(3, -1, -1, -1, -1)).square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    with reference_kernels():
        expected = curvature()
    torch.testing.assert_close(curvature(), expected, rtol=1e-3, atol=1e-3)


def test_live_passes_do_not_disturb_each_other():
    def losses(model):
        yield model.eval()(sequence()).sum()
        yield model.train()(-sequence()).square().sum()
        yield model(sequence() / 2).sum()

    together, apart = block(), block()
    sum(losses(together)).backward()
    for loss in losses(apart):
        loss.backward()
    torch.testing.assert_close([p.grad for p in together.parameters()], [p.grad for p in apart.parameters()])


def test_samples_do_not_depend_on_their_batch():
    model, x = block(16).eval(), sequence(samples=20)
    assert torch.equal(torch.cat([model(part) for part in x.split([8, 8, 3, 1], 1)], 1), model(x))


@pytest.mark.parametrize(("channels", "side"), [((1, 8), 28), ((32, 64), 16), ((64, 64), 2)])
def test_currents_are_rounded_alike_in_any_batch(channels, side):
    model, currents = ConvBlock(nn.Conv2d(*channels, 3, padding=1), nn.Identity(), LIF()).eval(), []
    model.activation.register_forward_pre_hook(lambda _, inputs: currents.append(inputs[0][:, 0]))
    x = noise(70, channels[0], side, side)
    for samples in (1, 3, 70):
        model(x[:samples].expand(2, -1, -1, -1, -1))
    assert torch.equal(currents[0], currents[2]) and torch.equal(currents[1], currents[2])


def test_autocast_stays_close_to_float32():
    model, x = block(16), sequence(samples=16)
    out, gradient, *_ = everything(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        rough_out, rough_gradient, *_ = everything(model, x)
    assert rough_out.dtype == torch.bfloat16
    assert (rough_out != out).float().mean() < 0.02
    assert torch.cosine_similarity(rough_gradient.flatten(), gradient.flatten(), 0) > 0.99


def test_parametrized_norm_is_read_once():
    model, reads = block(), []
    nn.utils.parametrize.register_parametrization(model.norm, "weight", nn.Identity())
    model.norm.parametrizations.weight.register_forward_hook(lambda *_: reads.append(1))
    model(sequence())
    assert reads == [1]


def test_wrong_channel_count_is_refused():
    model = block()
    model.norm = nn.BatchNorm2d(9)
    with pytest.raises(RuntimeError, match="running_mean"):
        model(sequence())
