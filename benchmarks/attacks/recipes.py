"""How the networks behind docs/measurements/attacks.md are trained."""

import os

from spikeproof.models.conversion import CONVERSION_NEURON

FASHION = {
    "data": "fashion-mini",
    "eps": 0.1,
    "width": 0.25,
    "defense": "at",
    "epochs": 4,
    "at": {"steps": 3},
}
CIFAR = {
    "data": os.environ.get("SPIKEPROOF_CIFAR_JPEG", "cifar10-jpeg"),
    "eps": 8 / 255,
    "width": 0.25,
    "defense": "at",
    "epochs": 3,
    "train_samples": 20_000,
}
CONVERTED = {"model": "spiking-convnet", "neuron": CONVERSION_NEURON, "epochs": 1, "learning_rate": 0.005}

# The converted networks start from their ReLU twin's weights, in neurons without leak.
NETWORKS = {
    "fashion-relu": {**FASHION, "model": "convnet"},
    "fashion-lif": {**FASHION, "model": "spiking-convnet"},
    "fashion-converted": {**FASHION, **CONVERTED, "init": "fashion-relu"},
    "cifar-relu": {**CIFAR, "model": "convnet"},
    "cifar-converted": {**CIFAR, **CONVERTED, "init": "cifar-relu"},
}
