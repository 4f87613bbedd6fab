import math

import pytest
import torch
from torch import nn

from spikeproof.errors import InputError
from spikeproof.nn import LIF, swap_gradient
from spikeproof.nn.gradients import RULES, GradientRun, parse_gradient
from tests.nn.comparing import noise, spikes_and_gradient


@pytest.mark.parametrize(
    "text", ["triangle:1", "arctan:10", "assg:0.85", "hart:0.15", "bptr", "sigmoid:1e-05"]
)
def test_text_round_trip(text):
    assert str(parse_gradient(text)) == text


@pytest.mark.parametrize(
    "text", ["", "triangel", "arctan:0", "arctan:-2", "sigmoid:nan", "sigmoid:x", "assg:1", "rga:2"]
)
def test_bad_text_is_refused(text):
    with pytest.raises(InputError, match="spike gradient"):
        parse_gradient(text)


@pytest.mark.parametrize("shape", dict.fromkeys(rule.shape for rule in RULES.values()))
def test_each_slope_has_unit_area(shape):
    distance = torch.arange(-200, 200, 1e-3, dtype=torch.float64)
    assert shape(distance, 2.5).sum().item() * 1e-3 == pytest.approx(1, abs=2e-3)


def test_swap_changes_only_the_gradient_and_is_undone_after_an_error():
    model, currents = nn.Sequential(LIF(), nn.Linear(5, 5), LIF(threshold=0.2)), noise(4, 3, 5) + 1
    spikes, gradient = spikes_and_gradient(model, currents)
    for rule in RULES.keys() - {"triangle"}:
        with pytest.raises(KeyError), swap_gradient(model, rule):
            swapped_spikes, swapped_gradient = spikes_and_gradient(model, currents)
            raise KeyError
        assert torch.equal(swapped_spikes, spikes)
        assert not torch.allclose(swapped_gradient, gradient)
    assert torch.equal(spikes_and_gradient(model, currents)[1], gradient)
    assert not model._forward_pre_hooks


def test_swaps_nest_and_the_forward_pass_decides():
    layer, current = LIF(), torch.ones(1, requires_grad=True)
    with swap_gradient(layer, "arctan:10"):
        with swap_gradient(layer, "arctan:4"):
            inner = layer(current)
        outer = layer(current)
    assert [torch.autograd.grad(spike, current)[0].item() for spike in (inner, outer)] == [2, 5]


def gradient_under(rule, currents, upstream, **options):
    return spikes_and_gradient(
        LIF(surrogate=rule, **options), torch.tensor(currents), torch.tensor(upstream)
    )[1]


def test_bptr_passes_through_neurons_that_fired():
    found = gradient_under("bptr", [[0.1, 0.1], [0.1, 2.0]], [[1.0, 2.0], [3.0, 4.0]])
    assert found.tolist() == [[0, 2], [0, 4]]


@pytest.mark.parametrize(("tau", "gains"), [(2, [0, 0.2, 0.6, 0.6, 0]), (None, [0, 0.5, 0.5, 0.5, 0])])
def test_rga_follows_the_mean_current(tau, gains):
    means = [-0.1, 0.4, 0.6, 1.9, 2.1]
    found = gradient_under("rga", [[m - 3 for m in means], [m + 3 for m in means]], [[1.0] * 5] * 2, tau=tau)
    torch.testing.assert_close(found, torch.tensor([gains] * 2))


def test_hart_averages_over_time():
    # u = 1.25, 0.625: the slopes of width 0.5 are 1 and 0.5.
    assert gradient_under("hart:0.5", [1.25, 0.5], [2.0, 8.0], tau=2).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("shape", "pooled"), [((2, 1, 1), (0, 1, 3, 4)), ((1, 2), (0, 1, 2))], ids=["maps", "tokens"]
)
def test_pdsg_takes_each_channels_spread_over_the_steps_so_far(shape, pooled):
    layer = LIF(surrogate="pdsg", detach_membrane=True)
    currents = noise(3, 4, *(5 if size == 1 else size for size in shape)) * torch.tensor([1, 3]).view(shape)
    found = spikes_and_gradient(layer, currents, torch.ones_like(currents))[1]
    _, membranes, distances = layer.trace(currents)
    spreads = torch.cat([membranes[: step + 1].std(pooled, keepdim=True) for step in range(3)])
    expected = torch.distributions.Normal(spreads / 2, spreads).log_prob(distances).exp()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(GradientRun("pdsg").slope("layer", distances, sample_axis=1), expected)


def test_pdsg_survives_equal_membranes():
    assert gradient_under("pdsg", [[1.5, 1.5]], [[1.0, 1.0]])[0, 0] == pytest.approx((2 * math.pi) ** -0.5)


def assg_slope(distance, mean, deviation):
    sharpness = 2 / math.pi * math.tan(math.pi * 0.425) / (mean + 1.5 * deviation + 1e-4)
    return pytest.approx(sharpness / 2 / (1 + (math.pi * sharpness * distance / 2) ** 2), rel=1e-5)


ONCE, TWICE = assg_slope(0.5, 0.95, 0.045), assg_slope(0.5, 0.905, 0.081)


def test_assg_worked_out_on_paper():
    layer, run, currents = LIF(), GradientRun("assg:0.85"), torch.tensor([[0.5]])
    with swap_gradient(layer, run):
        for update, expected in [(True, ONCE), (False, ONCE), (True, TWICE)]:
            run.begin_pass(update)
            assert spikes_and_gradient(layer, currents, torch.ones(1, 1))[1].item() == expected
            run.begin_pass()
            with torch.no_grad():
                layer(currents + 9)


def test_assg_keeps_layers_and_calls_apart():
    run, distance = GradientRun("assg"), torch.tensor([0.5])
    assert [run.slope(key, distance, 0).item() for key in "aab"] == [ONCE] * 3
    run.begin_pass()
    assert [run.slope(key, distance, 0).item() for key in "aaa"] == [TWICE, TWICE, ONCE]


@pytest.mark.parametrize("rows", [[2, 0], [1, 2, 0], [0, 2, 2], [True, False, True], [0, 1, 2, 0]])
def test_assg_statistics_follow_their_samples(rows):
    rows, distance = torch.tensor(rows), noise(2, 3, 4)
    run, alone = GradientRun("assg"), GradientRun("assg")
    run.slope("layer", distance, 1)
    alone.slope("layer", distance[:, rows], 1)
    run.keep(rows)
    run.restart(torch.tensor([1]))
    run.begin_pass()
    alone.begin_pass()
    expected = alone.slope("layer", distance[:, rows], 1)
    expected[:, 1] = GradientRun("assg").slope("layer", distance[:, rows], 1)[:, 1]
    torch.testing.assert_close(run.slope("layer", distance[:, rows], 1), expected)


def test_rate_rules_are_refused_for_single_steps():
    with pytest.raises(InputError, match="all of a neuron's steps"):
        GradientRun("rga").slope("layer", torch.zeros(1), 0)


@pytest.mark.parametrize(
    ("text", "factor", "sharper"),
    [("arctan:6", 1 / 1.3, "arctan:4.62"), ("assg:0.5", 3**0.5, "assg:0.667"), ("hart:1", 2, "hart:1")],
)
def test_sharpening_keeps_three_digits(text, factor, sharper):
    assert parse_gradient(text).sharpened(factor) == parse_gradient(sharper)
