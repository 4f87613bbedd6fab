"""Pixle (Pomponi et al., IJCNN 2022): scatter the pixels of small patches over the image. It has no bound."""

import torch
from torch import Tensor

from spikeproof.attacks.losses import cross_entropy
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat
from spikeproof.attacks.windows import Canvas, pick

LEAST_SIDE, LARGEST_SIDE = 2, 10


def pixle(
    target: Target, x: Tensor, y: Tensor, threat: Threat, *, rounds: int = 20, tries: int = 10
) -> Tensor:
    """Each try copies the pixels of a patch, 2 to 10 on a side, to random places.

    After each round, the try that left the true class least likely so far is the image to build on. While
    no try has done as well as the clean image, ours builds on that, and the authors' code on the last try.
    """
    logits, best = target.logits(x), x.clone()
    best_loss, rows = cross_entropy(logits, y), (~target.fooled(logits, y)).nonzero()[:, 0]
    for attempt in range(rounds * tries):
        if not len(rows):
            break
        if attempt % tries == 0:
            current = best.clone()
        trial = _scatter_patch(current[rows], x[rows], target.uniform((4 + LARGEST_SIDE**2,), rows))
        logits = target.logits(trial, rows)
        loss, fooled = cross_entropy(logits, y[rows]), target.fooled(logits, y[rows])
        # Ties move on: a confident model's loss rounds to zero, and a spiking one's is often flat.
        better = fooled | (loss >= best_loss[rows])
        best[rows[better]], best_loss[rows[better]] = trial[better], loss[better]
        rows = rows[~fooled]
    return best


def _scatter_patch(current: Tensor, x: Tensor, uniform: Tensor) -> Tensor:
    """`current`, with each pixel of one patch of `x` copied to a random place."""
    canvas, offsets = Canvas.of(x), torch.arange(LARGEST_SIDE, device=x.device)

    def span(start: Tensor, length: Tensor, size: int) -> tuple[Tensor, Tensor]:
        places = pick(start, size)[:, None] + offsets
        side = LEAST_SIDE + pick(length, LARGEST_SIDE - LEAST_SIDE + 1)
        return places, (offsets < side[:, None]) & (places < size)

    down, rows_used = span(uniform[:, 0], uniform[:, 1], canvas.height)
    across, columns_used = span(uniform[:, 2], uniform[:, 3], canvas.width)
    used = rows_used[:, :, None] & columns_used[:, None]
    patch = torch.where(used, down[:, :, None] * canvas.width + across[:, None], -1).flatten(1)
    # Where two pixels land on one place the later one stays, on any device.
    source = patch.new_full((len(x), canvas.pixels), -1)
    source = source.scatter_reduce_(1, pick(uniform[:, 4:], canvas.pixels), patch, "amax")[:, None]
    copied = canvas.planes(x).take_along_dim(source.clamp_min(0), 2)
    return torch.where(source >= 0, copied, canvas.planes(current)).reshape(x.shape)
