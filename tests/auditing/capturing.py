"""Attacks' passes with and without graphs, on the stand-in or on a GPU."""

from functools import partial

import torch

import spikeproof
from spikeproof.adapters import adapter_for
from spikeproof.attacks.losses import margin
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.running.captured import CapturingAdapter
from spikeproof.defenses.dither import Dither
from spikeproof.graph.integer.network import integer_network
from spikeproof.nn.ctrw import RandomWeight
from spikeproof.nn.gradients import ARCTAN, ASSG, RGA
from tests.attacks import bench

BATCH = 8
# Samples fall, others take their places, and the batch passes through three of the fixed sizes.
ROWS = [range(8)] * 2 + [[0, 1, 8, 3, 4, 5, 9], [9, 1, 8, 3, 4, 5, 0], [1, 3, 4], [1, 3, 2], [2]]


def dithered():
    Dither().modify(model := bench.spiking())
    return model


def with_random_weights():
    (model := bench.spiking()).insert_after("normalize", "ctrw", RandomWeight(bench.IMAGE))
    return model


CASES = {
    "assg": (bench.spiking, Access(Route(ASSG()))),
    "rates": (bench.spiking, Access(Route(RGA()))),
    "relu": (partial(spikeproof.build, "convnet", shape=bench.IMAGE, classes=5, width=0.25), Access()),
    "integers": (lambda: integer_network(bench.spiking(), bench.IMAGE, 8), Access(Route(ASSG()))),
    "averaged draws": (with_random_weights, Access(Route(ASSG()), draws=2)),
    "held draw": (dithered, Access(Route(ARCTAN(4.0)), draws=1, held=True)),
}


def walk(model, accesses, room=None):
    """All that attacks see along `ROWS`, taking turns, and the adapter. Without `room` nothing is padded."""
    device = next(iter(model.state_dict().values())).device
    adapter, x, seen = adapter_for(model), bench.inputs(count=10).to(device), []
    y = torch.arange(len(x), device=device) % 5
    with adapter.prepared(x):
        adapter = adapter if room is None else CapturingAdapter(adapter, BATCH, room)
        count = BATCH if accesses[0].held else len(x)
        targets = [Target(adapter, x[:count], y[:count], Threat("linf", 0.1), each) for each in accesses]
        for step, rows in enumerate(ROWS):
            rows = torch.tensor([row for row in rows if row < count], device=device)
            for number, target in enumerate(targets):
                moved = x[rows] * (1 - 0.03 * step - 0.1 * number)
                loss = partial(margin, y=y[rows]) if step % 2 else lambda logits: logits[:, :2]
                seen += [*target.gradient(moved, loss, rows), target.logits(moved, rows)]
    return seen, adapter
