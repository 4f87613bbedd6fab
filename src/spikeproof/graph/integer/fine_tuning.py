"""Training with the rounding in place, as BinaryConnect does (Courbariaux et al., 2015).

The model holds weights that fold to whole numbers, so every loss, attack and bound sees those. The optimizer's
small changes collect in unrounded copies, which are rounded anew after each update. Batch norm keeps its
statistics, since new ones would move the weights off their grid.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, Node, NotUnderstood, walk
from spikeproof.graph.folding import WEIGHTED
from spikeproof.graph.integer.rounding import rounded
from spikeproof.nn.modes import batch_norms

# A run that starts from no weights trains in float for this share of its steps.
ROUNDING_START = 0.75


class WeightRounding:
    """Call `begin` before each update and the object after it, with a batch and a `memory` that lasts."""

    def __init__(self, model: nn.Module, bits: int) -> None:
        self.model, self.bits = model, bits
        self.graph: Graph | None = None
        self.weights: dict[tuple, tuple[str, Tensor]] = {}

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
        ratios = dict(_ratios(self.graph, self.bits))
        for key, (name, weight) in self.weights.items():
            on_grid = weight * ratios[key].to(weight)
            memory[name] = weight - on_grid
            weight.copy_(on_grid)

    def find_weights(self, x: Tensor) -> Graph:
        """Note the weights to round, and change none. A network whose weights cannot be rounded is refused."""
        try:
            graph = walk(self.model, x)
            uses = Counter(key for key, _ in _ratios(graph, self.bits))
        except NotUnderstood as failure:
            raise NotUnderstood(f"This network has no integer form. {failure}") from None
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for node in graph.nodes:
            if isinstance(node.layer, WEIGHTED):
                name = names.pop(id(node.layer.weight), None)
                if name is None or uses[_key(node)] != 1:
                    raise InputError(
                        f"{node.name} cannot be trained with bits, since its weights are computed from others or "
                        "fold into several layers. Train without bits, and give them to the audit or the export."
                    )
                self.weights[_key(node)] = f"bits.{name}", node.layer.weight
        return graph


def _ratios(graph: Graph, bits: int) -> Iterator[tuple[tuple, Tensor]]:
    """The factors by which rounding changes the last weights of each term."""
    network = rounded(graph, bits)
    for before, after, unit in zip(network.folded[1:], network.blocks[2:], network.units[2:], strict=True):
        for term, whole in zip(before.terms, after.terms, strict=True):
            for place in term.weighted[-1:]:
                exact = term.weight(place) * unit / network.output_units[whole.source]
                yield _key(term.path[place]), torch.where(exact == 0, 1.0, whole.weight(place) / exact)


def _key(node: Node) -> tuple:
    """What folding keeps of a node."""
    return node.name, node.inputs, node.shape
