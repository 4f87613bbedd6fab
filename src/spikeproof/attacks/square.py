"""Square attack (Andriushchenko et al., ECCV 2020): random search that changes one square at a time."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spikeproof.attacks import square_l2
from spikeproof.attacks.best import Best
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat
from spikeproof.attacks.windows import Canvas, pick, signs

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
FULL_BUDGET = 5000
BLOCK = 64  # Queries whose random numbers are drawn in one go.
PLACING = 5  # Random numbers of a query besides its signs: two places and a direction.


def square(
    target: Target, x: Tensor, y: Tensor, threat: Threat, *, queries: int = 5000, first_share: float = 0.8
) -> Tensor:
    """Squares start at `first_share` of the image, and shrink on the authors' schedule for 5,000 queries.

    With fewer queries they shrink that much sooner. A spiking model's loss has plateaus, so ties are
    accepted, and a draw that would change nothing has its signs turned. The form for shift is ours.
    """
    canvas, best = Canvas.of(x[:, 0] if threat.norm == "shift" else x), Best(target, x, y)
    planes, rows = canvas.planes(x), best.standing()
    forms: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
        "linf": (_stripes, _flip),
        "l2": (square_l2.tiles, square_l2.shift),
        "shift": (lambda *_: planes, partial(_retime, frames=x.shape[1])),
    }
    start, propose = forms[threat.norm]
    # Planes do not keep the axis of the channels, so a trial is made for the widest of them and then cut to size.
    exact, threat = threat, replace(threat, channels=None)

    def allowed(trial: Tensor, rows: Tensor) -> Tensor:
        trial = trial.view(-1, *x.shape[1:])
        return exact.project(trial, x[rows]) if exact.channels else trial

    rows = rows[~best.query(rows, allowed(start(target, planes, canvas, threat), rows))]
    for query in range(queries - 1):
        if not len(rows):
            break
        if query % BLOCK == 0:
            noise = target.uniform((BLOCK, PLACING + planes.shape[1]), rows)
        share = first_share / 2 ** bisect_left(HALVINGS, query * max(FULL_BUDGET / queries, 1))
        placing, coins = noise[:, query % BLOCK].tensor_split([PLACING], dim=1)
        current = canvas.planes(best.x[rows])
        trial = propose(current, planes[rows], canvas, share, placing, signs(coins)[..., None], threat)
        if (fooled := best.query(rows, allowed(trial, rows))).any():
            rows, noise = rows[~fooled], noise[~fooled]
    return best.x


def _stripes(target: Target, x: Tensor, canvas: Canvas, threat: Threat) -> Tensor:
    """±ε for each channel and column. x: [N, channels, pixels]."""
    columns = signs(target.uniform((x.shape[1], canvas.width)))
    return threat.project(x + threat.eps * columns.repeat(1, 1, canvas.height), x)


def _flip(
    x_adv: Tensor, x: Tensor, canvas: Canvas, share: float, placing: Tensor, sign: Tensor, threat: Threat
) -> Tensor:
    """Algorithm 2: set one square to ±ε in each channel. Changes `x_adv` in place."""
    square = canvas.place(canvas.window(share), placing).expand(-1, x.shape[1], -1)
    clean, step = x.gather(2, square), (threat.eps * sign).to(x.dtype)
    chosen, opposite = ((clean + move).clamp_(threat.low, threat.high) for move in (step, -step))
    # A query that changes nothing is wasted, so such a draw is turned round.
    idle = (chosen == x_adv.gather(2, square)).flatten(1).all(1)
    return x_adv.scatter_(2, square, torch.where(idle[:, None, None], opposite, chosen))


def _retime(
    x_adv: Tensor,
    x: Tensor,
    canvas: Canvas,
    share: float,
    placing: Tensor,
    sign: Tensor,
    threat: Threat,
    frames: int,
) -> Tensor:
    """Move one channel's events within a square from one frame to another. Changes `x_adv` in place."""
    square = canvas.place(canvas.window(share), placing).expand(-1, x.shape[1], -1)
    clean, wanted = (part.gather(2, square).unflatten(1, (frames, -1)) for part in (x, x_adv))
    samples, reach = torch.arange(len(x), device=x.device), min(threat.reach, frames - 1)
    # A query that moves nothing is wasted, so the chance of a frame and channel is its share of the events.
    counts = wanted.sum(3).flatten(1).cumsum(1)
    chosen = (counts <= placing[:, 2:3] * counts[:, -1:]).sum(1).clamp_max(x.shape[1] - 1)
    frame, channel = chosen // wanted.shape[2], chosen % wanted.shape[2]
    move = signs(placing[:, 3]).long() * (1 + pick(placing[:, 4], reach))
    events = wanted[samples, frame, channel]
    wanted[samples, frame, channel] = 0
    wanted[samples, (frame + move).clamp(0, frames - 1), channel] += events
    return x_adv.scatter_(2, square, threat.project(wanted, clean).flatten(1, 2))
