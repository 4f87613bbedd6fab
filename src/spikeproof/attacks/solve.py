"""Choosing the first layer's spikes all at once, for a small network that takes its input as a steady current.

Each of those neurons then has a few spike trains in reach, and its current is linear in the input. A gradient
prices the trains, and a mixed-integer program finds the best ones that a single input can give. It reaches thin
corners in which several neurons lie just past their thresholds, and which steps along a gradient pass by.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from spikeproof.attacks.best import Best
from spikeproof.attacks.interior_target import InteriorTarget
from spikeproof.attacks.losses import likeliest_rivals, targeted_margin
from spikeproof.attacks.threat import Threat

GRID = 1024  # Currents at which each neuron is tried.
MOST_SWITCHES, MOST_NODES, GAP = 120, 300, 0.05


def solve(
    target: InteriorTarget,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    start: Tensor | None = None,
    *,
    rivals: int = 3,
) -> Tensor:
    """The prices are taken at `start`. They are exact if the logits are linear in those spikes."""
    best, start = Best(target, x, y), x if start is None else start
    logits, reach = target.logits(start), threat.eps * threat.shares(x)
    lows, highs = threat.clip(x - reach), threat.clip(x + reach)
    for row in best.standing()[:, None]:
        low, span = lows[row], (highs - lows)[row]
        # An input is low + share·span, and its currents are base + slopes·share.
        axes = torch.eye(x[0].numel()).to(x).view(-1, *x.shape[1:])
        currents = target.first_currents(torch.cat([low, low + axes * span]))
        base, slopes = currents[0], (currents[1:] - currents[0]).T
        least, most = slopes.clamp_max(0).sum(1), slopes.clamp_min(0).sum(1)
        grid = least + torch.linspace(0, 1, GRID).to(base)[:, None] * (most - least)
        trains = target.first_trains(low.expand(GRID, *low.shape[1:]), grid)
        places, neurons = (trains.diff(dim=0) != 0).any(2).nonzero().T
        if not 0 < len(neurons) <= MOST_SWITCHES:
            continue
        ends = grid[places, neurons], grid[places + 1, neurons], least[neurons], most[neurons]
        now = target.first_trains(start[row], torch.zeros_like(base)[None])[0]
        for goal in likeliest_rivals(logits[row], y[row], rivals).unbind(1):
            loss = partial(targeted_margin, y=y[row], goal=goal)
            prices = target.train_gradient(start[row], loss, row)[0]
            gains = ((trains[places + 1, neurons] - trains[places, neurons]) * prices[neurons]).sum(1)
            needed = float((prices * (now - trains[0])).sum() - loss(logits[row]) * (not target.lifted))
            shares = _best_shares(
                needed, *(each.cpu().double().numpy() for each in (gains, slopes[neurons], *ends))
            )
            if shares is not None:
                found = low + torch.from_numpy(shares).to(x).view(low.shape) * span
                if best.query(row, threat.project(found, x[row])):
                    break
    return best.x


def _best_shares(
    needed: float, gains: np.ndarray, slopes: np.ndarray, *ends: np.ndarray
) -> np.ndarray | None:
    """The shares that gain most, if that is the `needed` or more.

    A switch gives its gain where its current, slopes·shares, is `above` or more, and else that is `below` or less.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp  # It takes a while to import.

    (below, above, least, most), entries = ends, slopes.shape[1]
    objective = np.r_[np.zeros(entries), gains]
    if not np.isfinite(objective).all() or not gains.clip(0).sum() >= needed:
        return None
    constraints = [
        LinearConstraint(np.hstack([slopes, np.diag(least - above)]), least),
        LinearConstraint(np.hstack([slopes, np.diag(below - most)]), ub=below),
        LinearConstraint(objective, needed),
    ]
    # Limits on nodes and not on time, so that a run repeats.
    found = milp(
        -objective,
        constraints=constraints,
        integrality=np.arange(len(objective)) >= entries,
        bounds=Bounds(0, 1),
        options={"node_limit": MOST_NODES, "mip_rel_gap": GAP},
    )
    return None if found.x is None else np.asarray(found.x[:entries])
