"""Runs small enough to train in a fraction of a second, and a way to kill them."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch

import spikeproof
from spikeproof.data.sources import load
from spikeproof.training import loop
from spikeproof.training.update import Updater


@cache
def images(side=8, count=24, classes=3):
    """Real garments, scaled to `side` pixels."""
    train = load("fashion-mini").train
    rows = torch.cat([(train.labels == label).nonzero()[: count // classes, 0] for label in range(classes)])
    x = torch.nn.functional.interpolate(train.take(rows), side, mode="area").clamp(0, 1)
    y = train.labels[rows]
    return {"x_train": x, "y_train": y, "x_test": x[::4].flip(-1), "y_test": y[::4]}


def frames(side=8):
    """Three frames of counts in two polarities."""

    def counts(x):
        return torch.stack([torch.cat([x, 1 - x], 1).roll(t, -1) for t in range(3)], 1).mul(3).round()

    return {key: counts(value) if key[0] == "x" else value for key, value in images(side).items()}


def train(out, device="cpu", **settings):
    tiny = {"data": images(), "epochs": 2, "batch_size": 8, "width": 0.125, "gtc_batches": 1}
    return spikeproof.train(out, device=device, **{**tiny, "learning_rate": 0.01, **settings})


def weights(run):
    return (run.folder / "model.safetensors").read_bytes()


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step):
    """The block's training dies in its `step`-th batch, having checkpointed after every batch."""
    real, calls = Updater.__call__, []

    def dying(updater, batch):
        loss = real(updater, batch)
        calls.append(None)
        if len(calls) == step:
            raise Killed
        return loss

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Updater, "__call__", dying)
        patch.setattr(loop, "STEPS_BETWEEN_LOOKS", 1)
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        yield


@contextmanager
def counted_steps():
    """Yields a list that gains an entry for every batch trained within the block."""
    real, steps = Updater.__call__, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "__call__", lambda updater, step: steps.append(None) or real(updater, step))
        yield steps
