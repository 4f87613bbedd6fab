"""FEEL-SNN: frequency encoding and an evolutionary leak (Xu et al., 2024)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense, require_spiking
from spikeproof.defenses.companion import authors_attack
from spikeproof.defenses.variants import Variant, check_shape, other_neurons, replace_neurons
from spikeproof.errors import InputError
from spikeproof.nn.blocks import over_time
from spikeproof.nn.encoders import RateEncoder
from spikeproof.nn.neuron import LIF
from spikeproof.records.settings import MOST

AUTHORS_STEPS = 8


class FrequencyEncoder(nn.Module):
    """x[t] = |IFFT2(M[t] ⊙ FFT2(x))| on [T, N, C, H, W]. M[t] keeps frequencies −r[t] to r[t] − 1."""

    masks: Tensor
    whole: Tensor

    def __init__(self, height: int, width: int, radii: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        masks = torch.stack([_band(height, down)[:, None] & _band(width, across) for down, across in radii])
        self.register_buffer("masks", masks[:, None, None], persistent=False)
        self.register_buffer("whole", masks.flatten(1).all(1).view(-1, 1, 1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        check_shape(x[:, 0, 0].shape, self.masks[:, 0, 0].shape, self)
        spectrum = over_time(torch.fft.fft2, x.to(torch.promote_types(x.dtype, torch.float32)))
        filtered = torch.fft.ifft2(spectrum * self.masks).abs().to(x.dtype)
        # A whole spectrum gives x back. Through the transform, a black pixel would be |rounding noise|,
        # whose gradient has a random sign and misleads an attack.
        return torch.where(self.whole, x, filtered)


def _band(size: int, radius: int) -> Tensor:
    frequencies = torch.fft.ifftshift(torch.arange(size) - size // 2)
    return (frequencies >= -radius) & (frequencies < radius)


def default_radii(side: int, steps: int) -> list[int]:
    """The authors' 16, 14, ..., 2 at 32 pixels, scaled to `side`, and spread evenly over more than 8 steps."""
    return [max(1, round(math.ceil(side / 2) * (1 - t / max(steps, AUTHORS_STEPS)))) for t in range(steps)]


class EvolvingLIF(Variant):
    """λ is learned for each neuron and step, from the plain neuron's, and is not clipped."""

    def __init__(self, plain: LIF, shape: torch.Size) -> None:
        super().__init__(plain)
        self.leaks = nn.Parameter(torch.full(shape, plain.leak))

    def leak_at(self, step: int) -> Tensor:
        return self.leaks[step]


class Feel(Defense):
    """Step t sees |IFFT2(M[t] ⊙ FFT2(x))|, where M[t] keeps the frequencies from −r[t] to r[t] − 1 on both
    axes.

    The leak is learned for each neuron and step. It starts at 1, has no bounds, and runs in plain PyTorch.

    We normalize after the filter, where the VGG of `zju-bmi-lab/FEEL_SNN` does not normalize. A step that
    keeps every frequency gets the image itself, since the transform would give a black pixel's gradient a
    random sign and so weaken attacks.
    """

    radii: list[Annotated[int, Field(ge=1, le=MOST)]] | None = None
    """One r for each step. The authors give eight: 16, 14, 12 and so on, at 32 pixels. By default we scale
    those to the image and take the first T, or spread their range over a larger T.
    """

    recipe_defaults: ClassVar[dict[str, Any]] = {
        "neuron": {"tau": "none", "reset": "hard"},
        "at": authors_attack(0.25, steps=2, relative_step=0.5, random_start=True),
    }
    conflicts: ClassVar[dict[str, str]] = other_neurons("feel")

    def modify(self, model: nn.Module) -> None:
        model = require_spiking(model, "feel")
        if isinstance(model.get_submodule("layers.encoder"), RateEncoder):
            raise InputError(
                'feel is an encoder itself, and filters images, not spikes. Use encoder = "direct".'
            )
        steps, _, height, width = model.shape_after("encoder")
        if self.radii is not None and len(self.radii) != steps:
            raise InputError(f"feel.radii has {len(self.radii)} values, and T is {steps}. Give one per step.")
        down, across = (self.radii or default_radii(side, steps) for side in (height, width))
        replace_neurons(model, "feel", EvolvingLIF)
        model.insert_after(
            "encoder", "feel", FrequencyEncoder(height, width, list(zip(down, across, strict=True)))
        )
