import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from spikeproof.attacks.threat import Threat
from spikeproof.graph import NotUnderstood
from spikeproof.graph.chip.events import RunningCore, Stream
from spikeproof.graph.chip.proof import count_bounds, keeps_class
from spikeproof.graph.chip.training import least_leads, total_bounds
from tests.graph.chip.cores import (
    dense_core,
    every_outcome,
    every_retiming,
    random_convolutions,
    random_dense,
)

# The floor out of reach and near; weights within the threshold and beyond it.
KINDS = [(-32768, 5), (-4, 5), (0, 5), (-32768, 12), (-4, 12)]


def bounds(cores, counts, jitter=0):
    return list(count_bounds(cores, counts.view(1, len(counts), *cores[0].inputs), jitter))


def test_the_bounds_of_one_neuron_by_hand():
    _, found = bounds([dense_core([[5, -5]], 5)], torch.tensor([[2, 1], [0, 3], [4, 0]]))
    assert (found.fewest.flatten().tolist(), found.most.flatten().tolist()) == ([1, 1, 2], [2, 2, 2])


@pytest.mark.parametrize("jitter", [0, 1])
@pytest.mark.parametrize(("floor", "largest"), KINDS)
def test_every_order_in_every_layer_lies_within_the_bounds(floor, largest, jitter):
    generator, fired = torch.Generator().manual_seed(largest - floor), 0
    for _ in range(12):
        cores = random_dense([2, 3, 2], generator, floor, largest)
        counts = torch.randint(0, 3 - jitter, (3, 2), generator=generator)
        outcomes = every_retiming(counts, jitter)
        for core, found in zip(cores, bounds(cores, counts, jitter)[1:], strict=True):
            outcomes = {outcome for frames in outcomes for outcome in every_outcome(core, frames)}
            reached = torch.tensor(list(outcomes)).cumsum(1)
            fewest, most = found.fewest.flatten(1), found.most.flatten(1)
            assert (fewest <= reached.amin(0)).all() and (reached.amax(0) <= most).all()
            if core is cores[0] and (floor, largest, jitter) == (-32768, 5, 0):
                assert fewest.equal(reached.amin(0).double()) and most.equal(reached.amax(0).double())
        fired += bool(reached.any())
    assert fired >= 3


@pytest.mark.parametrize(("floor", "largest"), [(-32768, 9), (-9, 9), (-20, 25)])
def test_random_orders_through_convolutions_lie_within_the_bounds(floor, largest):
    generator, noise = torch.Generator().manual_seed(largest), np.random.default_rng(0)
    cores = random_convolutions(generator, floor, largest)
    x, running = (
        torch.poisson(torch.full((1, 6, 2, 7, 9), 0.2), generator),
        [RunningCore(core) for core in cores],
    )
    found = list(count_bounds(cores, x, 1))
    for trial in range(20):
        stream = Stream.of(Threat("shift", 1, 0, math.inf).random_start(x, generator)[0].numpy())
        for core, limits in zip(running, found[1:], strict=True):
            priority = noise.random((1 if trial % 2 else 6, math.prod(core.core.inputs)))
            stream = core(stream.sorted_by(np.broadcast_to(priority, (6, priority.shape[1]))))
            reached = torch.from_numpy(stream.counts(6, core.size).cumsum(0))
            assert (limits.fewest.flatten(1) <= reached).all() and (reached <= limits.most.flatten(1)).all()
    assert found[1].fewest.any() and reached.any()


def test_a_tie_is_no_proof():
    cores, y = [dense_core([[5, 0], [0, 5]], 5)], torch.tensor([0])
    assert [keeps_class(cores[-1], *bounds(cores, torch.tensor([[n, 2]])), y).item() for n in (2, 3)] == [
        False,
        True,
    ]


def test_a_membrane_that_may_overflow_is_no_proof():
    cores, y = [dense_core([[127], [0]], 1)], torch.tensor([0])
    assert [keeps_class(cores[-1], *bounds(cores, torch.tensor([[n]])), y).item() for n in (200, 300)] == [
        True,
        False,
    ]


