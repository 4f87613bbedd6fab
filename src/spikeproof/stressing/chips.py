"""A prepared model on simulated chips: through its own modules where that reaches it, and else through its graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import differ
from spikeproof.conditions.catalog import CONDITIONS, faults_of
from spikeproof.conditions.faults import Faults
from spikeproof.conditions.graphs import faulty_graph, weights_in
from spikeproof.conditions.modules import weights_of, with_faults
from spikeproof.graph import Graph, NotUnderstood, walk
from spikeproof.graph.layers import Fire
from spikeproof.graph.run import GraphNetwork
from spikeproof.nn.neuron import LIF

# A fault of this strength must change some logit, or it has not reached the model. As a chance, it is certainty.
DRASTIC = 30.0


class Chips:
    """`x` holds a few clean samples."""

    def __init__(self, adapter: Adapter, x: Tensor) -> None:
        self.adapter, self.x, self._logits = adapter, x, adapter.logits(x)
        parts, layers = list(adapter.model.modules()), adapter.spiking_layers()
        self._is_graph = any(isinstance(part, GraphNetwork) for part in parts)
        self._spiking = layers.found
        self._only_ours = layers.found == sum(isinstance(part, LIF) for part in parts)

    def obstacle(self, name: str) -> str | None:
        """Why the model cannot be given this condition's faults, if it cannot."""
        condition, faults = CONDITIONS[name], faults_of({name: DRASTIC}, 0)
        if not condition.faults:
            return None
        if condition.in_neurons and not self._spiking:
            return "No spiking neurons were found in the model."
        graph = self._graph if self._needs_graph(faults) else None
        if isinstance(graph, str):
            return f"The model's neurons cannot be reached. {graph}"
        if condition.in_weights and not (weights_in(graph) if graph else weights_of(self.adapter.model)):
            return "No weights were found in the model."
        with self.running(faults) as chip, self.adapter.draw(0):
            unmoved = not differ(self._logits, chip(self.x).to(self._logits).nan_to_num())
        return "Even drastic faults of this kind changed none of the model's outputs." if unmoved else None

    @contextmanager
    def running(self, faults: Faults) -> Iterator[Callable[[Tensor], Tensor]]:
        """Yield the function from inputs to logits of one chip."""
        if not self._needs_graph(faults):
            with with_faults(self.adapter.model, faults):
                yield self.adapter.deployed
            return
        assert isinstance(self._graph, Graph)
        like, bits = self.x.to(self.adapter.dtype), getattr(self.adapter.model, "bits", None)
        network = GraphNetwork(faulty_graph(self._graph, faults, like, bits if self._is_graph else None))
        yield lambda x: network(x.to(like.dtype))

    def _needs_graph(self, faults: Faults) -> bool:
        return (faults.in_weights and self._is_graph) or (faults.in_neurons and not self._only_ours)

    @cached_property
    def _graph(self) -> Graph | str:
        """The model's graph, or the reason why it has none that can stand for it."""
        x = self.x.to(self.adapter.dtype)
        try:
            graph = walk(self.adapter.called, x)
        except NotUnderstood as failure:
            return str(failure)
        if self._spiking and not any(isinstance(node.layer, Fire) for node in graph.nodes):
            return "Its graph holds none of them."
        # Another order of sums may flip a rare spike, and so change one sample's logits.
        changed = sum(map(differ, GraphNetwork(graph)(x).to(self._logits).split(1), self._logits.split(1)))
        return "Its graph gives other outputs than the model." if changed > len(x) // 4 else graph
