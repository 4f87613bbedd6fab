"""Exporting a network to a NIR file, which is read back and compared before it is written."""

import io
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.folding import fold, steps_of, takes_frames
from spikeproof.graph.integer.layers import IntegerFire
from spikeproof.graph.integer.network import IntegerNetwork
from spikeproof.graph.integer.rounding import input_scale
from spikeproof.graph.nir.file import FlatGraph, graph_bytes, kind, read_graph
from spikeproof.graph.nir.network import METADATA_KEY, NirNetwork, Usage
from spikeproof.graph.nir.readings import LIBRARIES, READINGS
from spikeproof.graph.nir.writing import DT, nir_graph, spiking_node
from spikeproof.records.outputs import write_output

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


@dataclass(frozen=True)
class Export:
    """What was written. `libraries` has the reason why each cannot run the file alike, or None if it can."""

    file: str
    nodes: int
    bits: int | None
    usage: dict[str, float]
    comparison: Comparison
    libraries: dict[str, str | None]


@torch.no_grad()
def export_nir(model: nn.Module, x: Tensor, out: Path, overwrite: bool = False) -> Export:
    """Write `model` to `out`, if the file then gives the model's spikes on the samples `x`."""
    require_free(out, overwrite)
    whole = isinstance(model, IntegerNetwork)
    try:
        graph = walk(model, x[:3])
        blocks = model.blocks if isinstance(model, IntegerNetwork) else fold(graph)
        written = nir_graph(blocks)
    except NotUnderstood as failure:
        raise NotUnderstood(f"This network has no exact form in NIR. {failure}") from None
    usage = Usage(dt=DT, **{"frames" if takes_frames(graph) else "steps": steps_of(blocks)})
    if isinstance(model, IntegerNetwork):
        usage.input_scale, usage.output_scale = input_scale(graph), model.output_scale
    written.metadata[METADATA_KEY] = usage.model_dump(exclude_none=True)
    content = graph_bytes(written)
    names = [spiking_node(n) for n, block in enumerate(blocks) if isinstance(block.layer, _FIRING)]
    checker = _Checker(read_graph(io.BytesIO(content)), model, graph, names, whole)
    comparison = checker.compare("nir", x)
    if not comparison.agrees:
        cause = " NIR's membranes do not saturate; try fewer bits, or the float network." if whole else ""
        raise InputError(
            f"Read back, the graph differs from the network in {comparison.other_spikes:,} spikes and "
            f"{comparison.other_predictions} predictions on {len(x)} samples, so nothing was written.{cause}"
        )
    libraries = {library: checker.objection(library, x[:BATCH]) for library in LIBRARIES}
    require_free(out, overwrite)
    write_output(out, content)
    bits = model.bits if isinstance(model, IntegerNetwork) else None
    return Export(str(out), len(written.nodes), bits, written.metadata[METADATA_KEY], comparison, libraries)


def require_free(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file, such as {out / 'network.nir'}.")
    if out.suffix.lower() != ".nir":
        raise InputError(f"{out} does not end in .nir. Give --out the name of a NIR file.")
    if (out.exists() or out.is_symlink()) and not overwrite:
        raise InputError(f"{out} exists. Give another --out, or --overwrite to replace it.")


_FIRING = (layers.Fire, IntegerFire)


@dataclass(frozen=True)
class _Checker:
    file: FlatGraph
    model: nn.Module
    graph: Graph
    names: list[str]  # of the file's spiking nodes, in the order of the graph's
    exact: bool

    def objection(self, library: str, x: Tensor) -> str | None:
        if lacking := {kind(node) for node in self.file.nodes.values()} & set(READINGS[library].lacks):
            return f"Its importer cannot run {', '.join(sorted(lacking))} nodes."
        try:
            comparison = self.compare(library, x)
        except InputError as refusal:
            return str(refusal).removesuffix(" Use another --reading.")
        return None if comparison.agrees else "Its neurons give other spikes."

    def compare(self, reading: str, x: Tensor) -> Comparison:
        network = NirNetwork(self.file, reading)
        batches = [self._batch(network, batch) for batch in x.split(BATCH)]
        fired, other, gap, predicted = map(torch.cat, zip(*batches, strict=True))
        share = float((other / fired.clamp(min=1)).median())
        spikes_agree = not other.any() if self.exact else share <= FLOAT_TOLERANCE
        agrees = spikes_agree and bool((gap[other == 0] <= FLOAT_TOLERANCE).all())
        return Comparison(
            samples=len(x),
            spikes=int(fired.sum()),
            other_spikes=int(other.sum()),
            other_samples=int(other.count_nonzero()),
            other_predictions=int(predicted.sum()),
            agrees=agrees,
        )

    def _batch(self, network: NirNetwork, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Per sample: spikes, differing spikes, the logits' relative gap, and whether the prediction differs."""
        values = [self.graph.nodes[0].layer(x)]
        for node in self.graph.nodes[1:]:
            values.append(node.layer(*(values[number] for number in node.inputs)))
        ours = [
            value
            for node, value in zip(self.graph.nodes, values, strict=True)
            if isinstance(node.layer, _FIRING)
        ]
        read = network.run(network.sequence(x))
        fired = sum(spikes.transpose(0, 1).flatten(1).sum(1).long() for spikes in ours)
        other = sum(
            (read[n] != s).transpose(0, 1).flatten(1).sum(1) for n, s in zip(self.names, ours, strict=True)
        )
        logits, expected = network.logits(read), values[-1][0]
        gap = (logits - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1)
        return fired, other, gap, logits.argmax(1) != self.model(x).argmax(1)  # type: ignore[return-value]