def test_a_hard_reset_is_refused_by_name():
    with pytest.raises(NotUnderstood, match="dense resets to zero"):
        bounds([dense_core([[1]], 1, hard_reset=True)], torch.ones(1, 1))


@pytest.mark.parametrize("jitter", [0, 2])
def test_training_sees_the_bounds_of_the_proof(jitter):
    generator = torch.Generator().manual_seed(0)
    # Thresholds that are powers of two keep float32 exact.
    cores = [replace(core, threshold=16) for core in random_convolutions(generator)]
    x = torch.poisson(torch.full((4, 6, 2, 7, 9), 0.5), generator)
    *_, proved = count_bounds(cores, x, jitter)
    fewest, most = total_bounds(cores, x, 1, jitter)
    assert most.any() and most.double().equal(proved.most[-1]) and fewest.double().equal(proved.fewest[-1])


def test_training_sees_the_leads_of_the_proof():
    generator = torch.Generator().manual_seed(0)
    first, last = (replace(core, threshold=8) for core in random_dense([5, 6, 4], generator, -32768, 5))
    last = replace(last, weight=last.weight.abs())
    x, y = torch.poisson(torch.full((4, 6, 5, 1, 1), 2.0), generator), torch.tensor([3, 0, 3, 1])
    _, hidden = count_bounds([first], x, 1)
    weight = last.weight.double()
    proved = last.least_leads(hidden.fewest[-1], hidden.most[-1], weight[y], weight) / 8
    assert proved.any() and least_leads([first, last], x, y, 1, 1).double().equal(proved)


def test_the_gradient_of_a_count_is_that_of_the_highest_charge():
    x = torch.tensor([[3.0, 0], [1, 1], [0, 5]]).view(1, 3, 2, 1, 1)
    core = dense_core([[1, -1]], 2)
    core.weight.requires_grad_()
    (most,) = torch.autograd.grad(total_bounds([core], x, 1, 0)[1].sum(), core.weight)
    (early,) = torch.autograd.grad(total_bounds([core], x, 0.5, 0)[1].sum(), core.weight)
    assert (most.flatten().tolist(), early.flatten().tolist()) == ([2, 0], [2, 0.25])


def test_what_two_classes_have_in_common_cancels():
    """The first neuron fires 0 to 4 times and excites both classes alike. The second gives class 0 one spike."""
    cores = [dense_core([[5, -5, 0], [0, 0, 5]], 5), dense_core([[5, 5], [5, 0]], 5)]
    counts, y = torch.tensor([[4.0, 4, 1]]), torch.tensor([0])
    _, hidden, outputs = bounds(cores, counts)
    assert outputs.fewest.flatten()[0] < outputs.most.flatten()[1] and keeps_class(
        cores[-1], hidden, outputs, y
    )
    assert least_leads(cores, counts.view(1, 1, 3, 1, 1), y).tolist() == [[0, 1]]


@pytest.mark.parametrize(("floor", "largest"), KINDS)
def test_a_certified_class_leads_in_every_order(floor, largest):
    generator, certified = torch.Generator().manual_seed(floor), 0
    for trial in range(24):
        first, last = random_dense([2, 3, 2], generator, floor, largest)
        last = replace(last, weight=last.weight.relu()) if trial % 2 else last
        last.weight[1] //= 1 + trial % 3
        counts = torch.randint(0, 3, (2, 2), generator=generator)
        hidden = every_outcome(first, tuple(map(tuple, counts.tolist())))
        totals = torch.tensor([outcome for frames in hidden for outcome in every_outcome(last, frames)]).sum(
            1
        )
        for y in range(2):
            if keeps_class(last, *bounds([first, last], counts)[1:], torch.tensor([y])):
                certified += 1
                assert (totals[:, y] > totals[:, 1 - y]).all()
    assert certified
