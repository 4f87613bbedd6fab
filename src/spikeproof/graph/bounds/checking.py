"""A proof is about a graph, so each one first checks that graph against the untouched model."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from spikeproof.attacks.threat import Threat
from spikeproof.graph import Graph, NotUnderstood
from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.margins import intervals

SAMPLES, ALONE = 16, 3
# A batch is filled up to this size, since a model may treat a large one differently.
LARGE = 64


def points_around(x: Tensor, threat: Threat) -> Tensor:
    """One allowed input for each sample. Under linf it is a corner of the box."""
    uniform = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    return threat.start(x, uniform.round() if threat.norm == "linf" else uniform)


def require_same_function(
    model: Callable[[Tensor], Tensor],
    graph: Graph,
    x: Tensor,
    threat: Threat,
    arithmetic: Arithmetic,
    most: int,
) -> None:
    """On some samples and on points of their boxes, in a batch of at `most` that many and alone.

    `graph` is in float64. Where its logits differ from the model's, rounding must be able to explain it.
    """
    x = x[torch.linspace(0, len(x) - 1, min(len(x), SAMPLES, max(most // 2, 1))).long()]
    x = torch.stack([x, points_around(x, threat)], 1).flatten(0, 1)
    expected = graph(x.double())

    def compare(rows: Tensor, how: str) -> None:
        found = model(x[rows]).double()
        differ = ~torch.isclose(found, expected[rows], rtol=1e-5, atol=1e-6).all(1)
        if differ.any():
            doubtful, places = rows[differ].unique(return_inverse=True)
            start = graph.nodes[0].layer(x[doubtful].double())
            *_, bounds = intervals(graph, Interval(start, torch.zeros_like(start)), arithmetic)
            room = bounds.radius[0] + 1e-6 * bounds.centre[0].abs()  # A device may hand back float32.
            if not ((found[differ] - bounds.centre[0][places]).abs() <= room[places]).all():
                raise NotUnderstood(
                    f"The proof is void: {how}, the model gives other logits than the layers that were seen to "
                    "run. Make it compute one function in eval mode, whatever the batch."
                )

    compare(torch.arange(max(len(x), min(most, LARGE))) % len(x), "in a batch")
    # A model that cannot take one sample alone is never deployed so.
    with suppress(RuntimeError, IndexError, AssertionError):
        for row in torch.arange(min(len(x), 2 * ALONE)).split(1):
            compare(row, "on one sample alone")
