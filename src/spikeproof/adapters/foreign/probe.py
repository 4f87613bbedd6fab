"""Finding out, from three clean samples, where a model spikes and what blocks its gradient."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from spikeproof.adapters.foreign.backward.surrogates import DEFAULT_GRADIENT, Rewiring, noting_live
from spikeproof.adapters.foreign.calling.axes import FEWER, MORE, find_sample_axis
from spikeproof.adapters.foreign.calling.driver import Driver
from spikeproof.adapters.foreign.calling.stepping import state_parameters
from spikeproof.adapters.foreign.detection import named, time_loop
from spikeproof.adapters.foreign.detection.layers import SpikeMap, map_spikes
from spikeproof.adapters.foreign.detection.thresholds import two_valued
from spikeproof.adapters.foreign.intercept import Key, interception_fault
from spikeproof.adapters.foreign.libraries import is_spikingjelly
from spikeproof.adapters.foreign.passes import Passes
from spikeproof.adapters.state import FreshState
from spikeproof.errors import InputError
from spikeproof.nn.gradients import GradientRun, SpikingLayer

Result = TypeVar("Result")
Draw = Callable[[], AbstractContextManager]


@dataclass(frozen=True)
class Probe:
    passes: Passes
    spike_map: SpikeMap
    carried: list[str]  # State that changes the next call's outputs, and that nothing in the model resets.
    takes_gradient: bool  # Whether the model's backward pass runs without straight-through gradients.
    passes_through: bool  # Whether it runs with them.
    opens_cuts: bool  # Whether they must pass `detach` and `no_grad` too.
    notes: list[str]


def probe(driver: Driver, state: FreshState, x: Tensor, same_draw: Draw) -> Probe:
    """`x` holds clean inputs. Within `same_draw()`, the model's random numbers are always the same."""
    passes = Passes(driver, state)
    bench = _Bench(passes, x, same_draw)
    changing = state.without_reset()
    carried = changing if changing and bench.fault(bench.after_another_call, gradient=False) else []
    gradient = not bench.fault(passes.untouched)
    passes = _with_neurons_exposed(bench, passes, gradient)
    passes = replace(passes, named_steps=named.find_named(driver.model, driver.options.spike))
    spike_map, notes = _find_spikes(bench, passes, gradient)
    through, cuts = _widest_reach(bench, passes, spike_map)
    spike_map = spike_map.narrowed(through.live)
    plain = _reach(bench, passes, spike_map, through=False, cuts=False)
    if through.fault:
        notes.append(f"Straight-through gradients cannot be used: {through.fault}.")
    if plain.fault:
        notes.append(f"The model's own backward pass cannot be used: {plain.fault}.")
    return Probe(passes, spike_map, carried, not plain.fault, not through.fault, cuts, notes)


class _Bench:
    """Runs the samples in some way, and compares the outputs with those of the model as deployed."""

    def __init__(self, passes: Passes, x: Tensor, same_draw: Draw) -> None:
        self._passes, self._same_draw, self._x = passes, same_draw, x[torch.arange(MORE) % len(x)]
        self._deployed = self.run(passes.untouched, False)
        # A model with a generator of its own never repeats itself, so there is nothing to compare.
        self._repeats = torch.equal(self._deployed, self.run(passes.untouched, False))

    def run(self, forward: Callable[[Tensor], Result], gradient: bool, samples: int = MORE) -> Result:
        with self._same_draw(), torch.set_grad_enabled(gradient):
            return forward(self._x[:samples].detach().clone().requires_grad_(gradient))

    def fault(self, forward: Callable[[Tensor], Tensor], gradient: bool = True) -> str | None:
        """Why `forward` does not give the model's outputs. PyTorch's kernels round otherwise with gradients."""
        try:
            outputs = self.run(forward, gradient).detach().float()
        except Exception as error:  # Whatever the user's code raises when it is run in another way.
            return f"{type(error).__name__}: {str(error).strip()[-200:].rstrip('.')}"
        same = not self._repeats or torch.allclose(
            outputs, self._deployed.float(), 1e-3, 1e-4, equal_nan=True
        )
        return None if same else "asking for a gradient changes its outputs"

    def after_another_call(self, x: Tensor) -> Tensor:
        """The outputs with nothing but the model's own reset methods between two calls."""
        with self._passes.state.one_pass():
            self._passes.driver.outputs(x.roll(1, 0).flip(-1))
            self._passes.state.reset()
            return self.run(self._passes.driver.outputs, False)


