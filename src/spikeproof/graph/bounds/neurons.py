"""Bounds on a neuron's spikes and membrane, from bounds on what each step adds to the membrane.

There are three arguments, and a neuron gets all that hold for it:

- An interval on the membrane holds for any neuron. It loses track of the reset, so it widens with time.
- More current at every step never gives fewer spikes so far. So two plain runs bound the counts.
- After a soft reset, the counts depend only on the *free* membrane, which is the one that is never reset.
  That is linear in the input, so it can be bounded from the counts of the layer before.
"""

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from spikeproof.graph.bounds.arithmetic import Arithmetic
from spikeproof.graph.bounds.interval import Interval, earlier, repeated
from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.membranes import everywhere
from spikeproof.nn.step import (
    HIGHEST,
    LOWEST,
    Firing,
    Neuron,
    Number,
    after_reset,
    charged,
    heaviside,
    spike_train,
    spikes_of,
)

# The most roundings that a term passes through in one step, in whichever way a library writes the equations.
ROUNDINGS, PLAIN_ROUNDINGS = 24, 8


def require_covered(neuron: Neuron) -> None:
    if not everywhere((neuron.leak >= 0) & (neuron.leak <= 1)):
        raise NotUnderstood("has a leak factor that is not between 0 and 1")
    if neuron.most_spikes and not neuron.hard_reset and not everywhere(neuron.reset >= 0):
        raise NotUnderstood("has a reset that raises the membrane")
    beyond = not neuron.hard_reset and not everywhere(neuron.reset <= neuron.threshold)
    if neuron.most_spikes > 1 and (beyond or not everywhere(neuron.threshold > 0)):
        raise NotUnderstood(
            "fires several spikes a step, with a threshold below 0 or below what it subtracts"
        )


def counts_spikes(neuron: Neuron) -> bool:
    """Whether the neuron loses no charge, so that its counts follow from the charge so far."""
    return _subtracts(neuron) and everywhere(neuron.leak == 1)


def counts_rise(neuron: Neuron) -> bool:
    """Whether more current at every step never gives fewer spikes so far.

    A run that is d spikes ahead has a membrane that is at most d resets lower, so it can at most be drawn level.
    Truncation and saturation keep that so, since they keep two membranes in order and no further apart.
    """
    at_once = neuron.hard_reset and neuron.timing == "at once" and neuron.most_spikes == 1
    return _subtracts(neuron._replace(integer=False)) or (
        at_once and everywhere(neuron.reset <= neuron.threshold)
    )


