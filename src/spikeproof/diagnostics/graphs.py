"""Firing and operations of a network that is given as a graph, such as a NIR file."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from spikeproof.diagnostics.firing import foreign_firing
from spikeproof.diagnostics.operations import count_operations
from spikeproof.diagnostics.subset import Subset
from spikeproof.graph import layers
from spikeproof.graph.run import GraphNetwork
from spikeproof.records.diagnosis import Firing, Operations


class _Weights(nn.Module):
    """Operations are charged to the module that runs them, and a graph's layers are none."""

    def forward(self, layer: layers.Layer, x: Tensor) -> Tensor:
        return layer(x.to(layer.tensors()[0]))


@torch.no_grad()
def measure_graph(network: GraphNetwork, samples: Subset) -> tuple[list[Firing], Operations]:
    nodes = network.graph(samples.first(1)[0]).nodes
    weighted = {
        node.name.replace(".", "/"): node for node in nodes if isinstance(node.layer, layers.Weighted)
    }
    modules, values = nn.Module(), list[Tensor]()
    modules._modules.update({name: _Weights() for name in weighted})

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for x, y in samples.batches():
            values[:] = network.values(x)
            yield x, y

    def weigh(_: Tensor) -> None:
        for name, module in modules.named_children():
            module(weighted[name].layer, values[weighted[name].inputs[0]])

    fires = {node.name: number for number, node in enumerate(nodes) if isinstance(node.layer, layers.Fire)}
    fired = ({name: values[number].flatten(2) > 0 for name, number in fires.items()} for _ in batches())
    return foreign_firing(fired), count_operations(modules, batches(), weigh)
