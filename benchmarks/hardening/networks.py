"""One convnet in each library, with that library's default neuron, as its users write one. It imports no spikeproof."""

import torch
from torch import nn

STEPS = 4


def _blocks() -> list[list[nn.Module]]:
    return [
        [nn.Conv2d(1, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16)],
        [nn.Conv2d(16, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32)],
        [nn.Flatten(), nn.Linear(32 * 7 * 7, 200, bias=False), nn.BatchNorm1d(200)],
    ]


def _layers(neuron) -> list[nn.Module]:
    return [*(layer for block in _blocks() for layer in (*block, neuron())), nn.Linear(200, 10)]


def spikingjelly() -> nn.Module:
    from spikingjelly.activation_based import layer, neuron

    blocks = ((layer.SeqToANNContainer(*block), neuron.LIFNode(step_mode="m")) for block in _blocks())
    return nn.Sequential(*(part for pair in blocks for part in pair), nn.Linear(200, 10))


def snntorch() -> nn.Module:
    import snntorch as snn

    return nn.Sequential(*_layers(lambda: snn.Leaky(beta=0.9, init_hidden=True)))


def without_bias() -> nn.Module:
    """snnTorch's, with neither batch norm nor a bias, as for a chip that has none."""
    kept = [layer for layer in snntorch()[:-1] if not isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
    return nn.Sequential(*kept, nn.Linear(200, 10, bias=False))


def norse() -> nn.Module:
    from norse.torch import LIFCell, SequentialState

    return SequentialState(*_layers(LIFCell))


def sinabs() -> nn.Module:
    from sinabs.layers import IAFSqueeze

    return nn.Sequential(*_layers(lambda: IAFSqueeze(num_timesteps=STEPS)))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane):
        ctx.save_for_backward(membrane)
        return membrane.gt(1).float()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ((ctx.saved_tensors[0] - 1).abs() < 0.5)


class HandMade(nn.Module):
    """A leak of a half and a hard reset, in the manner of STBP (Wu et al., 2018)."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.third = (nn.Sequential(*block) for block in _blocks())
        self.head = nn.Linear(200, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spikes = self.fire([self.first(x)] * STEPS)
        for block in (self.second, self.third):
            spikes = self.fire(block(spikes.flatten(0, 1)).chunk(STEPS))
        return self.head(spikes.mean(0))

    def fire(self, currents) -> torch.Tensor:
        membrane, spikes = 0.0, []
        for current in currents:
            membrane = 0.5 * membrane + current
            spikes.append(Spike.apply(membrane))
            membrane = membrane * (1 - spikes[-1])
        return torch.stack(spikes)


BY_STEP = {"loop": "audit", "steps": STEPS}
# The factory's name, and the flags that drive it.
FLAGS = {
    "spikingjelly": {"layout": "TN", "steps": STEPS},
    "snntorch": BY_STEP,
    "norse": BY_STEP,
    "sinabs": {"layout": "N*T", "steps": STEPS},
    "without_bias": BY_STEP,
    "HandMade": {},
}
