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
    weight = torch.randint(-8, 9, weights, generator=generator).float().requires_grad_()
    core = Core(kind, inputs, weight, 8, **rest)
    x = torch.poisson(torch.full((4, 6, *inputs), 0.4), generator)
    x[0], x[1, 2:4] = 0, 0
    peaks, counts = peak_charges(core, x, slack, jitter), torch.stack(total_bounds([core], x, slack, jitter))
    upstream = torch.randint(-3, 4, counts.shape, generator=generator).float()
    (found,), (wanted,) = (torch.autograd.grad(ends, core.weight, upstream) for ends in (peaks, counts))
    assert counts.any() and peaks.floor().equal(counts)
    assert wanted.any() and found.equal(wanted)


def test_the_threads_do_not_change_a_gradient(monkeypatch):
    generator, gradients = torch.Generator().manual_seed(0), []
    core = Core("core", (2, 7, 9), torch.randn(5, 2, 3, 3, generator=generator).requires_grad_(), 1)
    x = torch.poisson(torch.full((8, 6, 2, 7, 9), 0.4), generator)
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        gradients += torch.autograd.grad(peak_charges(core, x, 0.3, 0.3).sum(), core.weight)
    assert gradients[0].equal(gradients[1])
