"""The inputs that arise under l0, where so many entries may take another whole value. Tensors are [N, ...]."""

import math

import torch
from torch import Tensor

from spikeproof.attacks.threat import Threat, per_sample


def count_range(x: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The least and the most that an attack puts into each entry.

    Those are the ends of the range. Where it has none, the sample's own extremes stand in.
    """
    flat = x.flatten(1)
    low, high = (torch.as_tensor(end).to(x) for end in threat.limits(x))
    least = torch.where(low.isfinite(), low, per_sample(flat.amin(1).clamp_max(0), x))
    most = torch.where(high.isfinite(), high, per_sample(flat.amax(1).clamp_min(1), x))
    return least.ceil().expand_as(x), most.floor().expand_as(x)


def keep_changes(wanted: Tensor, x: Tensor, priority: Tensor, threat: Threat) -> Tensor:
    """`x` with the ε changes toward `wanted` that have the highest `priority`."""
    flat = priority.masked_fill(wanted == x, -math.inf).flatten(1)
    kept = flat.topk(min(int(threat.eps), flat.shape[1]), dim=1, sorted=False).indices
    return x.flatten(1).scatter(1, kept, wanted.flatten(1).gather(1, kept)).view(x.shape)
