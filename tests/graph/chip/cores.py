"""Small random cores, and a plain simulation of them to compare with."""

import itertools
import math

import torch

from spikeproof.graph.chip.core import Core


def dense_core(weight, threshold, **settings):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    return Core("dense", (weight.shape[1], 1, 1), weight[..., None, None], threshold, **settings)


def random_dense(sizes, generator, floor=-32768, largest=5, threshold=5):
    """Each neuron has one strong inhibiting synapse, and the others excite."""
    cores = []
    for before, after in itertools.pairwise(sizes):
        weight = torch.randint(3, largest + 1, (after, before), generator=generator)
        inhibiting = torch.randint(before, (after, 1), generator=generator)
        weight.scatter_(1, inhibiting, torch.randint(-5, -1, (after, 1), generator=generator))
        cores.append(dense_core(weight, threshold, floor=floor))
    return cores


def random_convolutions(generator, floor=-32768, largest=9):
    def weight(*shape):
        return torch.randint(-7, largest + 1, shape, generator=generator).float()

    first = Core("first", (2, 7, 9), weight(3, 2, 3, 3), 9, stride=(1, 2), padding=(1, 1), floor=floor)
    second = Core("second", first.neurons, weight(4, 3, 2, 2), 11, pool=2, floor=floor)
    return [first, second, Core("last", second.neurons, weight(3, *second.neurons), 10, floor=floor)]


def matrix(core):
    """[neurons, addresses], and which of its entries are synapses."""
    addresses = torch.eye(math.prod(core.inputs)).view(-1, *core.inputs)
    weights, links = (
        core.charge(addresses, w).flatten(1).T for w in (core.weight, torch.ones_like(core.weight))
    )
    return weights.long().tolist(), (links > 0).tolist()


def take(core, synapses, membranes, address):
    """The membranes after one event, and the neurons that fired."""
    after, fired = list(membranes), []
    for neuron, (row, linked) in enumerate(zip(*synapses, strict=True)):
        if linked[address]:
            after[neuron] = max(after[neuron] + row[address], core.floor)
            if after[neuron] >= core.threshold:
                after[neuron] = 0 if core.hard_reset else after[neuron] - core.threshold
                fired.append(neuron)
    return tuple(after), fired


def every_outcome(core, frames):
    """The spikes of each frame, as counts, under every order of `frames`: tuples of counts."""
    synapses, size = matrix(core), len(core.weight)
    histories = {((0,) * size, ())}
    for frame in frames:
        states = {(membranes, history, (0,) * size, frame) for membranes, history in histories}
        for _ in range(sum(frame)):
            following = set()
            for membranes, history, spikes, left in states:
                for address in (address for address, count in enumerate(left) if count):
                    after, fired = take(core, synapses, membranes, address)
                    more = tuple(count + (neuron in fired) for neuron, count in enumerate(spikes))
                    fewer = tuple(count - (place == address) for place, count in enumerate(left))
                    following.add((after, history, more, fewer))
            states = following
        histories = {(membranes, (*history, spikes)) for membranes, history, spikes, _ in states}
    return {history for _, history in histories}


def every_retiming(counts, reach):
    """Of counts [T, addresses], as tuples."""
    events = [
        (t, a) for t, frame in enumerate(counts.tolist()) for a, n in enumerate(frame) for _ in range(int(n))
    ]
    found = set()
    for frames in itertools.product(
        *(range(max(0, t - reach), min(len(counts), t + reach + 1)) for t, _ in events)
    ):
        moved = [[0] * counts.shape[1] for _ in counts]
        for frame, (_, address) in zip(frames, events, strict=True):
            moved[frame][address] += 1
        found.add(tuple(map(tuple, moved)))
    return found
