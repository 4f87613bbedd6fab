"""A network as a NIR file's content, which is read back and compared with it, spike by spike."""

import io
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers
from spikeproof.graph.folding import fold, without_softmax
from spikeproof.graph.nir.file import graph_bytes, kind, read_graph
from spikeproof.graph.nir.network import Levels, NirNetwork
from spikeproof.graph.nir.readings import READINGS
from spikeproof.graph.nir.usage import METADATA_KEY
from spikeproof.graph.nir.writing import Writing, truncates
from spikeproof.graph.run import GraphNetwork

BATCH = 16
# Folding changes a float network's rounding, and so a rare spike. A wrong graph changes a typical sample's.
FLOAT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """The file against the network, on some samples."""

    samples: int
    spikes: int  # that the network fired
    other_spikes: int  # places at which only one of the two fired
    other_samples: int  # with any such place
    other_predictions: int
    agrees: bool


class NirExport:
    """`keeps_proof` says whether the file has the certificate of `graph`, which an integer leak prevents."""

    def __init__(self, graph: Graph, **usage: Any) -> None:
        self.keeps_proof = not any(truncates(node.layer) for node in graph.nodes)
        self.graph = Graph(
            tuple(replace(n, layer=self._as_written(n.layer)) for n in without_softmax(graph).nodes)
        )
        try:
            self.writing = Writing(self.graph if graph.whole_numbers else fold(graph))
        except NotUnderstood as failure:
            raise NotUnderstood(f"This network has no exact form in NIR. {failure}") from None
        given = {key: value for key, value in usage.items() if value is not None}
        self.writing.file.metadata[METADATA_KEY] = self.writing.usage | given
        self.content = graph_bytes(self.writing.file)
        self.file = read_graph(io.BytesIO(self.content))
        self.network = NirNetwork(self.file).eval()

    def compare(self, x: Tensor, reading: str | None = None) -> Comparison:
        source = GraphNetwork(self.graph)
        read = NirNetwork(self.file, reading=reading) if reading else self.network
        batches = [self._batch(source, read, batch) for batch in x.split(BATCH)]
        fired, other, gap, predicted = map(torch.cat, zip(*batches, strict=True))
        share = float((other / fired.clamp(min=1)).median())
        spikes_agree = not other.any() if self.graph.whole_numbers else share <= FLOAT_TOLERANCE
        return Comparison(
            samples=len(x),
            spikes=int(fired.sum()),
            other_spikes=int(other.sum()),
            other_samples=int(other.count_nonzero()),
            other_predictions=int(predicted.sum()),
            agrees=spikes_agree and bool((gap[other == 0] <= FLOAT_TOLERANCE).all()),
        )

    def objection(self, library: str, x: Tensor) -> str | None:
        """Why the library's importer does not give the network's spikes, if it does not."""
        if lacking := {kind(node) for node in self.file.nodes.values()} & set(READINGS[library].lacks):
            return f"Its importer cannot run {', '.join(sorted(lacking))} nodes."
        try:
            return None if self.compare(x[:BATCH], library).agrees else "Its neurons give other spikes."
        except InputError as refusal:
            return str(refusal).removesuffix(" Use another --reading.")

    def _as_written(self, layer: layers.Layer) -> layers.Layer:
        """NIR's membranes have no limit, and keep the fractions that a leak leaves."""
        if isinstance(layer, layers.Round) and not self.keeps_proof:
            return Levels(layer.scale)
        if not isinstance(layer, layers.NeuronLayer):
            return layer
        neuron = layer.neuron._replace(saturates=False)
        if not self.keeps_proof:
            neuron = neuron._replace(
                integer=False, synapse=neuron.synapse and neuron.synapse._replace(integer=False)
            )
        return replace(layer, neuron=neuron)

    def _batch(
        self, source: GraphNetwork, read: NirNetwork, x: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Per sample: spikes, differing spikes, the logits' relative gap, and whether the prediction differs."""
        (ours, expected), (theirs, logits) = spikes_and_logits(source, x), spikes_and_logits(read, x)
        named = dict(theirs)
        pairs = [(spikes, named[name]) for (_, spikes), name in zip(ours, self.writing.spiking, strict=True)]
        fired = torch.stack([a.sum((0, 2)).long() for a, _ in pairs]).sum(0)
        other = torch.stack([(a != b).sum((0, 2)) for a, b in pairs]).sum(0)
        gap = (logits - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1)
        return fired, other, gap, logits.argmax(1) != expected.argmax(1)


def spikes_and_logits(network: GraphNetwork, x: Tensor) -> tuple[list[tuple[str, Tensor]], Tensor]:
    """Each spiking layer's name and its spikes [T, N, neurons], and the logits."""
    values = network.values(x)
    nodes = zip(network.graph(x).nodes, values, strict=True)
    return [(node.name, v.flatten(2)) for node, v in nodes if isinstance(node.layer, layers.Fire)], values[
        -1
    ][0]
