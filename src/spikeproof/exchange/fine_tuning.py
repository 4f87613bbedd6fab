"""Training with the rounding in place, as BinaryConnect does (Courbariaux et al., 2015).

The model holds weights that fold to whole numbers, so every loss, attack and bound sees those. The optimizer's
small changes collect in unrounded copies, which are rounded anew after each update.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.exchange.folding import WEIGHTED
from spikeproof.exchange.integer_network import probe
from spikeproof.exchange.rounding import rounded
from spikeproof.models.graph import Node, NotUnderstood, walk


class WeightRounding:
    """Call it after each update, with a `memory` that lasts and is checkpointed."""

    def __init__(self, model: nn.Module, shape: Sequence[int], bits: int) -> None:
        self.bits, names = bits, {id(parameter): name for name, parameter in model.named_parameters()}
        try:
            self.graph = walk(model, probe(shape).to(next(model.parameters())))
            uses = Counter(map(_key, self._ratios_by_node()))
        except NotUnderstood as failure:
            raise InputError(f"This network has no integer form. {failure}") from None
        self.weights = {}
        for node in self.graph.nodes:
            if isinstance(node.layer, WEIGHTED):
                if id(node.layer.weight) not in names or uses[_key(node)] != 1:
                    raise InputError(
                        f"{node.name} cannot be trained with bits, since its weights are computed from others or "
                        "fold into several layers. Train without bits, and give them to the audit or the export."
                    )
                self.weights[_key(node)] = f"bits.{names[id(node.layer.weight)]}", node.layer.weight

    @torch.no_grad()
    def __call__(self, memory: dict[str, Tensor]) -> None:
        for name, weight in self.weights.values():
            if name in memory:
                weight += memory[name]
        for node, ratio in self._ratios_by_node().items():
            if _key(node) in self.weights:
                name, weight = self.weights[_key(node)]
                on_grid = weight * ratio.to(weight)
                memory[name] = weight - on_grid
                weight.copy_(on_grid)

    def _ratios_by_node(self) -> dict[Node, Tensor]:
        """For each layer of weights, the factors by which rounding changes them."""
        network, ratios = rounded(self.graph, self.bits), {}
        for before, after, unit in zip(
            network.folded[1:], network.blocks[2:], network.units[2:], strict=True
        ):
            for term, whole in zip(before.terms, after.terms, strict=True):
                for place in term.weighted[-1:]:
                    exact = term.weight(place) * unit / network.output_units[whole.source]
                    ratios[term.path[place]] = torch.where(exact == 0, 1.0, whole.weight(place) / exact)
        return ratios


def _key(node: Node) -> tuple:
    """What folding keeps of a node."""
    return node.name, node.inputs, node.shape
