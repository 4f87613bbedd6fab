"""Neurons, surrogates, encoders and defense layers for use in any network.

A layer takes a whole sequence [T, N, ...] and keeps no state between calls.

- The neuron: `step` states its dynamics once, `neuron` makes a layer of them, and `blocks` joins that to a
  convolution. `backend` decides whether plain PyTorch or one of the fused `kernels` runs it, and
  `faster` whether a convolution or a dense layer may take a faster form.
- Its backward pass: `gradients` lists the rules and swaps them from outside. `surrogates`, `adaptive` and
  `rates` hold their formulas.
- Other layers: `encoders` give an input its time axis, `orthogonal` is STOD's, and `ctrw` and `noise` stay
  random at inference, each on a seeded stream from `random`.
- `modes` changes or watches a model for the length of a block.
"""

from importlib import import_module
from typing import Any

from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.ctrw import RandomWeight
from spikeproof.nn.encoders import RateEncoder
from spikeproof.nn.neuron import LIF
from spikeproof.nn.orthogonal import OrthogonalKernels, RiemannianSGD
from spikeproof.nn.random import reseed

__all__ = [
    "LIF",
    "OrthogonalKernels",
    "RandomWeight",
    "RateEncoder",
    "RiemannianSGD",
    "reference_kernels",
    "reseed",
    "swap_gradient",
]


def __getattr__(name: str) -> Any:
    # It reaches other libraries' spikes too, so it lives with the adapters, which build on this package.
    if name == "swap_gradient":
        return import_module("spikeproof.adapters.foreign.swapping").swap_gradient
    raise AttributeError(f"module 'spikeproof.nn' has no attribute {name!r}")
