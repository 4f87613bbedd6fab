"""Training with the rounding in place, as BinaryConnect does (Courbariaux et al., 2015).

The model holds weights that fold to whole numbers, so every loss, attack and bound sees those. The optimizer's
small changes collect in unrounded copies, which are rounded anew after each update. Batch norm keeps its
statistics, since new ones would move the weights off their grid.
"""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.integer.network import usual_range
from spikeproof.graph.integer.rounding import InputRange, Rounding
from spikeproof.nn.modes import batch_norms
from spikeproof.records.input import InputSpec

# A run that starts from no weights trains in float for this share of its steps.
ROUNDING_START = 0.75


class WeightRounding:
    """Call `begin` before each update and the object after it, with a batch and a `memory` that lasts."""

    def __init__(self, model: nn.Module, bits: int, spec: InputSpec | None = None) -> None:
        self.model, self.bits, self.inputs = model, bits, spec and InputRange.of(spec)
        self.graph: Graph | None = None
        self.weights: dict[str, tuple[str, Tensor]] = {}

    def begin(self, x: Tensor, memory: dict[str, Tensor]) -> None:
        for norm in batch_norms(self.model):
            norm.eval()
        if not any(name.startswith("bits.") for name in memory):
            self(x, memory)

    @torch.no_grad()
    def __call__(self, x: Tensor, memory: dict[str, Tensor]) -> None:
        self.graph = self.graph or self.find_weights(x)
        for name, weight in self.weights.values():
            weight += memory.get(name, 0)
        ratios = dict(self._ratios(self.graph, x))
        for key, (name, weight) in self.weights.items():
            on_grid = weight * ratios[key].to(weight)
            memory[name] = weight - on_grid
            weight.copy_(on_grid)

    def find_weights(self, x: Tensor) -> Graph:
        """Note the weights to round, and change none. A network whose weights cannot be rounded is refused."""
        try:
            walked = walk(self.model, x)
            # Folding keeps a node's name, and one module may run several layers.
            nodes = (replace(node, name=f"{node.name} (layer {n})") for n, node in enumerate(walked.nodes))
            graph = replace(walked, nodes=tuple(nodes))
            uses = Counter(name for name, _ in self._ratios(graph, x))
        except NotUnderstood as failure:
            raise NotUnderstood(f"This network has no integer form. {failure}") from None
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for node in graph.nodes:
            if isinstance(node.layer, layers.Weighted):
                name = names.pop(id(node.layer.weight), None)
                if name is None or uses[node.name] != 1:
                    raise InputError(
                        f"{node.name} cannot be trained with bits, since its weights are computed from others or "
                        "fold into several layers. Train without bits, and give them to the audit or the export."
                    )
                self.weights[node.name] = f"bits.{name}", node.layer.weight
        return graph

    def _ratios(self, graph: Graph, x: Tensor) -> list[tuple[str, Tensor]]:
        return Rounding(graph, self.bits, self.inputs or usual_range(x.shape[1:])).ratios
