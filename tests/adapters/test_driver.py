from collections import namedtuple

import pytest
import torch
from torch import nn

from spikeproof import seeds
from spikeproof.errors import InputError
from spikeproof.records.flags import Driving
from spikeproof.records.settings import validate
from tests.adapters.kit import adapted, through

# As many steps as samples and classes.
FRAMES = torch.rand(3, 3, 1, 1, 3, generator=seeds.generator(0))
STEPS = FRAMES.flatten(2).transpose(0, 1)
IMAGES = torch.rand(4, 3, 1, 1, generator=seeds.generator(1))
Named = namedtuple("Named", "features logits")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def logits(function, x, **options):
    with adapted(Calling(function), x, **options) as adapter:
        return through(adapter, x)[0]


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [(None, STEPS.mean(0)), ("sum", STEPS.sum(0)), ("last", STEPS[-1]), ("max", STEPS.amax(0))],
)
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x.flatten(2), {}),
        (lambda x: x.flatten(2), {"layout": "NT"}),
        (lambda x: x.flatten(2), {"layout": "TN"}),
        (lambda x: x.view(-1, 3), {"layout": "TN"}),
        (lambda x: x.view(-1, 3), {"layout": "NT"}),
        (lambda x: list(x.flatten(2)), {"layout": "TN"}),
        (lambda x: x.flatten(1), {"loop": "audit"}),
    ],
)
def test_time_is_reduced_along_the_right_axis(function, options, reduce, expected):
    torch.testing.assert_close(logits(function, FRAMES, reduce=reduce, **options), expected)


@pytest.mark.parametrize(
    ("function", "output"),
    [
        (lambda x: (x.flatten(1), None, x), None),
        (lambda x: (0 * x.flatten(1), x.flatten(1)), "1"),
        (lambda x: (0 * x.flatten(1), x.flatten(1)), -1),
        (lambda x: {"aux": 0 * x.flatten(1), "logits": x.flatten(1)}, "logits"),
        (lambda x: Named(0 * x.flatten(1), x.flatten(1)), "logits"),
        (lambda x: [0 * x.flatten(1), 2 * x.flatten(1)], "all"),
        (lambda x: x, None),
    ],
)
def test_the_logits_are_picked_from_among_the_outputs(function, output):
    assert torch.equal(logits(function, IMAGES, output=output), IMAGES.flatten(1))


def test_time_may_come_last_in_the_output_if_its_length_tells():
    frames = FRAMES[:, :2]
    torch.testing.assert_close(logits(lambda x: x.flatten(2).transpose(1, 2), frames), STEPS[:2].mean(0))


def test_mean_and_deviation_are_applied_per_channel_inside_the_gradient():
    with adapted(nn.Flatten(), IMAGES, mean="0.5,0.25,0", std=[0.5, 0.25, 2]) as adapter:
        found, gradient = through(adapter, IMAGES)
    torch.testing.assert_close(
        found, (IMAGES.flatten(1) - torch.tensor([0.5, 0.25, 0])) * torch.tensor([2, 4, 0.5])
    )
    assert gradient[0].flatten().tolist() == [0, 4, 1]


def test_a_model_that_writes_to_its_input_changes_nothing_outside():
    x = IMAGES.clone()
    with adapted(Calling(lambda x: x.sub_(0.5).flatten(1)), x) as adapter, torch.no_grad():
        adapter.forward(x)
    assert torch.equal(x, IMAGES)


@pytest.mark.parametrize(
    ("function", "x", "options", "message"),
    [
        (lambda x: (x.flatten(1), x.flatten(1)), IMAGES, {}, "--output 0"),
        (
            lambda x: {"out": x.flatten(1)},
            IMAGES,
            {"output": "logits"},
            r"out: a tensor \[3, 3\].*--output out",
        ),
        (lambda x: x.flatten(1), IMAGES, {"output": 0}, "single tensor"),
        (lambda x: None, IMAGES, {}, "NoneType"),
        (lambda x: x.flatten(1).mean(0), IMAGES, {}, r"returns \[3\] and \[3\].*--layout TN"),
        (lambda x: x.view(1009, -1), IMAGES, {}, "test_driver.py, line.*any size"),
        (lambda x: x.flatten(1), IMAGES, {"loop": "audit"}, "--steps T"),
        (lambda x: x.flatten(1), IMAGES, {"reduce": "sum"}, "no time axis"),
        (lambda x: x.flatten(1), IMAGES, {"mean": "0.1,0.2"}, "2 values, and the data has 3 channel"),
        (lambda x: x.flatten(2), FRAMES, {"layout": "TN", "steps": 8}, "has 3 frames"),
    ],
)
def test_nothing_is_guessed(function, x, options, message):
    with pytest.raises(InputError, match=message):
        logits(function, x, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loop": "audit", "layout": "TN"}, "one of the two"),
        ({"steps": 4}, "needs --loop audit"),
        ({"std": "0.2,0"}, "must be positive"),
        ({"mean": "grey"}, "Expected a number"),
        ({"layout": "NCHW"}, "'TN', 'NT'"),
    ],
)
def test_flags_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        validate(Driving, options, "Options")
