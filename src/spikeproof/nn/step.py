"""The one description of a neuron, and one time step of it as a pure function.

    u[t] = λ·v[t−1] + gain·I[t] + drift
    s[t] = 1 where u[t] ≥ θ
    v[t] = u[t] − θ·s[t]       soft reset (STOD, Eq. 1)
    v[t] = u[t]·(1 − s[t])     hard reset

`LIF` and the graph loop over this step, and the fused kernels, the bounds and the export are tested against it.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from spikeproof.nn.rates import with_gradient_of

Number = Tensor | float
Firing = Callable[[Tensor], Tensor]
# The limits of a membrane that saturates, which has 16 bits.
LOWEST, HIGHEST = -(1 << 15), (1 << 15) - 1


class Neuron(NamedTuple):
    """All that decides a neuron's spikes. A number that differs by neuron broadcasts against one sample.

    The reset's `timing` is one of:
    - "at once": it follows the spike.
    - "late": it follows the next step's leak and input, as in snnTorch.
    - "withheld": at once, and a membrane that is still above θ must reach 2θ at the next step. That is what
      snnTorch's soft reset does with `reset_delay=False`.
    """

    leak: Number = 1.0
    threshold: Number = 1.0
    hard_reset: bool = False
    initial: Number = 0.0  # v before the first step
    gain: Number = 1.0
    drift: Number = 0.0
    reset_value: Number | None = None  # what a hard reset sets, or a soft one subtracts; by default 0, or θ
    timing: Literal["at once", "late", "withheld"] = "at once"
    strict: bool = False  # it fires above θ, and not on reaching it
    most_spikes: float = 1  # in a step, one for each θ that u holds. With 0 it only integrates
    floor: Number | None = None  # under v
    synapse: "Neuron | None" = None  # an `integrator` of the input, whose u[t] is this neuron's I[t]
    integer: bool = False  # λ·v is truncated, and what is added to it is rounded
    saturates: bool = False  # u stays between LOWEST and HIGHEST

    @property
    def reset(self) -> Number:
        """What a hard reset sets the membrane to, or what a soft one subtracts."""
        if self.reset_value is not None:
            return self.reset_value
        return 0.0 if self.hard_reset else self.threshold

    @property
    def plain(self) -> bool:
        """Whether it is a `LIF`: four numbers that all neurons share."""
        numbers = not any(isinstance(number, Tensor) for number in self)
        return numbers and self == Neuron(*self[:4])


def integrator(leak: Number = 1.0, gain: Number = 1.0, drift: Number = 0.0, initial: Number = 0.0) -> Neuron:
    """A neuron that never fires: a synapse, or a readout."""
    return Neuron(leak, initial=initial, gain=gain, drift=drift, most_spikes=0)


class NeuronState(NamedTuple):
    """What a step leaves for the next."""

    carried: Number  # v
    fired: Number = 0.0
    synapse: "NeuronState | None" = None


class NeuronStep(NamedTuple):
    """What happened in one step. `membrane` is u."""

    spikes: Tensor
    membrane: Tensor
    distance: Tensor
    threshold: Number
    state: NeuronState


def heaviside(distance: Tensor) -> Tensor:
    """1 where the membrane has reached the threshold, else 0."""
    return (distance >= 0).to(distance.dtype)


def neuron_step(
    neuron: Neuron,
    state: NeuronState | None,
    current: Tensor,
    *,
    fire: Firing = heaviside,
    detach_reset: bool = False,
    jitter: Tensor | None = None,
    adapt: Callable[[Tensor], Number] | None = None,
) -> NeuronStep:
    """Leak the membrane that the last step left, add the current, fire and reset. The first `state` is None.

    `fire` is `heaviside` with a surrogate gradient. `jitter` is noise on the membrane, and `adapt` gives a
    threshold that follows the new membrane.
    """
    carried, fired, synapse = state or NeuronState(neuron.initial)
    if neuron.synapse:
        _, current, _, _, synapse = neuron_step(neuron.synapse, synapse, current)
    membrane = charged(neuron, carried, driven(neuron, current), jitter)
    if adapt:
        neuron = neuron._replace(threshold=adapt(membrane))
    if neuron.timing == "late":
        membrane = after_reset(neuron, membrane, fired)
    distance = membrane - neuron.threshold
    if neuron.timing == "withheld":
        distance = distance - neuron.threshold * (carried > neuron.threshold)
    spikes = spikes_of(neuron, membrane, distance, fire)
    fired = spikes.detach() if detach_reset else spikes
    carried = (
        after_reset(neuron, membrane, fired) if neuron.most_spikes and neuron.timing != "late" else membrane
    )
    if neuron.floor is not None:
        carried = carried.maximum(beside(neuron.floor, carried))
    return NeuronStep(spikes, membrane, distance, neuron.threshold, NeuronState(carried, fired, synapse))


def driven(neuron: Neuron, current: Tensor) -> Tensor:
    """What a current adds to the membrane."""
    current = current if is_number(neuron.gain, 1) else neuron.gain * current
    return current if is_number(neuron.drift, 0) else current + neuron.drift


def charged(neuron: Neuron, carried: Number, added: Tensor, jitter: Tensor | None = None) -> Tensor:
    """u. It never falls when `carried` or `added` rises, and the gradient passes an integer's rounding."""
    leaked = neuron.leak * carried
    membrane = (leaked if jitter is None else leaked + jitter) + added
    if not neuron.integer:
        return membrane
    # Rounding what is added removes the error of a convolution by FFT.
    whole = beside(leaked, added).trunc() + added.round()
    whole = whole.clamp(LOWEST, HIGHEST) if neuron.saturates else whole
    return with_gradient_of(whole, membrane) if membrane.requires_grad else whole


