"""Which samples of a family's network withstand every allowed input. No code of the audit takes part.

Where the inputs that differ to the network can be listed, all are run. Otherwise a mixed-integer program looks for
a witness, which counts only if the network itself gets it wrong.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor

from benchmarks.audit.families import CLASSES, Network

CHUNK, MOST_LISTED = 4096, 3_000_000
GRID = 4001  # Points at which a neuron's range is searched for the places where its spikes change.
# A witness keeps this far from every threshold, so that rounding cannot undo it.
CLEARANCE = 2e-5


@torch.no_grad()
def withstands(model: Network, x: Tensor, y: Tensor) -> Tensor:
    design = model.design
    listing = {"linf": _encodings, "l0": _changes, "shift": _retimings}[design.norm]

    def solve(x: Tensor, y: int) -> bool:
        if design.norm == "linf" and not design.encoder:
            return not any(_has_witness(model, x, y, rival) for rival in range(CLASSES) if rival != y)
        return all((model(inputs).argmax(1) == y).all() for inputs in listing(model, x))

    right = model(x).argmax(1) == y
    return torch.tensor([bool(ok) and solve(each, int(k)) for each, k, ok in zip(x, y, right, strict=True)])


def _product(sizes: list[int]) -> Iterator[Tensor]:
    """Every way to pick one of `sizes[i]` things for each i, in chunks [n, len(sizes)] and in mixed order."""
    assert math.prod(sizes) <= MOST_LISTED, f"{math.prod(sizes):,} inputs are too many to list."
    for numbers in torch.randperm(math.prod(sizes), generator=torch.Generator()).split(CHUNK):
        yield torch.from_numpy(np.stack(np.unravel_index(numbers.numpy(), sizes), 1))


def _encodings(model: Network, x: Tensor) -> Iterator[Tensor]:
    """One input for each combination of the spike trains that the entries can reach."""
    values = (x + model.design.eps * torch.linspace(-1, 1, GRID)[:, None]).clamp(0, 1)
    trains = model.encode(values)
    new = torch.cat([torch.ones(1, len(x), dtype=torch.bool), (trains.diff(dim=1) != 0).any(0)])
    choices = [values[new[:, entry], entry] for entry in range(len(x))]
    for picks in _product([len(each) for each in choices]):
        yield torch.stack([each[pick] for each, pick in zip(choices, picks.T, strict=True)], 1)


def _changes(model: Network, x: Tensor) -> Iterator[Tensor]:
    levels = model.design.most + 1
    for count in range(1, int(model.design.eps) + 1):
        places = torch.combinations(torch.arange(x.numel()), count).split(CHUNK)
        for entries, turns in product(places, product(range(1, levels), repeat=count)):
            changed = (x.flatten()[entries] + torch.tensor(turns)) % levels
            yield x.flatten().repeat(len(entries), 1).scatter(1, entries, changed).view(-1, *x.shape)


def _retimings(model: Network, x: Tensor) -> Iterator[Tensor]:
    (frames, channels), reach = x.nonzero().T, int(model.design.eps)
    first, last = (frames - reach).clamp_min(0), (frames + reach).clamp_max(len(x) - 1)
    for picks in _product((last - first + 1).tolist()):
        places = (first + picks) * x.shape[1] + channels
        moved = torch.zeros(len(picks), x.numel()).scatter_add(1, places, torch.ones(places.shape))
        yield moved.view(-1, *x.shape)


class _Program:
    """A quantity is a row of weights on the variables, with a constant at its end."""

    def __init__(self, low: np.ndarray, high: np.ndarray, room: int) -> None:
        self.low, self.high = (np.r_[end, np.full(room, fill), 1] for end, fill in ((low, 0), (high, 1)))
        self.variables, self.inputs, self.used, self.rows = np.eye(len(self.low)), len(low), len(low), []
        self.one = self.variables[-1]

    def extent(self, quantity: np.ndarray) -> tuple[float, float]:
        ends = np.stack([quantity * self.low, quantity * self.high])
        return ends.min(0).sum(), ends.max(0).sum()

    def reaches(self, quantity: np.ndarray, level: float) -> np.ndarray:
        """The quantity that is 1 where this one is at `level` or above, and else 0."""
        gap = quantity - level * self.one
        least, most = self.extent(gap)
        if least >= 0 or most < 0:
            return self.one * (least >= 0)
        fired, self.used = self.variables[self.used], self.used + 1
        self.rows.append(gap - CLEARANCE * fired - least * (self.one - fired))
        self.rows.append(most * fired - CLEARANCE * (self.one - fired) - gap)
        return fired

    def solve(self) -> np.ndarray | None:
        """Inputs at which no row is negative."""
        rows, kept = np.stack(self.rows), np.arange(self.used)
        found = milp(
            np.zeros(self.used),
            constraints=LinearConstraint(rows[:, kept], -rows[:, -1]),
            integrality=kept >= self.inputs,
            bounds=Bounds(self.low[kept], self.high[kept]),
        )
        assert found.status in (0, 2), found.message
        return None if found.x is None else found.x[: self.inputs]


def _has_witness(model: Network, x: Tensor, y: int, rival: int) -> bool:
    design, (low, high) = model.design, ((x + way * model.design.eps).clamp(0, 1) for way in (-1, 1))
    program = _Program(low.double().numpy(), high.double().numpy(), 3 * design.steps * sum(design.hidden))

    def currents(layer: int, inputs: np.ndarray) -> np.ndarray:
        weight, bias = (each.double().numpy() for each in model.layers[layer].parameters())
        return 2 * weight @ inputs + np.outer(2 * bias + 0.5, program.one)

    steady = currents(0, 2 * program.variables[: len(x)] - program.one)
    spikes = np.stack([_steady_train(model, program, current) for current in steady], 1)
    for layer in range(1, len(design.hidden)):
        spikes = _trains(model, program, currents(layer, spikes))
    last = currents(-1, spikes)[:, [rival, y]]
    theirs, ours = (last if design.readout == "membranes" else _trains(model, program, last)).sum(0)
    # A tie goes to the lower class.
    lead = CLEARANCE if design.readout == "membranes" else float(rival > y)
    program.rows.append(theirs - ours - lead * program.one)
    if program.extent(program.rows[-1])[1] < 0 or (found := program.solve()) is None:
        return False
    witness = torch.from_numpy(found).float().clamp(low, high)
    assert model(witness[None]).argmax() != y, "The network does not bear out the program's witness."
    return True


def _steady_train(model: Network, program: _Program, current: np.ndarray) -> np.ndarray:
    """[T, variables]: the spikes under a current that stays the same, which change at a few of its values."""

    def train(values: Tensor) -> Tensor:
        return model.neuron(values.expand(model.design.steps, -1))

    grid = torch.linspace(*program.extent(current), GRID)
    trains = train(grid)
    places = (trains.diff() != 0).any(0).nonzero()[:, 0]
    spikes, before = np.outer(trains[:, 0], program.one), program.one
    for place in places.tolist():
        fine = torch.linspace(grid[place], grid[place + 1], GRID)
        level = fine[(train(fine) != trains[:, [place]]).any(0).int().argmax()]
        above = program.reaches(current, float(level))
        program.rows.append(before - above)
        spikes, before = spikes + np.outer(trains[:, place + 1] - trains[:, place], above), above
    return spikes


def _trains(model: Network, program: _Program, currents: np.ndarray) -> np.ndarray:
    """[T, neurons, variables], from currents of that shape. Only a soft reset is linear in the spikes."""
    assert model.design.reset == "soft" or model.design.steps == 1
    carried, spikes = 0.0, []
    for current in currents:
        membranes = model.neuron.leak * carried + current
        spikes.append(np.stack([program.reaches(membrane, 1.0) for membrane in membranes]))
        carried = membranes - spikes[-1]
    return np.stack(spikes)
