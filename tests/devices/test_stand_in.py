"""The stand-in refuses what the devices refuse, and no more."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from tests.devices.stand_in import stand_in

REFUSED = {
    "a sum across devices": lambda x: x + torch.ones(2),
    "a deep copy that is taken for the host's": lambda x: deepcopy(x) + torch.ones(2),
    "indices from the device": lambda x: torch.ones(2)[x.long()],
    "a write into the host's tensor": lambda x: torch.zeros(()).add_(x.sum()),
    "the host's generator": lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    "the device's generator": lambda x: torch.rand(2, generator=torch.Generator(x.device)),
    "numpy": lambda x: x.numpy(),
}
ONLY_ON_MPS = {"float64": lambda x: x.double(), "a missing operator": lambda x: torch.geqrf(x[None])}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_it_refuses_what_the_device_refuses(kind):
    refused = set()
    with stand_in(kind) as rules:
        for name, work in (REFUSED | ONLY_ON_MPS).items():
            try:
                work(torch.ones(2, device=kind))
            except (RuntimeError, TypeError):
                refused.add(name)
    assert refused == REFUSED.keys() | (ONLY_ON_MPS.keys() if kind == "mps" else set())
    assert len(rules.broken) == len(refused)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_gradients_come_back_to_their_own_side(kind):
    with stand_in(kind) as rules:
        layer, x = nn.Linear(2, 1).to(kind), torch.ones(3, 2, requires_grad=True)
        (layer(x.to(kind))[torch.tensor([0, 2])] * torch.tensor(2.0)).cpu().sum().backward()
        assert (x.grad.device.type, layer.weight.grad.device.type) == ("cpu", kind)
        assert layer.weight.grad.tolist() == [[4, 4]] and not rules.broken
    assert layer.weight.device.type == "cpu" and "to" not in vars(torch.Tensor)
