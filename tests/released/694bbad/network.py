"""A user's own network and defense, as they stood when the release stored the work beside this file."""

import torch
from torch import nn

import spikeproof


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane):
        ctx.save_for_backward(membrane)
        return (membrane > 0.5).float()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ((ctx.saved_tensors[0] - 0.5).abs() < 0.5)


class Network(nn.Module):
    def __init__(self, shape=(1, 8, 8), classes=3):
        super().__init__()
        self.hidden, self.head = nn.Linear(torch.Size(shape).numel(), 16), nn.Linear(16, classes)

    def forward(self, images):
        membrane = spikes = logits = 0
        for _ in range(2):
            membrane = 0.5 * membrane * (1 - spikes) + self.hidden(images.flatten(1))
            spikes = Spike.apply(membrane)
            logits = logits + self.head(spikes)
        return logits


class SmallLogits(spikeproof.Defense):
    weight: float = 0.01

    def loss(self, step, loss):
        return loss + self.weight * step.logits.square().mean()


def stock_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))
