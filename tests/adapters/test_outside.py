"""What people keep outside their model is given as flags, and the audit names the flags that work."""

import re

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof import seeds
from spikeproof.errors import InputError
from tests.adapters.hand_made import SPIKES, OneStep, Stateful
from tests.adapters.kit import STEPS, Unrolled, adapted, counts, images, through
from tests.adapters.test_driver import FRAMES, Calling, logits
from tests.auditing.toys import check

LEVELS = torch.tensor([[0.0, 0.26, 0.5, 1.0]]).repeat(3, 1)


def integrate(steps):
    """A readout of [T, N, 3] that tells any two orders of the steps apart."""
    return (steps.view(len(steps), -1, 3) * 2.0 ** torch.arange(len(steps)).view(-1, 1, 1)).sum(0)


def test_the_poisson_encoder_fires_at_the_inputs_rate_and_has_the_gradient_of_that_rate():
    with adapted(nn.Identity(), LEVELS, encoder="poisson", layout="TN", steps=4000) as adapter:
        rates, gradient = through(adapter, LEVELS)
        assert counts(adapter) == (0, 0, 0)
    assert (rates - LEVELS).abs().max() < 0.03 and rates[:, 2].unique().numel() > 1
    torch.testing.assert_close(gradient, torch.arange(4.0).expand(3, 4), atol=1e-3, rtol=0)


def test_the_latency_encoder_fires_once_and_earlier_for_more():
    timing = Calling(lambda spikes: (spikes * torch.arange(1, 10).view(-1, 1, 1)).sum(0))
    with adapted(timing, LEVELS, encoder="latency", layout="TN", steps=9) as adapter:
        times, gradient = through(adapter, LEVELS)
    assert times[0].tolist() == [9, 7, 5, 1] and (gradient[:, 1:] < 0).all()
    assert gradient[0, 2] == pytest.approx(2 * -8, rel=0.01)


def test_the_encoders_equal_those_of_spikingjelly():
    encoding = pytest.importorskip("spikingjelly.activation_based.encoding")
    x, theirs = images().flatten(1), encoding.LatencyEncoder(20)
    expected = torch.stack([theirs(x) for _ in range(20)])
    whole = logits(
        lambda spikes: spikes.transpose(0, 1).flatten(1), x, encoder="latency", layout="TN", steps=20
    )
    assert torch.equal(whole, expected.transpose(0, 1).flatten(1))


def test_an_encoder_makes_the_model_randomized_and_its_layers_stay_in_reach():
    model, x = OneStep(Stateful), images(4)
    flags = {"encoder": "poisson", "loop": "audit", "steps": STEPS, "draws": 1}
    result = spikeproof.audit(model, x, Unrolled()(x).argmax(1), attacks="fgsm", level=None, **flags)
    assert result.randomized and result.spiking_layers.swapped == 2 and check(result, "spiking-layers").passed


@pytest.mark.parametrize(
    ("function", "x", "options"),
    [
        (lambda x: integrate(x.view(3, -1, 3)), FRAMES, {"layout": "T*N"}),
        (lambda x: integrate(x.view(-1, 3, 3).transpose(0, 1)), FRAMES, {"layout": "N*T"}),
        (lambda x: integrate(x @ torch.eye(3)), FRAMES, {"layout": "TN", "input_shape": 3}),
        (integrate, FRAMES.flatten(2), {"layout": "TN"}),
        (integrate, FRAMES.view(3, 1, 3, 3), {"layout": "TN", "input_shape": "3,3"}),
        (lambda x: integrate(x.T.view(3, 3, -1).mT), FRAMES, {"input_shape": "9"}),
    ],
)
def test_the_model_gets_its_input_in_the_shape_that_the_flags_say(function, x, options):
    torch.testing.assert_close(logits(function, x, **options), integrate(FRAMES.flatten(2).transpose(0, 1)))


