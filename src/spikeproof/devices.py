"""Choosing the device, and this process's place among those that torchrun started."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spikeproof.errors import InputError

_joins = itertools.count()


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


def _in_group() -> bool:
    # A build of PyTorch without distributed support has only the first of these.
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _in_group() else 0


def ranks() -> int:
    return dist.get_world_size() if _in_group() else 1


@contextmanager
def joined_ranks(device: torch.device, longest_wait: timedelta | None = None) -> Iterator[None]:
    """Join torchrun's process group for the length of the block. Does nothing in a lone process.

    `longest_wait` is how long a rank may wait for the others, in place of the backend's default.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ or _in_group():
        yield
        return
    if not dist.is_available():
        raise InputError("This build of PyTorch cannot join several processes. Run without torchrun.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, place, count = next(dist.rendezvous("env://"))
    # torchrun's store outlives a group, and a second one would hang on the addresses that the first left there.
    store = dist.PrefixStore(f"spikeproof{next(_joins)}", store)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=place,
        world_size=count,
        timeout=longest_wait,
    )
    try:
        yield
    finally:
        dist.destroy_process_group()
