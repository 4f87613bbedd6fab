"""Any model as a chip would run it: in whole numbers, event by event."""

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.threat import Threat
from spikeproof.errors import InputError
from spikeproof.graph import NotUnderstood, walk
from spikeproof.graph.bounds.arithmetic import FLOAT32
from spikeproof.graph.bounds.checking import require_same_function
from spikeproof.graph.bounds.proof import Proof
from spikeproof.graph.chip.certificate import prove_any_order
from spikeproof.graph.chip.limits import misfit
from spikeproof.graph.chip.network import ChipNetwork
from spikeproof.graph.chip.reading import cores_of, in_whole_numbers

SAMPLES = 16


class ChipAdapter(Adapter):
    """A clean sample runs in one plain order. An attacked one runs in the worst order that a search finds."""

    model: ChipNetwork
    reorders = True

    def attacked(self, x: Tensor, y: Tensor) -> Tensor:
        return self.model.in_worst_order(x, y)

    def prove(self, x: Tensor, y: Tensor, threat: Threat, give_up: bool = False) -> Proof:
        return prove_any_order(self.model, x, y, threat)

    def kernel(self) -> str:
        return "event by event"


def on_chip(adapter: Adapter, x: Tensor, threat: Threat, batch_size: int, classes: int | None) -> ChipAdapter:
    """The model that `adapter` drives, which is watched on the first of the samples x."""
    if threat.norm != "shift":
        raise InputError(
            f"--asynchronous changes when events come, so it goes with shift and not with {threat.norm}."
        )
    x = x[: min(SAMPLES, batch_size)].to(adapter.device, adapter.dtype)
    try:
        with torch.inference_mode(False), adapter.prepared(x, batch_size, classes), torch.no_grad():
            graph = walk(adapter.called, x, frames=True).map(lambda tensor: tensor.detach().cpu(), every=True)
            cores = [in_whole_numbers(core) for core in cores_of(graph)]
            require_same_function(
                lambda batch: adapter.deployed(batch.to(x)).cpu(),
                graph.map(Tensor.double),
                x.cpu(),
                threat,
                FLOAT32,
                len(x),
            )
    except NotUnderstood as reason:
        raise InputError(f"This model cannot run event by event. {reason}") from None
    chip = ChipAdapter(ChipNetwork(cores, x.shape[1:]))
    if obstacle := misfit(cores):
        chip.notes.append(f"This network does not fit on Speck. {obstacle}")
    return chip
