import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from spikeproof.errors import InputError
from spikeproof.graph.chip.events import RunningCore, Stream
from spikeproof.graph.chip.orders import execute, worst_execution
from tests.graph.chip.cores import dense_core, every_outcome, matrix, random_convolutions, random_dense, take


def spikes(core, *addresses):
    return len(RunningCore(core)(Stream(np.array(addresses), np.zeros(len(addresses), int))).addresses)


def test_the_order_of_two_events_decides_a_spike():
    core = dense_core([[5, -5]], 5)
    assert (spikes(core, 0, 1), spikes(core, 1, 0)) == (1, 0)


def test_an_event_brings_one_spike_and_the_rest_waits_for_the_next():
    core = dense_core([[12, 0]], 5)
    assert (spikes(core, 0), spikes(core, 0, 1), spikes(core, 0, 1, 1)) == (1, 2, 2)


def test_the_floor_forgets_inhibition():
    assert spikes(dense_core([[3, -5]], 5, floor=-1), 1, 1, 0, 0) == 1
    assert spikes(dense_core([[3, -5]], 5), 1, 1, 0, 0) == 0


@pytest.mark.parametrize("hard_reset", [False, True])
def test_the_kernel_gives_the_spikes_of_a_plain_simulation(hard_reset):
    generator = torch.Generator().manual_seed(0)
    stream = Stream.of(torch.poisson(torch.full((3, 2, 7, 9), 0.4), generator).numpy())
    for core in random_convolutions(generator, floor=-12, largest=14):
        core = replace(core, hard_reset=hard_reset)
        synapses, membranes, expected = matrix(core), (0,) * math.prod(core.neurons), []
        for address, frame in zip(*stream, strict=True):
            membranes, fired = take(core, synapses, membranes, address)
            expected += [(frame, neuron) for neuron in fired]
        stream = RunningCore(core)(stream)
        assert len(expected) > 20 and sorted(zip(stream.frames, stream.addresses, strict=True)) == sorted(
            expected
        )


def test_more_spikes_than_were_expected_all_come_out():
    assert spikes(dense_core([[1]] * 50, 1), *[0] * 100) == 5000


def test_too_many_events_are_refused_before_they_are_listed():
    with pytest.raises(InputError, match="the limit is"):
        Stream.of(np.full((2, 2), 1e12))


def test_the_search_finds_most_harmful_orders_and_only_real_ones():
    generator, breakable, broken = torch.Generator().manual_seed(1), 0, 0
    for _ in range(40):
        cores = random_dense([3, 3, 2], generator)
        counts, running = (
            torch.randint(0, 3, (2, 3), generator=generator),
            [RunningCore(core) for core in cores],
        )
        label = execute(running, Stream.of(counts.numpy())).outputs.argmax()
        hidden = every_outcome(cores[0], tuple(map(tuple, counts.tolist())))
        totals = {
            tuple(np.sum(outcome, 0)) for frames in hidden for outcome in every_outcome(cores[1], frames)
        }
        found = worst_execution(running, counts.numpy(), label)
        assert tuple(found.outputs) in totals
        breakable += any(np.argmax(total) != label for total in totals)
        broken += found.outputs.argmax() != label
    assert breakable >= 10 and broken >= 0.9 * breakable
