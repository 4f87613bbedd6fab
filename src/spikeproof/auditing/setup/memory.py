"""How many samples a GPU has room for, and the batch size that follows from it."""

from functools import partial

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.losses import margin
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.errors import InputError

# The rest is for the CUDA graphs, and for gradients that run in plain PyTorch and need several times as much.
SHARE_FOR_A_PASS = 1 / 8
# Few attacks have more survivors than this to work on.
LARGEST_BATCH = 512


def room_for(model: Adapter, x: Tensor, route: Route, randomized: bool) -> int:
    """How many samples like `x` one pass of an attack may take, or 0 on any device but a CUDA GPU."""
    if (device := model.device).type != "cuda":
        return 0
    y, held = x.new_zeros(len(x), dtype=torch.long), torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    Target(model, x, y, Threat("linf", 0), Access(route, int(randomized))).gradient(x, partial(margin, y=y))
    needed = max(1, torch.cuda.max_memory_allocated(device) - held)
    # What PyTorch has reserved and does not use is free to us.
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held
    return max(1, int(SHARE_FOR_A_PASS * free * len(x) / needed))


def batch_size_for(model: Adapter, x: Tensor, room: int) -> int | None:
    """The largest power of two within `room`, or None if there is no room to go by or the model refuses it."""
    if not room:
        return None
    size = min(LARGEST_BATCH, 1 << (room.bit_length() - 1))
    try:
        model.logits(x[torch.arange(size) % len(x)])
    except InputError:
        return None
    return size
