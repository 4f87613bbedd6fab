"""State that a one-step model returns goes back into it, or the model is refused."""

from collections import namedtuple

import pytest
import torch
from torch import nn

from spikeproof import seeds
from spikeproof.errors import InputError
from tests.adapters.kit import adapted, through

X = torch.rand(3, 4, generator=seeds.generator(0))
Step = namedtuple("Step", "total logits")

# Each has the logits x, 2x and 3x at its three steps, unless its state is dropped or mixed up.


def by_place(self, x, total=0.0):
    return x + total, x + total


def required(self, x, total):
    summed = x if total is None else x + total
    return summed, summed


def state_first(self, x, total=0):
    total = x + total
    return total, 1 * total


def crossed(self, x, total=0, decoy=0, mask=None):
    total, decoy = x + total, -x
    return 1 * total, decoy, total


def nested(self, x, hidden=(0, 0)):
    return x + hidden[1], (-x, x + hidden[1])


def spread(self, x, *state):
    return x + sum(state), x + sum(state)


def in_a_dict(self, x, total=0):
    return {"total": x + total, "logits": x + total}


def in_a_named_tuple(self, x, total=0):
    return Step(x + total, x + total)


def only_state(self, x, state=None, mask=None):
    summed = x if state is None else x + state
    return summed, summed


def unclear(self, x, one=0, two=0, three=0):
    return x + one, x + two


def model_with(forward):
    return type("OneStep", (nn.Module,), {"forward": forward})()


@pytest.mark.parametrize(
    "forward",
    [by_place, required, state_first, crossed, nested, spread, in_a_dict, in_a_named_tuple, only_state],
)
def test_returned_state_is_passed_back(forward):
    with adapted(model_with(forward), X, loop="audit", steps=3, reduce="last") as adapter:
        torch.testing.assert_close(through(adapter, X)[0], 3 * X)
        assert any("passed back" in note for note in adapter.notes)


@pytest.mark.parametrize(("forward", "output"), [(unclear, 0), (by_place, 1)])
def test_state_that_cannot_be_placed_is_refused(forward, output):
    with (
        pytest.raises(InputError, match="unclear which to pass back"),
        adapted(model_with(forward), X, loop="audit", steps=3, output=output),
    ):
        pass


def test_a_recurrent_cell_fed_a_sequence_equals_the_whole_layer():
    with seeds.global_seed(0):
        cell, whole, x = nn.LSTM(4, 5), nn.LSTM(4, 5, batch_first=True), torch.rand(3, 6, 4)
    whole.load_state_dict(cell.state_dict())

    def forward(self, x, hidden=None):
        output, hidden = self.cell(x[None], hidden)
        return output[0], hidden

    (model := model_with(forward)).cell = cell
    with adapted(model, x, loop="audit", reduce="last") as adapter:
        torch.testing.assert_close(through(adapter, x)[0], whole(x)[0][:, -1])


def test_a_recurrent_layer_is_kept_from_cudnn_only_where_a_gradient_is_needed():
    """cuDNN refuses the backward pass of an RNN in eval mode."""
    model, x, seen = nn.RNN(4, 5, batch_first=True), X[:, None], set()
    model.register_forward_pre_hook(
        lambda _, args: seen.add((args[0].requires_grad, torch.backends.cudnn.enabled))
    )
    with adapted(model, x, layout="NT", output=0) as adapter:
        assert through(adapter, x)[1].any()
    assert seen == {(True, False), (False, True)} and torch.backends.cudnn.enabled
