"""Tasks of real images that a small network learns in about a second."""

from functools import cache

import torch

from spikeproof.data.sampling import balanced_indices
from spikeproof.data.sources import load
from tests.training import tiny

ALL = tuple(range(10))
DISTINCT = (1, 7, 8)  # Trousers, sneakers and bags.


@cache
def garments(side, classes=ALL):
    dataset, arrays, chosen = load("fashion-mini"), {}, torch.tensor(classes)
    for name, split, count in [("train", dataset.train, 800), ("test", dataset.test, 300)]:
        rows = balanced_indices(split.labels, count, 0)
        rows = rows[torch.isin(split.labels[rows], chosen)]
        arrays[f"x_{name}"] = torch.nn.functional.adaptive_avg_pool2d(split.take(rows), side)
        arrays[f"y_{name}"] = torch.bucketize(split.labels[rows], chosen)
    return arrays


def accuracy_after_training(out, side=8, classes=ALL, **settings):
    """On test images, of which each class has as many."""
    data = garments(side, classes)
    usual = {"data": data, "width": 0.375, "batch_size": 32, "learning_rate": 0.1, "eps": 0.1, "epochs": 3}
    model = tiny.train(out, **{**usual, "gtc_batches": 0, **settings}).load(seed=0)
    with torch.no_grad():
        return float((model(data["x_test"]).argmax(1) == data["y_test"]).float().mean())
