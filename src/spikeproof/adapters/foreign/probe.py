"""Finding out, from three clean samples, how a model is laid out, where it spikes and what blocks its gradient."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from spikeproof.adapters.foreign.backward.surrogates import DEFAULT_GRADIENT, Rewiring
from spikeproof.adapters.foreign.calling.axes import FEWER, MORE
from spikeproof.adapters.foreign.calling.stepping import state_parameters
from spikeproof.adapters.foreign.detection import named as naming
from spikeproof.adapters.foreign.detection import time_loop as misuse
from spikeproof.adapters.foreign.detection.activations import Survey
from spikeproof.adapters.foreign.detection.layers import Layer, Plan, make_plan, scripted_comparisons
from spikeproof.adapters.foreign.intercept import Key, interception_fault
from spikeproof.adapters.foreign.libraries import hiding_spikes
from spikeproof.adapters.foreign.passes import Passes
from spikeproof.errors import InputError
from spikeproof.nn.gradients import GradientRun, SpikingLayer

Result = TypeVar("Result")


class Study:
    """same_draw: a block within which the model's random numbers are always the same."""

    def __init__(self, passes: Passes, x: Tensor, same_draw: Callable[[], AbstractContextManager]) -> None:
        self.notes: list[str] = []
        self._passes, self._same_draw, self._x = passes, same_draw, x[torch.arange(MORE) % len(x)]
        self._deployed = self._run(passes.untouched, self._x)
        # A model with a generator of its own never repeats itself, so there is nothing to compare.
        self._repeats = torch.equal(self._deployed, self._run(passes.untouched, self._x))
        changing = passes.state.without_reset()
        self.carried = (
            changing if changing and not self._works(self._after_another_call, gradient=False) else []
        )
        self.takes_gradient = self._works(passes.untouched)
        self._expose_neurons()
        self.plan = self._find_spikes()
        self.passes_through = self.opens_cuts = False
        self._trace_gradient()
        self.takes_gradient = self._works(
            partial(self._backpropagate, reached=set(), through=False, cuts=False)
        )
        if not self.takes_gradient:
            self.notes.append(f"The model's own backward pass cannot be used: {self._fault}.")

    def _note(self, text: str, names: Collection[str]) -> None:
        if names:
            self.notes.append(f"{text} {', '.join(list(names)[:6])}{', ...' if len(names) > 6 else '.'}")

    def _after_another_call(self, x: Tensor) -> Tensor:
        """With nothing but the model's own reset methods between the two calls."""
        with self._passes.state.one_pass():
            self._passes.driver.outputs(x.roll(1, 0).flip(-1))
            self._passes.state.reset()
            return self._run(self._passes.driver.outputs, x)

    def _expose_neurons(self) -> None:
        """Leave out any class of neurons that would compute something else."""
        neurons = hiding_spikes(self._passes.model)

        def harmless(*kinds: type) -> bool:
            self._passes.exposed_neurons = [neuron for neuron in neurons if type(neuron) in kinds]
            return self._works(lambda x: self._passes.rewired(x, Rewiring(Plan(), None)), self.takes_gradient)

        kinds = {type(neuron) for neuron in neurons}
        if kinds and not harmless(*kinds):
            harmless(*[kind for kind in kinds if harmless(kind)])

    def _check_time_axis(self, gradient: bool = False) -> tuple[Survey, Survey]:
        fewer, more = (self._run(self._passes.surveyed, x, gradient) for x in (self._x[:FEWER], self._x))
        misuse.check_time_axis(self._passes.model, fewer, more, self._passes.driver.options)
        return fewer, more

    def _find_spikes(self) -> Plan:
        model, names = self._passes.model, self._passes.driver.options.spike
        if fault := interception_fault():
            return Plan([Layer("", "every spike", (), 0, obstacle=fault)])
        self._passes.named_steps = naming.find_named(model, names)
        try:
            fewer, more = self._check_time_axis(self.takes_gradient)
        except InputError:
            raise
        except (
            Exception
        ) as error:  # The audit goes on with the model's own gradient, but cannot vouch for it.
            return Plan(
                [Layer("", type(error).__name__, (), 0, obstacle=f"looking for spikes failed: {error}")]
            )
        plan = make_plan(fewer, more, self._passes.driver.fixed_batch)
        if (self._passes.state.needs_reset or state_parameters(model)) and not more.neuron_calls:
            misuse.check_time_loop(plan, self._passes.driver.options)
        for name in set(names) - more.stepping_names:
            raise naming.unused_name(name)
        flat = [
            spike for (site, _), spike in plan.spikes.items() if spike.bare or site in plan.flat_functions
        ]
        bare = dict.fromkeys(spike.layer.module or "the model" for spike in flat)
        self._note(
            "These neurons put out other values than spikes, and are scored so:",
            misuse.smooth_neurons(more, plan),
        )
        self._note(
            f"Spikes with no gradient of their own get {DEFAULT_GRADIENT.name} where an attack names none:",
            bare,
        )
        plan.layers += scripted_comparisons(model)
        return plan

    def _trace_gradient(self) -> None:
        """Find the spikes that a gradient can reach, and whether it has to pass cuts to do so.

        A neuron detaches its reset on purpose, so a spiking model's cuts are opened only if they block it.
        """
        plan, live = self.plan, set[Key | None]()
        spiking = plan.layers or any(isinstance(part, SpikingLayer) for part in self._passes.model.modules())
        for cuts in (False, True):
            reached: set[Key | None] = set()
            if self._works(partial(self._backpropagate, reached=reached, through=True, cuts=cuts)):
                self.passes_through, self.opens_cuts, live = True, cuts, reached
                if spiking and None in live and not self._cut_off(live):
                    break
        if not self.passes_through:
            self.notes.append(f"Straight-through gradients cannot be used: {self._fault}.")
        for layer in self._cut_off(live):
            layer.obstacle = "no gradient gets to it"
        # A call that only serves a detached reset would cost time, and count twice in PDSG's statistics.
        busy = {spike.layer for key, spike in plan.spikes.items() if key in live}
        plan.spikes = {
            key: spike for key, spike in plan.spikes.items() if key in live or spike.layer not in busy
        }

    def _cut_off(self, live: set[Key | None]) -> list[Layer]:
        reached = {spike.layer for key, spike in self.plan.spikes.items() if key in live}
        return [
            layer for layer in self.plan.layers if layer.used and not layer.obstacle and layer not in reached
        ]

    def _backpropagate(self, x: Tensor, reached: set[Key | None], through: bool, cuts: bool) -> Tensor:
        """Adds to `reached` the spikes on the way from `x` to the outputs, and None for `x` itself."""
        rewiring = Rewiring(self.plan, GradientRun(DEFAULT_GRADIENT), through, cuts)
        rewiring.on_backward = reached.add
        outputs = self._passes.rewired(x, rewiring)
        if outputs.requires_grad and torch.autograd.grad(outputs.sum(), x, allow_unused=True)[0] is not None:
            reached.add(None)
        return outputs

    def _works(self, forward: Callable[[Tensor], Tensor], gradient: bool = True) -> bool:
        """Whether this way of running the model gives its outputs. PyTorch's kernels differ with gradients."""
        try:
            outputs = self._run(forward, self._x, gradient).detach().float()
        except Exception as error:  # Whatever the user's code raises when it is run in another way.
            self._fault = f"{type(error).__name__}: {str(error).strip()[-200:].rstrip('.')}"
            return False
        self._fault = "asking for a gradient changes its outputs"
        return not self._repeats or torch.allclose(
            outputs, self._deployed.float(), 1e-3, 1e-4, equal_nan=True
        )

    def _run(self, forward: Callable[[Tensor], Result], x: Tensor, gradient: bool = False) -> Result:
        with self._same_draw(), torch.set_grad_enabled(gradient):
            return forward(x.detach().clone().requires_grad_(gradient))
