"""Checking that a sample gets the same logits at every batch size and place that the audit will use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import TOLERANCE, moved_by_companions
from spikeproof.errors import InputError
from spikeproof.records.audit import Check

NAME = "batch-companions"
EVERY_SIZE_UP_TO = 128
NUDGE = 2.0**-15  # Well above what another order of summation changes in float32.
ROOM = 3  # A move may be this many times the largest that rounding or noise was seen to cause.
SEEDS = (1, 2, 3)
REMEDY = (
    "If the model takes its first axis for time, give --layout TN and --steps T. If it is built for one batch "
    "size, give that with --batch-size. Otherwise give batch norm running statistics, and take no mean, "
    "maximum or the like across the batch."
)


def check_batches(model: Adapter, x: Tensor, last: int, randomized: bool, repeatable: bool) -> Check:
    """x: a batch of the largest size that will be scored. `last` is the size of the last such batch."""
    x = x if len(x) > 1 else torch.cat([x, x.flip(-1)])
    # spikeproof's own layers treat every size alike, so for them a few sizes stand for all.
    between = range(2, min(len(x), EVERY_SIZE_UP_TO)) if model.foreign else ()
    sizes = sorted({1, *between, last, len(x)})
    bits = range((len(x) - 1).bit_length() if model.foreign else 1)
    if repeatable and (move := moved_by_companions(model.logits, x, bits)):
        return _failed(f"Replacing other samples of the batch moved a logit by {move:.3g}.")
    for size, move in _moves_by_size(model, x, sizes, randomized):
        return _failed(f"In a batch of {size}, at another place, a sample's logit moved by {move:.3g}.")
    detail = f"Logits do not depend on the rest of the batch, in {len(sizes)} batch sizes up to {len(x)}."
    return Check(name=NAME, passed=True, detail=detail)


def _failed(detail: str) -> Check:
    return Check(name=NAME, passed=False, detail=detail, remedy=REMEDY)


def _moves_by_size(
    model: Adapter, x: Tensor, sizes: list[int], randomized: bool
) -> Iterator[tuple[int, float]]:
    """The sizes at which logits move further than noise or rounding explains, and how far."""
    expected = model.logits(x)
    tolerance = TOLERANCE * float(expected.abs().max())

    def moves(rows: Tensor, seed: int = 0) -> Tensor:
        logits = model.logits(x[rows], seed)
        if logits.shape[1] != expected.shape[1]:
            raise InputError(
                f"The model gives {logits.shape[1]} outputs for each sample in a batch of {len(rows)}, and "
                f"{expected.shape[1]} in a batch of {len(x)}. Expected one for each class in any batch."
            )
        return (logits - expected[rows]).abs().amax(1)

    @cache
    def harmless() -> Tensor:
        """[N]: how far each sample moves without any change of batch. Rounding can flip a spike."""
        everyone = torch.arange(len(x))
        found = [moves(everyone, seed) for seed in SEEDS if randomized]
        for sign in (1, -1):
            with _scaled_weights(model, sign):
                found.append(moves(everyone))
        return torch.stack(found).amax(0)

    def unexplained(rows: Tensor, moved: Tensor) -> bool:
        steady = int(((moved > tolerance) & (harmless()[rows] <= 4 * tolerance)).sum())
        return bool(moved.max() > ROOM * harmless().max() + tolerance) or steady > max(2, len(rows) / 4)

    for size in sizes:
        rows = (torch.arange(size) + size + 1) % len(x)
        moved = moves(rows)
        if moved.max() > tolerance and unexplained(rows, moved):
            if randomized:
                moved = torch.stack([moved, *(moves(rows, seed) for seed in SEEDS)]).amin(0)
            if unexplained(rows, moved):
                yield size, float(moved.max())


@contextmanager
def _scaled_weights(model: Adapter, sign: int) -> Iterator[None]:
    """Every weighted sum comes out a little larger or smaller, as if it had been rounded differently."""
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    factor = 1 + sign * max(NUDGE, 2 * torch.finfo(dtype).eps)
    weights = {w: w.data for w in model.model.parameters() if w.ndim > 1 and w.is_floating_point()}
    try:
        for weight, values in weights.items():
            weight.data = values * factor
        yield
    finally:
        for weight, values in weights.items():
            weight.data = values
