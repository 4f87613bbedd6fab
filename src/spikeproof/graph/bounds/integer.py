"""`IntegerFire` is bounded as the `Fire` that it stands for."""

from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.rules import bound_spikes, rule
from spikeproof.graph.integer.layers import IntegerFire
from spikeproof.graph.layers import Fire


@rule.register
def _integer_spikes(layer: IntegerFire, arithmetic: Arithmetic, x: Interval) -> Interval:
    return bound_spikes(Fire(layer.neuron._replace(integer=True, saturates=True), layer.steps), arithmetic, x)
