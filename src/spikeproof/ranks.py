"""Keeping several training processes in agreement. Every function also works in a lone process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spikeproof.devices import rank, ranks
from spikeproof.errors import InputError

Result = TypeVar("Result")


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
