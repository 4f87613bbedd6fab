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
            newer = [
                cudnn.conv,
                cudnn.rnn,
                torch.backends.cuda.matmul,
                mkldnn.matmul,
                mkldnn.conv,
                mkldnn.rnn,
            ]
            for backend in newer:
                undo.callback(_put_back_precision, backend, backend.fp32_precision)
            # The libraries want the older switches to agree with the newer, and one that does not cannot be read.
            with suppress(RuntimeError):
                hold(cudnn, "allow_tf32", False)
            with suppress(RuntimeError):
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            for backend in newer:
                backend.fp32_precision = "ieee"
        yield


def _put_back_precision(backend: Any, precision: str) -> None:
    """One that followed `torch.backends.fp32_precision` goes on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