def _with_neurons_exposed(bench: _Bench, passes: Passes, gradient: bool) -> Passes:
    """Expose SpikingJelly's neurons, except for any class that would then compute something else."""
    neurons = list(filter(is_spikingjelly, passes.driver.model.modules()))

    def exposing(*kinds: type) -> Passes:
        return replace(passes, exposed_neurons=[neuron for neuron in neurons if type(neuron) in kinds])

    def harmless(*kinds: type) -> bool:
        return not bench.fault(partial(exposing(*kinds).rewired, rewiring=Rewiring(SpikeMap())), gradient)

    kinds = {type(neuron) for neuron in neurons}
    return exposing(*(kinds if not kinds or harmless(*kinds) else filter(harmless, kinds)))


def _find_spikes(bench: _Bench, passes: Passes, gradient: bool) -> tuple[SpikeMap, list[str]]:
    """Where the search fails, the audit goes on with the model's own gradient, but cannot vouch for it."""
    model, options = passes.driver.model, passes.driver.options
    if fault := interception_fault():
        return SpikeMap.blind("every spike", fault), []
    try:
        surveyed = partial(passes.surveyed, guesses={})
        fewer, more = (bench.run(surveyed, gradient, samples) for samples in (FEWER, MORE))
    except InputError:
        raise
    except Exception as error:
        return SpikeMap.blind(type(error).__name__, f"looking for spikes failed: {error}"), []
    time_loop.check_time_axis(model, fewer, more, options)
    spike_map = map_spikes(
        model,
        fewer,
        more,
        partial(
            find_sample_axis, fixed_batch=passes.driver.fixed_batch, samples_lead=options.layout == "N*T"
        ),
    )
    if (passes.state.needs_reset or state_parameters(model)) and not more.neuron_calls:
        time_loop.check_time_loop(spike_map, options)
    named.check_found(options.spike, {each.node.place for each in more.activations if each.step})
    smooth = {
        name: None
        for name, calls in more.neuron_calls.items()
        if not all(two_valued(output, or_constant=True) for _, output in calls)
        and name not in {layer.module for layer in spike_map.layers}
    }
    bare = {
        each.layer.module or "the model": None for each in spike_map.spikes.values() if not each.own_gradient
    }
    return spike_map, [
        *_listing("These neurons put out other values than spikes, and are scored so:", smooth),
        *_listing(
            f"Spikes with no gradient of their own get {DEFAULT_GRADIENT.name} where an attack names none:",
            bare,
        ),
    ]


def _listing(text: str, names: Collection[str]) -> Iterator[str]:
    if names:
        yield f"{text} {', '.join(list(names)[:6])}{', ...' if len(names) > 6 else '.'}"


class _Reach(NamedTuple):
    """How far a gradient gets from the outputs."""

    live: set[Key]
    to_input: bool
    fault: str | None


def _reach(bench: _Bench, passes: Passes, spike_map: SpikeMap, through: bool, cuts: bool) -> _Reach:
    live, gradients = set[Key](), list[Tensor | None]()

    def backpropagate(x: Tensor) -> Tensor:
        outputs = passes.rewired(
            x, Rewiring(spike_map, GradientRun(DEFAULT_GRADIENT), through, cuts, on_spikes=noting_live(live))
        )
        if outputs.requires_grad:
            gradients.extend(torch.autograd.grad(outputs.sum(), x, allow_unused=True))
        return outputs

    fault = bench.fault(backpropagate)
    return _Reach(set() if fault else live, any(each is not None for each in gradients), fault)


def _widest_reach(bench: _Bench, passes: Passes, spike_map: SpikeMap) -> tuple[_Reach, bool]:
    """The reach of straight-through gradients, and whether they pass cuts for it.

    A neuron detaches its reset on purpose, so a spiking model's cuts are opened only if they block the gradient.
    """
    spiking = spike_map.layers or any(
        isinstance(part, SpikingLayer) for part in passes.driver.model.modules()
    )
    closed = _reach(bench, passes, spike_map, through=True, cuts=False)
    if spiking and not closed.fault and closed.to_input and not spike_map.cut_off(closed.live):
        return closed, False
    opened = _reach(bench, passes, spike_map, through=True, cuts=True)
    return (closed, False) if opened.fault else (opened, True)
