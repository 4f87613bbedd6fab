"""Exporting a network to a NIR or a C file. Nothing is written until it is known what the file has lost."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.graph import NotUnderstood, walk
from spikeproof.graph.c.writing import c_source
from spikeproof.graph.integer.network import IntegerNetwork
from spikeproof.graph.nir.exporting import BATCH, Comparison, NirExport
from spikeproof.graph.nir.readings import LIBRARIES
from spikeproof.records.input import InputSpec
from spikeproof.records.outputs import write_output

SUFFIXES = (".nir", ".c")
LARGE_LOSS = 0.03  # of accuracy


@dataclass(frozen=True)
class Shipment:
    """`network` is what the file holds, and `original` what it was before any rounding."""

    network: nn.Module
    original: nn.Module
    name: str = ""
    inputs: InputSpec | None = None
    classes: Sequence[str] = ()
    same_proof: bool = True  # whether a file must have the certificate of `network`


@dataclass(frozen=True)
class Cost:
    """The file's answers against those of the float network."""

    samples: int
    float_accuracy: float
    accuracy: float
    other_predictions: int

    @property
    def large(self) -> bool:
        """Also beyond twice what chance would make of the changed predictions."""
        loss = self.float_accuracy - self.accuracy
        return loss > LARGE_LOSS and loss * self.samples > 2 * math.sqrt(self.other_predictions)

    def __str__(self) -> str:
        return (
            f"On {self.samples} samples the float network has an accuracy of {self.float_accuracy:.1%} and the "
            f"file {self.accuracy:.1%}, and {self.other_predictions} predictions differ."
        )


@dataclass(frozen=True)
class Export:
    """What was written. `libraries` has the reason why each cannot run a NIR file alike, or None if it can."""

    file: str
    nodes: int
    bits: int | None
    cost: Cost
    keeps_proof: bool = True
    usage: dict[str, Any] = field(default_factory=dict)
    comparison: Comparison | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)


@torch.no_grad()
def export(
    shipment: Shipment, x: Tensor, y: Tensor, out: Path, overwrite: bool = False, accept_loss: bool = False
) -> Export:
    """Write the network to `out`, unless the test samples `x` show that the file is wrong or much worse."""
    require_free(out, overwrite)
    content, done = (_as_c if out.suffix.lower() == ".c" else _as_nir)(shipment, x, y, out)
    if done.cost.large and not accept_loss:
        raise InputError(
            f"Rounding costs too much, so nothing was written. {done.cost} Use more bits, or train with bits "
            "set. --accept-loss writes the file all the same."
        )
    require_free(out, overwrite)
    write_output(out, content)
    return done


def require_free(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file, such as {out / 'network.nir'}.")
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(f"{out} does not end in .nir or .c. Give --out the name of such a file.")
    if (out.exists() or out.is_symlink()) and not overwrite:
        raise InputError(f"{out} exists. Give another --out, or --overwrite to replace it.")


def _as_c(shipment: Shipment, x: Tensor, y: Tensor, out: Path) -> tuple[bytes, Export]:
    network = shipment.network
    if not isinstance(network, IntegerNetwork):
        raise InputError("A C file holds an integer network. Give its width, as in --set bits=8.")
    source = c_source(network, shipment.name, shipment.inputs, shipment.classes)
    cost = _cost(_predictions(shipment.original, x), _predictions(network, x), y)
    return source.encode(), Export(str(out), len(network.nodes), network.bits, cost)


def _as_nir(shipment: Shipment, x: Tensor, y: Tensor, out: Path) -> tuple[bytes, Export]:
    network, inputs = shipment.network, shipment.inputs
    try:
        graph = walk(network, x[:3])
    except NotUnderstood as failure:
        raise NotUnderstood(f"This network has no exact form in NIR. {failure}") from None
    bits = getattr(network, "bits", None) if graph.whole_numbers else None
    classes = json.dumps(list(shipment.classes)) if shipment.classes else None
    written = NirExport(graph, bits=bits, inputs=inputs and inputs.model_dump_json(), classes=classes)
    if shipment.same_proof and not written.keeps_proof:
        raise InputError(
            "An integer neuron truncates its leak, which NIR cannot say, so the file would not have the run's "
            "certificate. Export to a file that ends in .c, export the float network, or train with "
            'neuron.tau = "none".'
        )
    found, predicted = written.compare(x), _predictions(written.network, x)
    differing = int((predicted != _predictions(network, x)).sum())
    if not found.agrees or (graph.whole_numbers and written.keeps_proof and differing):
        cause = " NIR's membranes do not saturate; export the float network, or a C file." * found.agrees
        raise InputError(
            f"Read back, the graph differs from the network in {found.other_spikes:,} spikes and "
            f"{differing} predictions on {len(x)} samples, so nothing was written.{cause}"
        )
    return written.content, Export(
        str(out),
        len(written.file.nodes),
        bits,
        _cost(_predictions(shipment.original, x), predicted, y),
        written.keeps_proof,
        written.network.usage.model_dump(exclude_none=True, exclude={"inputs", "classes", "gains", "bits"})
        | {"dt": written.network.dt},
        replace(found, other_predictions=differing),
        {library: written.objection(library, x) for library in LIBRARIES},
    )


def _predictions(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in x.split(BATCH)])


def _cost(before: Tensor, after: Tensor, y: Tensor) -> Cost:
    float_accuracy, accuracy = (float((predicted == y).double().mean()) for predicted in (before, after))
    return Cost(len(y), float_accuracy, accuracy, int((before != after).sum()))
