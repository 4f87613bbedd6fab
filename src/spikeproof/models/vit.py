"""The small vision transformer (Dosovitskiy et al., 2021): 12 blocks of width 384, with 6 heads."""

import math

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep

HEADS, HEAD_WIDTH = 6, 64
STAGES, BLOCKS_PER_STAGE = 4, 3
# Transformers learn poorly under the SGD that suits convolutions.
VIT_RECIPE = {"optimizer": "adamw", "learning_rate": 5e-4, "weight_decay": 0.05}


def vit_small(plan: Blueprint) -> dict[str, nn.Module]:
    """A vision transformer with 12 blocks of width 384 and 6 heads. Patches have 4 pixels at 32, and 16 at
    224.

    Between the stem and the head, tensors are `[T, N, tokens, width]`.
    """
    if plan.settings.activation != "relu":
        raise InputError(
            f"activation is {plan.settings.activation!r}, but {plan.name} has GELUs. Leave it out."
        )
    width = HEADS * plan.channels(HEAD_WIDTH)
    layers: dict[str, nn.Module] = {"stem": PerStep(_Tokens(plan.shape, width))}
    for number in range(1, STAGES + 1):
        layers[f"stage{number}"] = PerStep(*(_Block(width) for _ in range(BLOCKS_PER_STAGE)))
    layers["head"] = PerStep(_ClassToken(), nn.LayerNorm(width, eps=1e-6), nn.Linear(width, plan.classes))
    return layers


def patch_size(side: int) -> int:
    """The largest power of two, up to 16, that leaves 7 patches a side: 4 at 32 pixels, 16 at 224."""
    return max(patch for patch in (1, 2, 4, 8, 16) if patch == 1 or side >= 7 * patch)


class _Tokens(nn.Module):
    """[N, C, H, W] -> [N, 1 + patches, width]. The image is padded with zeros to whole patches."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        patch = patch_size(min(rows, columns))
        self.pad = nn.ZeroPad2d((0, -columns % patch, 0, -rows % patch))
        self.embed = nn.Conv2d(channels, width, patch, stride=patch)
        tokens = 1 + math.ceil(rows / patch) * math.ceil(columns / patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(0.02 * torch.randn(tokens, width))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(self.pad(images)).flatten(2).mT
        return torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1) + self.places


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(
            nn.LayerNorm(width, eps=1e-6), nn.Linear(width, 3 * width), _Attend(), nn.Linear(width, width)
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, eps=1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class _Attend(nn.Module):
    """Queries, keys and values side by side, [N, tokens, 3·width] -> [N, tokens, width].

    Written out, because PyTorch's fused attention has no second derivative, which curvature needs.
    """

    def forward(self, packed: Tensor) -> Tensor:
        queries, keys, values = packed.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (queries / math.sqrt(keys.shape[-1]) @ keys.mT).softmax(-1)
        return (weights @ values).transpose(1, 2).flatten(2)


class _ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]
