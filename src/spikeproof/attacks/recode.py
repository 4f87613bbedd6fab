"""A search for models whose encoder turns each entry alone into spikes: it chooses among the trains in reach.

A gradient in the input sees only that a larger value makes some spike come sooner. The gradient in the
encoder's spikes prices every train that an entry can reach, however the trains follow each other.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeproof.attacks.climb import Iterate, Move, climb, settling
from spikeproof.attacks.interior_target import InteriorTarget
from spikeproof.attacks.threat import TINY, Threat

VALUES_EACH_WAY = 16
BISECTIONS = 14


def recode(
    target: InteriorTarget,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    steps: int = 100,
    relative_step: float = 1.0,
    toward: int = 0,
) -> Tensor:
    """Each entry takes the train that a running mean of the gradients prices highest."""
    move = recoding(target, x, threat, steps, relative_step)
    return climb(target, x, y, threat, start, move, steps, "margin", toward)


def recoding(target: InteriorTarget, x: Tensor, threat: Threat, steps: int, relative_step: float) -> Move:
    values, trains = _choices(target, x, threat)

    def move(here: Iterate, gradient: Tensor, rows: Tensor, step: int, _: Tensor) -> Iterate:
        offered = values[rows]
        prices = (trains[rows] @ gradient[..., None])[..., 0].to(x.dtype)
        prices = prices - prices[..., :1]
        prices /= (prices.amax(2, True) - prices.amin(2, True)).mean(1, True).clamp_min(TINY)
        mean = here.momentum
        if not step:
            nearest = (offered - here.x_adv.flatten(1)[..., None]).abs().argmin(2)
            mean = 0.5 * F.one_hot(nearest, offered.shape[2]).to(prices)
        mean = mean.lerp(prices, min(relative_step * settling(step, steps), 1))
        chosen = _within_l2(mean, offered, threat.eps) if threat.norm == "l2" else mean.argmax(2, True)
        return Iterate(offered.gather(2, chosen).view(here.x_adv.shape), mean, here.square)

    return move


def _choices(target: InteriorTarget, x: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """For each entry, the nearest value that gives each train: [N, entries, L], and the trains [N, entries, L, M].

    The first is the clean one, which also fills the places that an entry does not need.
    """
    shares = torch.linspace(0, 1, VALUES_EACH_WAY + 1)[1:] ** (2 if threat.norm == "l2" else 1)
    values, trains = [x], [target.codes(x)]
    new = [torch.ones_like(trains[0][..., 0], dtype=torch.bool)]
    for way in (-1, 1):
        before = trains[0]
        for share in shares.tolist():
            values.append(threat.clip(x + way * share * threat.eps * threat.shares(x)))
            trains.append(target.codes(values[-1]))
            new.append((trains[-1] != before).any(2))
            before = trains[-1]
    kept, order = torch.stack(new, 2).sort(dim=2, descending=True, stable=True)
    order = (order * kept)[..., : int(kept.sum(2).max())]
    spread = order[..., None].expand(-1, -1, -1, trains[0].shape[2])
    return torch.stack(values, -1).flatten(1, -2).gather(2, order), torch.stack(trains, 2).gather(2, spread)


def _within_l2(prices: Tensor, offered: Tensor, eps: float) -> Tensor:
    """[n, entries, 1]: the best choices once a change's square costs just enough to keep the whole within ε."""
    costs = ((offered - offered[..., :1]) / max(eps, TINY)).square()
    # The exponent of that cost, and the choices at the lowest one that is known to suffice.
    exponent, chosen = (
        torch.zeros_like(prices[:, :1, :1]),
        torch.zeros_like(prices[..., :1], dtype=torch.long),
    )
    for halving in range(BISECTIONS):
        trial = (prices - exponent.exp() * costs).argmax(2, True)
        fits = costs.gather(2, trial).sum(1, True) <= 1
        chosen = torch.where(fits, trial, chosen)
        exponent = exponent + torch.where(fits, -8.0, 8.0) / 2**halving
    return chosen
