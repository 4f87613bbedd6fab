"""Decision boundaries taken as planes, for the attacks that seek the least change."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import TINY, Threat, per_sample

NEWTON_STEPS = 8


class Plane(NamedTuple):
    """Near `point` [n, ...], a wrong class leads by lead + normal · (x − point). The normal peaks at 1."""

    point: Tensor
    normal: Tensor
    lead: Tensor

    def lead_at(self, x: Tensor) -> Tensor:
        return self.lead + torch.linalg.vecdot(self.normal.flatten(1), (x - self.point).flatten(1))

    def take(self, chosen: Tensor) -> "Plane":
        return Plane(*(part[chosen] for part in self))


def nearest_boundary(
    target: Target, x: Tensor, y: Tensor, rivals: Tensor, rows: Tensor, norm: str
) -> tuple[Plane, Tensor]:
    """The boundary with `rivals` [n, J] that `x` is nearest to (or furthest past), and the logits at `x`."""
    slope = target.gradient(x, lambda logits: logits.gather(1, rivals) - logits.gather(1, y[:, None]), rows)
    gradients = slope.gradient.flatten(2)
    peaks = gradients.abs().amax(2).clamp_min(TINY)
    normals, leads = gradients / peaks[..., None], (slope.loss / peaks).nan_to_num(0.0)
    lengths = torch.linalg.vector_norm(normals, 1 if norm == "linf" else 2, dim=2)
    nearest = torch.where(lengths > 0, leads / lengths, -math.inf).argmax(1)
    samples = torch.arange(len(x), device=x.device)
    return Plane(x, normals[samples, nearest].view(x.shape), leads[samples, nearest]), slope.logits


def least_move(x: Tensor, normal: Tensor, gain: Tensor, threat: Threat) -> Tensor:
    """The shortest d with normal · d = gain and x + d in range; failing that, as far as the range allows.

    Each entry moves min(t·speed, room), at one speed under L∞ and at |normal| under L2. The gain is then
    concave and piecewise linear in t, so Newton's method reaches t from below, without a sort.
    """
    signed = (normal * per_sample(gain.sign(), normal)).flatten(1)
    weight, wanted = signed.abs(), gain.abs()
    low, high = threat.limits(x)
    room = torch.where(signed > 0, (high - x).flatten(1), (x - low).flatten(1))
    speed = threat.steepest(normal.abs()).flatten(1) if threat.norm == "linf" else weight
    rate, t, move = weight * speed, torch.zeros_like(wanted), torch.zeros_like(room)
    for _ in range(NEWTON_STEPS):
        free = torch.linalg.vecdot(rate, (room - move).sign_())
        t = t + torch.where(free > TINY, (wanted - torch.linalg.vecdot(weight, move)) / free, 0)
        move = (speed * t.nan_to_num(0.0)[:, None]).minimum(room)
    return move.mul_(signed.sign_()).view(x.shape)
