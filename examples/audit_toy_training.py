"""A few seconds of plain training, so that each audit_*.py example has weights to audit."""

import argparse

import torch
from torch import nn

import spikeproof


def train_and_save(model, logits_of, path):
    """logits_of: images [N, 1, 28, 28] -> [N, 10], by way of `model`."""
    data, settings = spikeproof.load_data("fashion-mini").train, argparse.Namespace(rate=3e-3, batches=60)
    optimizer = torch.optim.Adam(model.parameters(), settings.rate)
    for batch in torch.randint(len(data), (settings.batches, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits_of(data.take(batch)), data.labels[batch]).backward()
        optimizer.step()
    torch.save({"net": model.state_dict(), "optimizer": optimizer.state_dict(), "args": settings}, path)
