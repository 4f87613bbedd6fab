from dataclasses import replace

import pytest
import torch

from spikeproof.graph.chip.core import Core
from spikeproof.graph.chip.peaks import peak_charges
from spikeproof.graph.chip.training import total_bounds

# Inputs, weights, and the rest. The first has more channels than a block holds.
CORES = {
    "strided": ((2, 7, 9), (70, 2, 3, 3), {"stride": (2, 2), "padding": (1, 1)}),
    "pooled": ((2, 7, 9), (3, 2, 2, 2), {"pool": 2}),
    "dense": ((5, 1, 1), (4, 5, 1, 1), {}),
}


@pytest.mark.parametrize(("slack", "jitter"), [(0, 0), (1, 0), (1, 2), (0.75, 0.75), (1, 9)])
@pytest.mark.parametrize("kind", CORES)
def test_events_give_the_counts_and_gradients_that_convolutions_give(kind, slack, jitter):
    generator, (inputs, weights, rest) = torch.Generator().manual_seed(0), CORES[kind]
    # Whole weights over a power of two keep float32 exact.
    core = Core(kind, inputs, torch.randint(-8, 9, weights, generator=generator).float(), 8, **rest)
    core = replace(core, weight=core.weight.requires_grad_())
    x = torch.poisson(torch.full((4, 6, *inputs), 0.4), generator)
    x[0], x[1, 2:4] = 0, 0
    peaks, counts = peak_charges(core, x, slack, jitter), torch.stack(total_bounds([core], x, slack, jitter))
    upstream = torch.randint(-3, 4, counts.shape, generator=generator).float()
    (found,), (wanted,) = (torch.autograd.grad(ends, core.weight, upstream) for ends in (peaks, counts))
    assert counts.any() and peaks.floor().equal(counts)
    assert wanted.any() and found.equal(wanted)
