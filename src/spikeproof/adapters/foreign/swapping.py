"""`spikeproof.nn.swap_gradient`: another backward pass for the spikes of a model that the user calls.

Nothing is assumed of how they call it: with a whole sequence or step by step, with state in the model or in the
arguments. So each kind of call is first rehearsed on copies of its arguments and of the state, and watched as the
audit watches a pass. The call itself then runs once, rewired.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from spikeproof.adapters.comparing import differ
from spikeproof.adapters.foreign.backward.membranes import Membranes
from spikeproof.adapters.foreign.backward.rates import Rates
from spikeproof.adapters.foreign.backward.surrogates import DEFAULT_GRADIENT, Rewiring, noting_live
from spikeproof.adapters.foreign.calling.axes import SampleAxis
from spikeproof.adapters.foreign.detection.layers import SpikeMap, map_spikes
from spikeproof.adapters.foreign.detection.survey import survey
from spikeproof.adapters.foreign.intercept import Key, interception_fault, tensors_in
from spikeproof.adapters.foreign.libraries import is_spikingjelly
from spikeproof.adapters.foreign.passes import opened
from spikeproof.adapters.state import has_known_code, on_copies, state_pattern
from spikeproof.errors import InputError
from spikeproof.nn.gradients import GradientRun, SpikeGradient, SpikingLayer, swapped_layers
from spikeproof.nn.random import fixed_draws


@contextmanager
def swap_gradient(model: nn.Module, gradient: str | SpikeGradient | GradientRun) -> Iterator[GradientRun]:
    """Change the backward pass of every spike in `model`, for calls of it or of its modules within the block.

    The spikes may be spikeproof's, a library's or hand-made. The forward pass stays the same, and a spike that
    cannot be swapped raises `InputError`. Given a `GradientRun`, the caller begins each pass; otherwise each call
    of `model` is one pass, and the statistics last as long as the block.
    """
    with swapped_layers(model, gradient) as run, ExitStack() as undo:
        calls = _Calls(model, run)
        undo.callback(calls.during.close)
        watched = [part for part in model.modules() if not all(map(has_known_code, part.modules()))]
        for part in watched:
            if not isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
                # A deep copy of the model would copy a bound method's object too, and stay swapped for good.
                undo.enter_context(
                    part.register_forward_pre_hook(lambda *a: calls.enter(*a), with_kwargs=True)
                )
                undo.enter_context(part.register_forward_hook(lambda *a: calls.leave(*a), always_call=True))
        yield run
        if watched and calls.in_vain:
            raise InputError(
                f"swap_gradient found no spike in {type(model).__name__}. Call the model within the block, and not "
                "compiled. A bare comparison counts as a spike only if it comes after weights."
            )


class _Calls:
    """Hooks that rewire the outermost call. They ignore the modules of a copy that was made within the block."""

    def __init__(self, model: nn.Module, run: GradientRun) -> None:
        self._run, self._parts = run, set(model.modules())
        self._known: dict[Hashable, _Rehearsed] = {}
        self._outermost: nn.Module | None = None
        self.in_vain = not any(isinstance(part, SpikingLayer) for part in self._parts)
        self.during = ExitStack()

    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        # Compiled code cannot be watched. spikeproof's own layers are swapped there all the same.
        if torch.compiler.is_compiling() or self._outermost is not None or module not in self._parts:
            return
        if not torch.is_grad_enabled():
            self.in_vain = False
            return
        self._outermost = module
        shapes = tuple(getattr(leaf, "shape", None) for leaf in tree_leaves((args, kwargs)))
        if (kind := (module, shapes, state_pattern(module))) not in self._known:
            self._known[kind] = _rehearse(_Rehearsal(module, args, kwargs), self._run.gradient)
        if (found := self._known[kind]).spike_map.layers:
            self.in_vain = False
            self.during.enter_context(found.rewired(module, self._run))

    def leave(self, module: nn.Module, *_: object) -> None:
        if module is self._outermost:
            self._outermost = None
            self.during.close()


@dataclass(frozen=True)
class _Rehearsal:
    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]

    def run(self, around: Callable[[Callable[[Tensor], Tensor], Tensor], Any], open_up: bool = True) -> Any:
        """`around(forward, x)` on copies. x is the first tensor given, and `forward` joins all that it returns."""
        args, kwargs = tree_map_only(Tensor, _copy_with_gradient, (self.args, self.kwargs))
        if not (given := tensors_in((args, kwargs))):
            raise InputError(f"swap_gradient needs {type(self.module).__name__} to be given a tensor.")

        def forward(_: Tensor) -> Tensor:
            tensors = [each.flatten().float() for each in tensors_in(self.module.forward(*args, **kwargs))]
            return torch.cat(tensors) if tensors else given[0].new_zeros(1)

        with (
            on_copies(self.module),
            fixed_draws(self.module, 0, device=given[0].device),
            swapped_layers(self.module, GradientRun(DEFAULT_GRADIENT)),
            _opened(self.module) if open_up else nullcontext(),
        ):
            return around(forward, given[0])

    def rewired(self, rewiring: Rewiring) -> Tensor:
        return self.run(rewiring.forward)


@dataclass
class _Rehearsed:
    spike_map: SpikeMap
    rates: Rates | None = None
    counts: dict[Hashable, int] = field(default_factory=dict)  # Of the calls at each place that spikes.

    @contextmanager
    def rewired(self, module: nn.Module, run: GradientRun) -> Iterator[None]:
        chosen = (
            self.rates.rewiring(run.gradient) if self.rates else nullcontext(Rewiring(self.spike_map, run))
        )
        with _opened(module), chosen as rewiring, rewiring.in_force():
            yield
        if any(rewiring.counts[site] > count for site, count in self.counts.items()):
            raise InputError(
                f"{type(module).__name__} spiked more often than in an earlier call like this one, and those spikes "
                "were not swapped. Begin a new swap_gradient block when its number of steps changes."
            )


def _rehearse(rehearsal: _Rehearsal, gradient: SpikeGradient) -> _Rehearsed:
    module, name = rehearsal.module, type(rehearsal.module).__name__
    if fault := interception_fault():
        raise InputError(f"{fault}.")
    seen = rehearsal.run(lambda forward, x: survey(module, x, forward, {}))
    spike_map = map_spikes(module, seen, seen, lambda _, values: SampleAxis() if values.ndim else None)
    for spike in spike_map.spikes.values():
        if any(len(shape) > len(spike.layer.shape) and shape[0] > 1 for shape in spike.step.shapes):
            spike_map.obstacles[spike.layer] = "its threshold is worked out inside it, for each sample"
    if spike_map.unreached:
        raise InputError(f"swap_gradient cannot reach these spikes: {'; '.join(spike_map.unreached[:5])}.")
    if not spike_map.layers:
        return _Rehearsed(spike_map)
    live, rewiring = _live(rehearsal, spike_map, gradient)
    counts = {site: rewiring.counts[site] for site, _ in spike_map.spikes}
    if live:
        spike_map = replace(
            spike_map.narrowed(live), obstacles={}
        )  # A cut in the graph is the user's own affair.
    if not gradient.rate_based:
        return _Rehearsed(spike_map, None, counts)
    if len(spike_map.spikes) < 2 * len(spike_map.layers):
        raise InputError(
            f"The spike gradient {gradient} needs all of a neuron's steps, and a call of {name} makes only one. Swap "
            "it on a module that holds the time loop, or use spikeproof.Adversary with loop='audit'."
        )
    rates = Rates(module, Membranes(spike_map, rehearsal.rewired))
    rates.require(gradient)
    return _Rehearsed(spike_map, rates, counts)


def _live(rehearsal: _Rehearsal, spike_map: SpikeMap, gradient: SpikeGradient) -> tuple[set[Key], Rewiring]:
    """Try the rewiring. Where the rule counts a layer's calls, also give those that a gradient passes."""
    live: set[Key] = set()

    def backpropagate(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        outputs = rewiring.forward(forward, x)
        if (
            (gradient.rate_based or gradient.rule.batch_dependent)
            and outputs.requires_grad
            and x.requires_grad
        ):
            torch.autograd.grad(outputs.sum(), x, allow_unused=True)
        return outputs.detach()

    rewiring = Rewiring(spike_map, GradientRun(DEFAULT_GRADIENT), on_spikes=noting_live(live))
    outputs = rehearsal.run(backpropagate)
    if any(map(is_spikingjelly, rehearsal.module.modules())) and differ(
        outputs, rehearsal.run(lambda forward, x: forward(x).detach(), open_up=False)
    ):
        raise InputError(
            f"swap_gradient would change the outputs of {type(rehearsal.module).__name__}, whose neurons compute "
            "something else in plain PyTorch. Use spikeproof.Adversary, or set their surrogate_function."
        )
    return live, rewiring


def _opened(module: nn.Module) -> AbstractContextManager[None]:
    return opened(module, list(filter(is_spikingjelly, module.modules())), {})


def _copy_with_gradient(tensor: Tensor) -> Tensor:
    # The second copy is no leaf, so the model may write to it.
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()
