"""The shift threat and its attack, against enumeration of every way to move the events."""

import itertools
import math

import pytest
import torch

from spikeproof.attacks.losses import margin
from spikeproof.attacks.pgd import perturb
from spikeproof.attacks.shifts import expected_counts
from spikeproof.attacks.threat import Threat, parse_eps, threats_for
from spikeproof.errors import InputError
from spikeproof.records.input import Binning, InputSpec
from tests.attacks.bench import FRAMES, best_lead, inputs, linear, run, unbreakable

TRAINS = [(2, 0, 1, 0), (0, 0, 0, 3), (1, 1, 1, 0), (1, 0, 0, 1), (0, 0, 0, 0)]


def reachable(train, reach, capacity=math.inf):
    """Every train that arises when each event moves by itself."""
    frames = range(len(train))
    choices = [[u for u in frames if abs(u - t) <= reach] for t in frames for _ in range(train[t])]
    trains = {tuple(map(moved.count, frames)) for moved in itertools.product(*choices)}
    return {train for train in trains if max(train) <= capacity}


def batch(trains):
    return torch.tensor(list(trains), dtype=torch.float32)[..., None]


@pytest.mark.parametrize("train", TRAINS)
@pytest.mark.parametrize("reach", [0, 1, 2, 9])
@pytest.mark.parametrize("tight", [False, True])
def test_the_threat_holds_the_retimings_and_nothing_else(train, reach, tight):
    threat = Threat("shift", reach, high=max(*train, 1) if tight else math.inf)
    grid = list(itertools.product(range(-1, 5), repeat=4))
    x, expected = batch([train] * len(grid)), reachable(train, reach, threat.high)
    assert set(itertools.compress(grid, threat.contains(batch(grid), x))) == expected
    for made in (
        threat.project(batch(grid), x),
        threat.project(batch(grid) * 0.37, x),
        threat.random_start(x, torch.Generator().manual_seed(0)),
    ):
        assert set(map(tuple, made[..., 0].tolist())) <= expected
    assert threat.project(batch(expected), x[: len(expected)]).equal(batch(expected))


def test_an_event_cannot_be_split_nor_change_its_pixel():
    x = torch.tensor([[[1.0, 0], [0, 0]]] * 3)
    tried = torch.tensor([[[0.5, 0], [0.5, 0]], [[0, 1], [0, 0]], [[0, 0], [1, 0]]])
    assert Threat("shift", 1).contains(tried, x).tolist() == [False, False, True]


def test_a_random_shift_takes_each_frame_within_reach_equally_often():
    x = batch([(1, 0, 0, 0, 0, 1, 0)] * 6000)
    shares = Threat("shift", 1).random_start(x, torch.Generator().manual_seed(0)).mean(0)[:, 0]
    torch.testing.assert_close(shares, torch.tensor([3, 3, 0, 0, 2, 2, 2]) / 6, atol=0.02, rtol=0)


def test_events_spread_by_the_softmax_of_the_frames_within_reach():
    appeal = batch([(1, 3, 4, 1e30)]).log()
    torch.testing.assert_close(
        expected_counts(batch([(4, 8, 0, 0)]), 1, appeal), batch([(1 + 1, 3 + 3, 4, 0)])
    )


@pytest.mark.parametrize("reach", [1, 2])
@pytest.mark.parametrize("steps", [1, 10])
def test_every_event_reaches_its_worst_frame_on_a_linear_model(reach, steps):
    model, x, threat = linear(FRAMES, 2), inputs(FRAMES), Threat("shift", reach, high=math.inf)
    y = torch.zeros(len(x), dtype=torch.long)
    audited = run("retime", unbreakable(model), x, y, threat, steps=steps)
    trained_on = perturb(lambda x: margin(model(x), y), x, threat, steps=steps, step_size=1)
    for x_adv in (audited, trained_on):
        assert threat.contains(x_adv, x).all()
        torch.testing.assert_close(margin(model(x_adv), y), best_lead(model, x, y, threat), atol=0.01, rtol=0)


def test_spikes_that_cannot_share_a_frame_take_the_next_best():
    model, x = linear((5, 1), 2), batch([(0, 1, 1, 1, 0)])
    model[1].weight.copy_(torch.tensor([[0, 0, 0, 0, 0], [3, 0, 5, 1, 2]]))
    x_adv = run("retime", unbreakable(model), x, torch.tensor([0]), Threat("shift", 1), steps=20)
    assert x_adv.flatten().tolist() == [1, 0, 1, 0, 1]


def test_a_shift_is_a_whole_number_of_frames():
    assert parse_eps("1,2", "shift") == [1, 2]
    with pytest.raises(InputError, match="counts the frames by which an event may move"):
        parse_eps("8/255", "shift")


def test_recordings_that_were_made_binary_are_refused():
    axes = dict.fromkeys(("axes", "given", "taken"), "TF")
    binning = Binning(frames=4, by="time", binary=True)
    spec = InputSpec(shape=(4, 3), range=(0, 1), units="events", binning=binning, **axes)
    with pytest.raises(InputError, match="split or merge"):
        threats_for(spec, "shift", 1)
    assert threats_for(spec, "l0", 1) == [Threat("l0", 1)]