def test_the_first_spike_decides_however_many_follow():
    trains = torch.tensor([[0.0, 1, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0]]).expand(3, 4, 3)
    with adapted(nn.Identity(), trains, layout="TN", reduce="first") as adapter:
        found, gradient = through(adapter, trains)
    assert found[0].tolist() == [0.75, 1, 0] and gradient[0, :, 2].tolist() == [2, 1.5, 1, 0.5]


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (FRAMES, {"layout": "TN", "reduce": "first"}, "not spikes"),
        (FRAMES, {"layout": "TN", "input_shape": 4}, "9 values, 3 in each step"),
        (FRAMES, {"layout": "TN", "steps": 3, "encoder": "poisson"}, "has a time axis"),
        (LEVELS, {"encoder": "poisson"}, "--steps T"),
        (LEVELS, {"input_shape": "0,4"}, "above 0"),
    ],
)
def test_flags_that_do_not_fit_the_data_are_refused(x, options, message):
    with pytest.raises(ValueError, match=message):
        logits(lambda x: x.flatten(2), x, **options)


class Wanting(Unrolled):
    """Takes its input only as `axes` axes, and unfolds it to [T, N, 1, 6, 6] with `unfold`."""

    T = 5

    def __init__(self, axes, unfold):
        super().__init__(SPIKES["bound at import"])
        self.axes, self.unfold = axes, unfold

    def forward(self, x):
        assert x.ndim == self.axes
        return sum(2**t * Unrolled.forward(self, step) for t, step in enumerate(self.unfold(x)))


@pytest.mark.parametrize(
    ("axes", "unfold", "flags"),
    [
        (2, lambda x: x.view(1, -1, 1, 6, 6), "--input-shape 36"),
        (5, lambda x: x, "--layout TN --steps 5"),
        (5, lambda x: x.transpose(0, 1), "--layout NT --steps 5"),
        (4, lambda x: x.view(5, -1, 1, 6, 6), "--layout 'T*N' --steps 5"),
        (4, lambda x: x.view(-1, 5, 1, 6, 6).transpose(0, 1), "--layout 'N*T' --steps 5"),
        (3, lambda x: x.unflatten(2, (1, 6, 6)), "--input-shape 36 --layout TN --steps 5"),
    ],
)
def test_a_model_that_fails_is_told_the_flags_that_work(axes, unfold, flags):
    with pytest.raises(InputError, match="The model failed") as refusal, adapted(Wanting(axes, unfold)):
        pass
    assert re.search(r"It runs with (.*?)\. Give", str(refusal.value))[1].split("; or with ")[0] == flags


def test_a_model_that_no_flags_mend_is_told_so():
    with seeds.global_seed(0), pytest.raises(InputError, match="No other way"), adapted(nn.Linear(7, 2)):
        pass


@pytest.mark.parametrize(
    ("shape", "layer", "flags"),
    [
        ((5, 1, 6), nn.Unflatten(1, (1, 1)), {"loop": "audit"}),
        ((2, 6), nn.Unflatten(2, (2, 3)), {"loop": "audit", "steps": 4}),
        ((4, 6), nn.Unflatten(2, (2, 3)), {"input_shape": "4,6", "loop": "audit", "steps": 4}),
    ],
    ids=["tonic's frames of sound", "a signal", "a signal with a channel for each step"],
)
def test_a_second_axis_is_taken_for_time_or_for_channels_as_the_flags_say(shape, layer, flags):
    neuron = pytest.importorskip("snntorch").Leaky(0.5, threshold=0.01, init_hidden=True)
    model, x, seen = nn.Sequential(layer, nn.Flatten(), neuron), torch.rand(3, *shape), []
    with adapted(model, x, **flags) as adapter, layer.register_forward_pre_hook(lambda _, a: seen.extend(a)):
        adapter.logits(x)
    assert torch.stack(seen).equal(x.expand(4, *x.shape) if "steps" in flags else x.transpose(0, 1))
    expected = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in flags.items())
    with (
        pytest.raises(InputError, match=f"It runs with {expected}"),
        adapted(model, x, layout="T*N", input_shape=6),
    ):
        pass
