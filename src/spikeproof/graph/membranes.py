"""The same neuron, with its membrane counted in another unit or from another zero."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spikeproof.nn.step import Neuron, Number


def counted(neuron: Neuron, unit: Number = 1.0, zero: Number = 0.0) -> Neuron:
    """The neuron whose membrane is unit·(v − zero). Its spikes are the same, if `is_shiftable` or zero is 0."""
    synapse = neuron.synapse and counted(neuron.synapse, unit)
    return neuron._replace(
        threshold=unit * (neuron.threshold - zero),
        initial=unit * (neuron.initial - zero),
        gain=neuron.gain if synapse else unit * neuron.gain,
        drift=unit * (neuron.drift - (1 - neuron.leak) * zero),
        reset_value=unit * (neuron.reset - zero * neuron.hard_reset),
        floor=None if neuron.floor is None else unit * (neuron.floor - zero),
        synapse=synapse,
    )


def is_shiftable(neuron: Neuron) -> bool:
    """Whether it only ever compares its membrane with θ, and never with a multiple of θ."""
    return neuron.most_spikes == 1 and neuron.timing != "withheld"


def centred(neuron: Neuron) -> Neuron:
    """Counted so that a hard reset sets zero, or a soft one subtracts θ, where that is possible."""
    zero = neuron.reset if neuron.hard_reset else neuron.threshold - neuron.reset
    if (is_shiftable(neuron) and everywhere(neuron.threshold > zero)) or everywhere(zero == 0):
        neuron = counted(neuron, zero=zero)._replace(reset_value=None)
    return compact(neuron)


def input_gain(neuron: Neuron) -> Number:
    """The first factor that the input meets."""
    return (neuron.synapse or neuron).gain


def compact(neuron: Neuron) -> Neuron:
    """With a plain number for each tensor that all neurons agree on."""
    numbers = {key: one_number(value) for key, value in neuron._asdict().items() if isinstance(value, Tensor)}
    return neuron._replace(**numbers, synapse=neuron.synapse and compact(neuron.synapse))  # type: ignore[arg-type]


def one_number(values: Tensor) -> Number:
    least, most = values.detach().aminmax()
    return float(least) if least == most else values


def everywhere(holds: Tensor | bool) -> bool:
    return bool(holds.all() if isinstance(holds, Tensor) else holds)


def as_tensor(number: Number | Sequence) -> Tensor:
    return torch.as_tensor(number, dtype=torch.float64)
