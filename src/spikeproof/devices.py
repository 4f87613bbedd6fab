"""Choosing the device, and making it compute the same bits in every run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from spikeproof.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or the best one present. Under torchrun each rank takes its own GPU."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name is None else torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.") from None
    if device.type == "cpu":
        return device
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != best.type or (device.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"This machine has no device {device}. Leave the device out to use {best}.")
    return device


@contextmanager
def repeatable_convolutions(*, full_precision: bool = False) -> Iterator[None]:
    """Make cuDNN give the same bits in every run. With `full_precision` nothing is computed in TF32.

    TF32 keeps ten bits of each factor, which flips enough spikes for a result not to hold on another device.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    with ExitStack() as undo:

        def hold(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        hold(cudnn, "deterministic", True)
        hold(cudnn, "benchmark", False)
        if full_precision:
            try:
                hold(cudnn, "allow_tf32", False)
            except RuntimeError:
                # PyTorch refuses the older switch once the caller has used the newer.
                hold(cudnn.conv, "fp32_precision", "ieee")
                hold(cudnn.rnn, "fp32_precision", "ieee")
            products = (torch.backends.cuda.matmul, mkldnn.matmul)
            if any(backend.fp32_precision not in ("none", "ieee") for backend in products):
                for backend in products:
                    hold(backend, "fp32_precision", backend.fp32_precision)
                # cuBLAS wants the older switch to agree with the newer, and it cannot be read if they do not.
                with suppress(RuntimeError):
                    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
        yield