def may_saturate(neuron: Neuron) -> bool:
    """Whether the bounds hold both with saturation and without it.

    They do wherever 16 bits could serve. So a run and its NIR file, which cannot say how wide a membrane is,
    have one certificate.
    """
    fits = neuron.integer and neuron.most_spikes > 0 and everywhere(neuron.threshold <= HIGHEST // 2)
    return neuron.saturates or fits


def counts_may_saturate(neuron: Neuron, constant: bool) -> bool:
    """A constant current from 0 to θ keeps the membrane below 2θ, and any other fires always or never."""
    harmless = constant and neuron._replace(gain=1.0, integer=False, saturates=False).plain
    return may_saturate(neuron) and not (harmless and 0 <= neuron.initial < neuron.threshold <= HIGHEST // 2)


def with_own_rounding(added: Interval, neuron: Neuron, steps: int, arithmetic: Arithmetic) -> Interval:
    """The rounding of the membrane acts like a change of the current."""
    if not arithmetic.unit:
        return added
    added = added.per_step() if len(added.centre) == 1 else added
    sizes = repeated(added.per_step().size(), steps)
    # No membrane lies further from zero than the leaking sum of the currents' sizes, and these.
    levels = (
        neuron.initial,
        neuron.threshold,
        neuron.reset if neuron.reset_value is not None else 0.0,
        neuron.floor,
    )
    sizes = (
        sizes + earlier(leaking_sums(sizes, neuron.leak)) + sum(magnitude(n) for n in levels if n is not None)
    )
    slack = arithmetic.error(sizes, PLAIN_ROUNDINGS if neuron.plain else ROUNDINGS)

    def widened(x: Interval) -> Interval:
        radius = x.radius + (slack.cumsum(0) if x.cumulative else slack)
        return Interval(
            repeated(x.centre, steps), radius, x.cumulative, singles=x.singles and widened(x.singles)
        )

    return widened(added)


def leaking_sums(x: Tensor, leak: Number, initial: Number = 0.0) -> Tensor:
    """y[t] = λ·y[t−1] + x[t]."""
    if everywhere(leak == 1) and not (isinstance(leak, Tensor) and leak.requires_grad):
        return x.cumsum(0) + initial
    sums = [leak * initial + x[0]]
    for step in x[1:]:
        sums.append(leak * sums[-1] + step)
    return torch.stack(sums)


def free_membrane(added: Interval, neuron: Neuron, steps: int) -> Interval:
    """The membrane without reset, floor or limits. Its running sum is the leaking sum of the input's."""
    leak = neuron.leak
    if not added.cumulative:
        x = added.over(steps)
        return Interval(leaking_sums(x.centre, leak, neuron.initial), leaking_sums(x.radius, leak))
    x = added.running(steps)
    start = leaking_sums(x.centre.new_zeros(steps, 1, *x.centre.shape[2:]), leak, neuron.initial)
    centre, radius = leaking_sums(x.centre, leak), leaking_sums(x.radius, leak)
    singles = Interval(
        x.centre - (1 - leak) * earlier(centre) + start, x.radius + (1 - leak) * earlier(radius)
    )
    singles = singles.within(free_membrane(added.per_step(), neuron, steps))
    return Interval(centre + start.cumsum(0), radius, True, singles=singles)


def spike_bounds(
    added: Interval, neuron: Neuron, steps: int, fire: Firing = heaviside, counts_only: bool = False
) -> Interval:
    """With `counts_only`, a neuron that counts its spikes gets no bounds on its single steps."""
    span, counts = (0.0, float(neuron.most_spikes)), None
    if counts_spikes(neuron):
        charge = added.running(steps)
        lower, upper = (
            (end.round() if neuron.integer else end) + neuron.initial for end in (charge.lower, charge.upper)
        )
        counts = _counts_of_charge(lower, upper, neuron, fire, len(added.centre) == 1)
        if counts_only:
            return replace(counts, span=span)
    elif _subtracts(neuron) and neuron.floor is None and not neuron.integer:
        free = free_membrane(added, neuron, steps).per_step()
        counts = Interval.between(
            spike_counts(free.lower, neuron, fire), spike_counts(free.upper, neuron, fire), True
        )
    added = added.over(steps)
    if counts_rise(neuron) and (counts is None or (neuron.floor is not None and not neuron.integer)):
        counts = counts_of_two_runs(added, neuron, fire).within(counts)
    singles = replace(membrane_bounds(added, neuron, fire)[0], span=span)
    if counts is None:
        return singles
    return replace(counts.within(singles.running(steps)), span=span, singles=singles)


def counts_of_two_runs(added: Interval, neuron: Neuron, fire: Firing = heaviside) -> Interval:
    bare = neuron._replace(gain=1.0, drift=0.0, synapse=None)
    kinds = [bare._replace(saturates=limited) for limited in {False, may_saturate(neuron)}]
    fewest, most = (
        [spike_train(end, kind, fire).cumsum(0) for kind in kinds] for end in (added.lower, added.upper)
    )
    return Interval.between(reduce(torch.minimum, fewest), reduce(torch.maximum, most), True)


def spike_counts(free: Tensor, neuron: Neuron, fire: Firing = heaviside) -> Tensor:
    """The spikes N[t] up to each step, for the free membrane F[t]. Both are [T, ...]. Without a leak,

        N[t] = N[t−1] + (1 if F[t] − θ·N[t−1] ≥ θ else 0)

    Raising any F cannot lower any N. So the counts for the two ends of an interval bound all counts between
    them, and the reset costs nothing.
    """
    count = felt = torch.zeros_like(free[0])  # The past spikes, each as far as its reset has not leaked away.
    counts = []
    for so_far in free.unbind():
        spikes = _spikes(neuron, so_far - neuron.reset * felt, fire)
        felt = neuron.leak * felt + spikes if neuron.timing == "late" else neuron.leak * (felt + spikes)
        count = count + spikes
        counts.append(count)
    return torch.stack(counts)


def _counts_of_charge(lower: Tensor, upper: Tensor, neuron: Neuron, fire: Firing, constant: bool) -> Interval:
    """The counts of a neuron without a leak, whose free membrane lies between `lower` and `upper`.

    By step t a floor has lifted the membrane by some charge, the lower limit of an integer has added G[t] and
    the upper has taken L[t] away. So the neuron counts as a plain one does under F + G − L. Each grows only as
    far as the membrane would pass its limit, and is bounded from the ends of F and of the counts.
    """
    limited = counts_may_saturate(neuron, constant)
    if neuron.floor is None and not limited:
        return Interval.between(spike_counts(lower, neuron, fire), spike_counts(upper, neuron, fire), True)
    reset, counts = neuron.reset, []
    fewest = most = gained = lost = least_lift = most_lift = torch.zeros_like(lower[0])
    for least, greatest in zip(lower, upper, strict=True):
        if limited:
            gained, lost = (
                gained.maximum(LOWEST - (least - lost - reset * most)),
                lost.maximum(greatest + gained + most_lift - reset * fewest - HIGHEST),
            )
        fewest = fewest + _spikes(neuron, least - lost + least_lift - reset * fewest, fire)
        most = most + _spikes(neuron, greatest + gained + most_lift - reset * most, fire)
        if neuron.floor is not None:
            least_lift = least_lift.maximum(neuron.floor - (greatest + gained - reset * fewest))
            most_lift = most_lift.maximum(neuron.floor - (least - lost - reset * most))
        counts.append(torch.stack([fewest, most]))
    fewest, most = torch.stack(counts).unbind(1)
    return Interval.between(fewest, most, True)


def membrane_bounds(added: Interval, neuron: Neuron, fire: Firing = heaviside) -> tuple[Interval, Interval]:
    """The spikes and the membrane of any neuron at each step.

    Where the membrane's interval spans a threshold, the parts that fire differently go their own ways and are
    joined again, which is what makes these bounds loose.
    """
    theta, unlimited, limited = neuron.threshold, neuron._replace(saturates=False), may_saturate(neuron)
    lower, upper, history = added.lower, added.upper, []
    # One row for each part: what it carries over at the least and at the most, and its spikes.
    lows = highs = torch.zeros_like(lower[:1]) + neuron.initial
    parts = torch.zeros_like(lows)
    for least, greatest in zip(lower.unbind(), upper.unbind(), strict=True):
        highest_bar = lowest_bar = theta
        if neuron.timing == "withheld":
            highest_bar, lowest_bar = (
                theta * (1 + (highs.amax(0) > theta)),
                theta * (1 + (lows.amin(0) > theta)),
            )
        lows, highs = charged(unlimited, lows, least), charged(unlimited, highs, greatest)
        if limited:
            lows, highs = lows.clamp(max=HIGHEST), highs.clamp(min=LOWEST)
        if neuron.timing == "late":
            lows, highs = after_reset(neuron, lows, parts), after_reset(neuron, highs, parts)
        low, high = lows.amin(0), highs.amax(0)
        fewest = spikes_of(neuron, low, low - highest_bar, fire)
        most = spikes_of(neuron, high, high - lowest_bar, fire)
        history.append((fewest, most, low, high))
        fewest, most = fewest.detach(), most.detach()
        between = [(fewest + 1).minimum(most), (most - 1).maximum(fewest)] if neuron.most_spikes > 1 else []
        parts = torch.stack([fewest, most, *between])
        lows = torch.where(parts > fewest, parts * lowest_bar, low)
        highs = torch.where(parts < most, (parts + 1) * highest_bar, high)
        if neuron.timing != "late":
            lows, highs = after_reset(neuron, lows, parts), after_reset(neuron, highs, parts)
        if neuron.floor is not None:
            lows, highs = lows.clamp(min=neuron.floor), highs.clamp(min=neuron.floor)
    fewest, most, low, high = map(torch.stack, zip(*history, strict=True))
    return Interval.between(fewest, most), Interval.between(low, high)


def _spikes(neuron: Neuron, membrane: Tensor, fire: Firing) -> Tensor:
    return spikes_of(neuron, membrane, membrane - neuron.threshold, fire)


def _subtracts(neuron: Neuron) -> bool:
    late_floor = neuron.timing == "late" and (neuron.floor is not None or neuron.integer)
    return neuron.most_spikes > 0 and not (neuron.hard_reset or neuron.timing == "withheld" or late_floor)


def magnitude(number: Number) -> Number:
    return number.abs() if isinstance(number, Tensor) else abs(number)
