import numpy as np
import pytest
import torch
from torch import nn

from tests.adapters.hand_made import SPIKES, Applying
from tests.adapters.kit import (
    Layers,
    Unrolled,
    adapted,
    assert_same_gradient,
    counts,
    gradient_of,
    images,
    through,
)

X = images(4, seed=5)


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return torch.zeros_like(upstream)


def without_grad(x):
    with torch.no_grad():
        return x * 1


def in_place(x):
    return x.mul(8).floor_().div_(8)


OBSTACLES = {
    "round": lambda x: torch.round(x * 8) / 8,
    "floor in place": in_place,
    "floor division": lambda x: (x * 255 // 32) * 32 / 255,
    "rounding mode": lambda x: torch.div(x, 0.125, rounding_mode="floor") * 0.125,
    "remainder": lambda x: x - x % 0.125,
    "bytes": lambda x: (x * 255).to(torch.uint8).float() / 255,
    "bit depth": lambda x: ((x * 255).long() >> 4 << 4) / 255,
    "threshold": lambda x: (x > 0.5).float(),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "no_grad": without_grad,
    "zero backward": Blocked.apply,
    "numpy": lambda x: torch.from_numpy(np.round(x.detach().cpu().numpy() * 8) / 8).to(x.device),
    "numpy, not detached": lambda x: torch.tensor(np.round(x.numpy() * 8) / 8),
    "poisson": lambda x: torch.rand_like(x).le(x).to(x),
    "bernoulli": torch.bernoulli,
}


class Smooth(Layers):
    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh())


class Behind(nn.Module):
    def __init__(self, obstacle, network):
        super().__init__()
        self.obstacle, self.network = obstacle, network

    def forward(self, x):
        return self.network(self.obstacle(x))


@pytest.mark.parametrize("spiking", [False, True])
@pytest.mark.parametrize("name", OBSTACLES)
def test_the_gradient_passes_as_if_the_obstacle_were_the_identity(name, spiking):
    obstacle = OBSTACLES[name]
    with adapted(Behind(obstacle, Unrolled(SPIKES["idiom"]) if spiking else Smooth())) as adapter:
        assert counts(adapter) == (2 * spiking, 2 * spiking, 0)
        with adapter.draw(1):
            logits, gradient = through(adapter, X, "arctan:3", straight=True)
        with adapter.draw(1), torch.no_grad():
            assert torch.equal(logits, adapter.forward(X))
        with adapter.draw(1):
            expected = gradient_of(Unrolled() if spiking else Smooth(), obstacle(X))[1]
        assert name == "remainder" or not through(adapter, X, "arctan:3")[1].any()
    assert_same_gradient(gradient, expected)


def test_a_cut_beside_a_skip_path_is_passed_too():
    with adapted(Behind(lambda x: x + x.square().detach(), Smooth())) as adapter:
        gradient = through(adapter, X, straight=True)[1]
    assert_same_gradient(gradient, gradient_of(Behind(lambda x: x + x.square(), Smooth()), X)[1])


def test_a_whole_spiking_model_under_no_grad_is_reached():
    class ForInference(Unrolled):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    for name in ("bound at import", "comparison"):
        with adapted(ForInference(SPIKES[name])) as adapter:
            assert counts(adapter) == (2, 2, 0)
            assert_same_gradient(
                through(adapter, X, "arctan:3", straight=True)[1], gradient_of(Unrolled(), X)[1]
            )


@pytest.mark.parametrize(
    "clamp",
    [lambda x: x.clamp(0, 1), lambda x: torch.clip(x, min=0, max=1), lambda x: x.clone().clamp_(0, 1)],
)
def test_black_and_white_pixels_keep_their_gradient_behind_a_clamp(clamp):
    model = nn.Sequential(Applying(clamp), nn.Flatten(), nn.Linear(36, 5))
    with adapted(model) as adapter:
        found = through(adapter, X.round(), straight=True)[1]
    assert_same_gradient(found, gradient_of(model[1:], X.round())[1])