def spikes_of(neuron: Neuron, membrane: Tensor, distance: Tensor, fire: Firing = heaviside) -> Tensor:
    """The spikes of one step, with the gradient that `fire` has at the nearest threshold."""
    if neuron.most_spikes == 0:
        return torch.zeros_like(membrane)
    if neuron.most_spikes > 1:
        spikes = (membrane / neuron.threshold).detach().floor().clamp(0, neuron.most_spikes)
        passed = (distance / neuron.threshold).detach().round().clamp(0, neuron.most_spikes - 1)
        distance = distance - passed * neuron.threshold
    elif neuron.strict:
        spikes = (distance > 0).to(distance.dtype)
    else:
        return fire(distance)
    return spikes if fire is heaviside else with_gradient_of(spikes, fire(distance))


def after_reset(neuron: Neuron, membrane: Tensor, spikes: Any) -> Tensor:
    if not neuron.hard_reset:
        return membrane - neuron.reset * spikes
    fired = spikes if neuron.most_spikes == 1 else with_gradient_of(spikes.clamp(max=1), spikes)
    kept = membrane * (1 - fired)
    return kept if is_number(neuron.reset, 0) else kept + neuron.reset * fired


def beside(number: Number, like: Tensor) -> Tensor:
    """In the type and on the device of `like`. Copying a plain number there would wait for a GPU."""
    return number.to(like) if isinstance(number, Tensor) else like.new_full((), number)


def is_number(value: Number | None, number: float) -> bool:
    """Whether `value` is that plain number. A tensor is not, since it may be learnt."""
    return not isinstance(value, Tensor) and value == number


def spike_train(currents: Tensor, neuron: Neuron, fire: Firing = heaviside) -> Tensor:
    """The spikes [T, ...] for currents [T, ...]."""
    state, spikes = None, []
    for current in currents.unbind():
        step = neuron_step(neuron, state, current, fire=fire)
        state = step.state
        spikes.append(step.spikes)
    return torch.stack(spikes)
