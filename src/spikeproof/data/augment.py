"""Crop, flip, warp and CutOut for a whole batch at once, on the batch's device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

Draw = Callable[[int], Tensor]
# A warp bends a grid of this many knots a side. Each strays by about this share of the side, times the warp.
KNOTS, BEND = 4, 1 / 12


def augment(
    x: Tensor,
    generator: torch.Generator,
    *,
    crop: int = 0,
    flip: bool = False,
    cutout: int = 0,
    warp: float | None = None,
) -> Tensor:
    """x: [N, C, H, W], or [N, T, C, H, W] whose frames all get their sample's change.

    `crop` shifts by up to that many pixels and fills with zeros, `flip` mirrors half of the samples, and
    `cutout` zeroes a square of that side whose centre is anywhere in the image (DeVries and Taylor, 2017).
    `warp` turns each sample by up to that angle, stretches and shears it by half as much, and bends it.
    """

    def draw(choices: int) -> Tensor:
        return torch.randint(choices, (len(x), 1), generator=generator, device=generator.device).to(x.device)

    if not (crop or flip or cutout or warp):
        return x
    planes = x.flatten(1, -3)
    if warp:
        planes = _warp(planes, warp, crop, generator)
    elif crop:
        planes = _shift(planes, crop, draw)
    if flip:
        planes = torch.where(draw(2)[..., None, None] == 1, planes.flip(-1), planes)
    if cutout:
        planes = _cut_out(planes, cutout, draw)
    return planes.reshape(x.shape)


def _shift(planes: Tensor, reach: int, draw: Draw) -> Tensor:
    windows = pad(planes, (reach,) * 4).unfold(2, planes.shape[2], 1).unfold(3, planes.shape[3], 1)
    top, left = draw(2 * reach + 1)[:, 0], draw(2 * reach + 1)[:, 0]
    return windows[torch.arange(len(planes), device=planes.device), :, top, left].contiguous()


def _warp(planes: Tensor, strength: float, reach: int, generator: torch.Generator) -> Tensor:
    """Each pixel takes the value of the nearest, so counts stay whole. It also shifts by up to `reach`."""
    noise = 2 * torch.rand(6, len(planes), 1, 1, generator=generator, device=generator.device) - 1
    noise, (height, width) = noise.to(planes.device), planes.shape[2:]
    (angle, wider, higher, shear), (down, right) = strength * noise[:4], (reach + 0.5) * noise[4:]
    y, x = (torch.arange(side, device=planes.device) - (side - 1) / 2 for side in (height, width))
    y = y[:, None]
    knots = torch.randn(2, len(planes), KNOTS, KNOTS, generator=generator, device=generator.device)
    bent = interpolate(knots.to(planes.device), (height, width), mode="bicubic", align_corners=True)
    down, right = down + strength * BEND * height * bent[0], right + strength * BEND * width * bent[1]
    rows = (angle.sin() * x + angle.cos() * (1 + higher / 2) * y + down + (height - 1) / 2).round()
    columns = (
        angle.cos() * (1 + wider / 2) * x + (shear / 2 - angle.sin()) * y + right + (width - 1) / 2
    ).round()
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    places = ((rows * width + columns) * inside).long().flatten(1)[:, None].expand(-1, planes.shape[1], -1)
    return planes.flatten(2).gather(2, places).view(planes.shape).mul_(inside[:, None])


def _cut_out(planes: Tensor, side: int, draw: Draw) -> Tensor:
    def band(length: int) -> Tensor:
        offset = torch.arange(length, device=planes.device) - (draw(length) - side // 2)
        return (offset >= 0) & (offset < side)

    rows, columns = band(planes.shape[2]), band(planes.shape[3])
    return planes.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
