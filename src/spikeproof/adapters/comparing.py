"""What counts as a model's logits, and whether they differ between passes."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spikeproof.errors import InputError, is_out_of_memory

TOLERANCE = 1e-4


def differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() > TOLERANCE * a.abs().max())


class Misfit(InputError):
    """The model failed on its input, or returned a shape that cannot be read."""


@contextmanager
def failures_explained(x: Tensor, advice: str = "") -> Iterator[None]:
    """Turn whatever the model raises on the clean batch `x` into a message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Misfit(
            f"The model failed on a batch of shape {list(x.shape)} with {type(error).__name__}: "
            f"{str(error).strip()[-400:]} ({Path(place.filename).name}, line {place.lineno}). {advice}".strip()
        ) from error


def checked_logits(forward: Callable[[Tensor], Any], x: Tensor, advice: str) -> Tensor:
    """`forward(x)` in float32, if it is finite and has a row of two or more classes for each sample."""
    with failures_explained(x, advice):
        output, samples = forward(x), len(x)
    found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if found in ([samples], [samples, 1]):
        raise InputError(
            "The model gives one number per sample, and one per class is needed. "
            "For a binary logit z of shape [N, 1], return torch.cat([torch.zeros_like(z), z], 1)."
        )
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != samples:
        raise InputError(
            f"For {samples} samples the model gave {found}. Expected logits [{samples}, classes]."
        )
    if not output.isfinite().all():
        raise InputError("The model gives NaN or infinite logits on clean inputs. Check its weights.")
    return output.detach().to(torch.float32, copy=True)


def moved_by_companions(logits: Callable[[Tensor], Tensor], x: Tensor, bits: Iterable[int]) -> float:
    """How far a sample's logits move when others in the batch `x` are replaced, or 0 if they stay.

    Each of `bits` splits the batch in two by that bit of a sample's place, and each half is replaced in turn.
    Shapes and places stay the same, so that rounding and seeded noise do too.
    """
    places = torch.arange(len(x), device=x.device)
    halves = [(places >> bit) % 2 == side for bit in bits for side in (0, 1)]
    # Samples often share their extremes, which hides a division by the batch's maximum. Faint ones do not.
    faint = x / 2 + (x.min() + x.max()) / 4
    for usual, others, masks in ((x, x.flip(-1) / 2 + x.max() / 2, halves), (faint, x, halves[:1])):
        expected = logits(usual)
        for kept in masks:
            found = logits(torch.where(kept.view(-1, *[1] * (x.ndim - 1)), usual, others))
            if kept.any() and differ(expected[kept], found[kept]):
                return float((expected - found)[kept].abs().max())
    return 0.0
