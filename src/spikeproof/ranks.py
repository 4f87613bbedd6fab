"""The processes that torchrun started, and keeping them in agreement. Every function also works in a lone process."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spikeproof.errors import InputError

Result = TypeVar("Result")

_joins = itertools.count()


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


def on_first_rank(work: Callable[[], Result]) -> Result:
    """Do `work` on one rank. The others wait, and get its result or its refusal."""
    if ranks() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except InputError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def from_every_rank(value: Result) -> list[Result]:
    gathered = [value] * ranks()
    if ranks() > 1:
        dist.all_gather_object(gathered, value)
    return gathered


def total(value: Tensor) -> Tensor:
    if ranks() > 1:
        value = value.clone()
        dist.all_reduce(value)
    return value


def average_buffers(model: nn.Module) -> None:
    """Average running statistics after each step, so that one checkpoint describes every rank."""
    buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()] if ranks() > 1 else []
    if buffers:
        means = total(torch.cat([buffer.flatten() for buffer in buffers])) / ranks()
        for buffer, mean in zip(buffers, means.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(mean.view(buffer.shape))
