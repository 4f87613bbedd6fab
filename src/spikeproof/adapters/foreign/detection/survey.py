"""Watching one forward pass for steps, and for how each of them comes about."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from spikeproof.adapters.foreign.detection import thresholds
from spikeproof.adapters.foreign.detection.detach_idiom import SUMS, Idioms
from spikeproof.adapters.foreign.detection.flats import Activation, Guesses, Kind, with_staircases
from spikeproof.adapters.foreign.detection.lineage import FIRST_ONLY, WEIGHTED, Lineage, TensorOrigin, merge
from spikeproof.adapters.foreign.detection.tape import Tape, TapeNode
from spikeproof.adapters.foreign.detection.thresholds import Threshold, two_valued
from spikeproof.adapters.foreign.intercept import Call, Key, Watcher, items_in, tensors_in, unwatched
from spikeproof.adapters.foreign.libraries import current_of, is_neuron
from spikeproof.adapters.squashing import SQUASHING
from spikeproof.nn.gradients import SpikingLayer

SAMPLING = {"bernoulli", "poisson"}
FEWEST_VALUES = 8  # A smaller tensor may have two values by chance.


@dataclass(frozen=True)
class Survey:
    activations: list[Activation]
    neuron_calls: dict[
        str, list[tuple[Tensor, Tensor]]
    ]  # The input and output of each library neuron's calls.
    without_gradient: set[Hashable]  # The Functions whose backward pass gives nothing.


def survey(model: nn.Module, x: Tensor, forward: Callable[[Tensor], Tensor], guesses: Guesses) -> Survey:
    """Watch `forward(x)`, which runs `model`."""
    watcher = _Surveyor(model, x)
    with watcher.following_modules(), watcher.watching():
        outputs = forward(x)
    watcher.close(outputs)
    return Survey(
        with_staircases(watcher.tape, watcher.activations, guesses),
        watcher.neuron_calls,
        {site for site, passes in watcher.passes_gradient.items() if not passes},
    )


class _Surveyor(Watcher):
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self.neuron_calls: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self.passes_gradient: dict[Hashable, bool] = {}
        self.tape, self._model, self._lineage, self._idioms = Tape(x), model, Lineage(model, x), Idioms()
        self._modules = [""]
        self._saturated = (
            0  # Squashings that came out binary. In the outputs, the check on logits sees to those.
        )
        self._guesses: dict[Hashable, Threshold | None] = {}

    def close(self, outputs: Tensor) -> None:
        """Settle which activations the outputs need, and which of them end in a detach idiom."""
        self._meet(outputs, None)
        self.tape.close(outputs)
        origin, ends = self._lineage.of(outputs), self._idioms.ends()
        used = (self._lineage.consumed | (origin.carries & ~self._saturated)) & origin.ancestors
        for number, found in enumerate(self.activations):
            found.used = bool(used >> number & 1)
            if number in ends and isinstance(found.step, Threshold):
                found.end, scale = ends[number]
                found.step = replace(found.step, height=found.step.height * scale)
            elif number in ends:
                found.used = True

    def on_operation(self, call: Call) -> Any:
        name, operands, ours = call.name, tensors_in(call.operands), call.ours
        for operand in operands:
            self._meet(operand, call.site)
            if name.startswith(WEIGHTED) and not ours:
                self._inspect_input(operand)
        origin = self._lineage.follow(name, operands, self._modules[-1])
        key = (None, 0) if ours else self.key(call.site)
        template = self.tape.template(call, operands[:1] if name in FIRST_ONLY else operands)
        if name in thresholds.COMPARISONS and origin.varies and not ours:
            return self._compare(call, template, key, origin)
        smooth = origin.analog and not ours and not any(map(self._is_binary, operands))
        result = call.run()
        if name in ("tensor", "as_tensor", "asarray") and not operands:
            return result  # Perhaps the input, back from NumPy.
        results = operands[:1] if name in ("setitem", "set") else tensors_in(result)
        origin = origin._replace(analog=False) if name in SAMPLING else origin
        self._record(results, origin, call, template, key)
        for tensor in results:
            if call.in_place and tensor._base is not None:
                self._lineage.set(tensor._base, merge([origin, self._lineage.of(tensor._base)]))
            sum_key = key if name in SUMS and not ours else None
            if (regained := self._idioms.follow(name, operands, tensor, origin.analog, sum_key)) is not None:
                self._lineage.set(tensor, origin._replace(analog=False, carries=1 << regained))
            elif smooth and name not in {"relu", *SAMPLING}:
                binary = self._inspect(tensor, origin, call.place)
                self._saturated |= self._lineage.of(tensor).carries if binary and name in SQUASHING else 0
        return result

    def on_function(self, call: Call) -> Any:
        key, operands = self.key(call.site), tensors_in(call.args)
        for operand in operands:
            self._meet(operand, call.site)
        origin, template = merge(map(self._lineage.of, operands)), self.tape.template(call, operands)
        before = tree_map(lambda arg: arg.detach().clone() if isinstance(arg, Tensor) else arg, call.args)
        result = call.run()
        self._record(tensors_in(result), origin, call, template, key)
        if not origin.varies or call.ours:
            return result
        if step := self._threshold_of(replace(call, args=before), result):
            self._add(result, origin, "function", key, step.distance(before), step, call.place)
        elif origin.analog and not any(map(self._is_binary, operands[:1])):
            for tensor in tensors_in(result):
                self._inspect(tensor, origin, call.place)
        return result

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(name: str, *_: object) -> None:
            self._modules.append(name)

        def leave(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            outputs = tensors_in(output)
            with unwatched():
                for position, tensor in enumerate(outputs):
                    self._meet(tensor, position)
                if (
                    outputs
                    and is_neuron(module)
                    and (current := current_of(module, args, kwargs)) is not None
                ):
                    self.neuron_calls.setdefault(name, []).append((current, outputs[0]))
                elif type(module).__module__.startswith("spikeproof.") or isinstance(module, SpikingLayer):
                    for spikes in filter(two_valued, outputs):
                        self._lineage.set(spikes, self._lineage.of(spikes)._replace(analog=False))
            self._modules.pop()

        with ExitStack() as undo:
            for name, module in _outside_neurons(self._model):
                undo.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                undo.enter_context(module.register_forward_hook(partial(leave, name), with_kwargs=True))
            yield

    def _record(
        self, results: list[Tensor], origin: TensorOrigin, call: Call, template: Call, key: Key
    ) -> None:
        parents = list(dict.fromkeys(items_in(template.operands, TapeNode)))
        weighted = call.name.startswith(WEIGHTED) and not call.is_function
        for position, tensor in enumerate(results):
            self._lineage.set(tensor, origin)
            if origin.varies or origin.random:
                node = self.tape.add(tensor, parents, origin, call.in_place)
                node.module, node.place, node.weighted = self._modules[-1], call.place, weighted
                if origin.varies and not (weighted or call.ours or call.name in SAMPLING):
                    node.call, node.key, node.position = template, key, position

    def _threshold_of(self, call: Call, result: Any) -> Threshold | None:
        site, named = call.site, isinstance(call.source, str)
        find = thresholds.named_threshold if named else thresholds.find_threshold
        found = find(call.function, call.args, result, self._guesses.get(site))
        self._guesses[site] = found or self._guesses.get(site)
        if not (named or self.passes_gradient.get(site)) and (
            positions := thresholds.shaped_like(call.args, result)
        ):
            self.passes_gradient[site] = thresholds.has_surrogate(
                call.function, call.args, positions[0], found
            )
        return found

    def _compare(self, call: Call, template: Call, key: Key, origin: TensorOrigin) -> Any:
        step, operands = thresholds.comparison_threshold(call.name), tensors_in(call.operands)
        distance = step.distance(tree_map(_as_float, call.operands))
        sampled = any(each.random and not each.varies for each in map(self._lineage.of, operands))
        kind: Kind = "comparison" if origin.analog and origin.weights and not sampled else "encoder"
        if kind == "comparison" and any("Sigmoid" in type(each.grad_fn).__name__ for each in operands):
            kind = "opaque"  # Any slope put after the sigmoid would vanish where that does.
        self._record([result := call.run()], origin, call, template, key)
        self._add(result, origin, kind, key, distance, step, call.place)
        return result

    def _meet(self, tensor: Tensor, site: Hashable) -> None:
        """Take in a tensor that no watched call has made, such as one from TorchScript or NumPy."""
        if not self._lineage.knows(tensor):
            self._lineage.set(tensor, origin := self._lineage.of(tensor))
            if origin.varies:
                node = self.tape.add_unseen(tensor, origin, self._modules[-1], site)
                if origin.weights:
                    self._inspect(tensor, origin, node.place)

    def _inspect(self, tensor: Tensor, origin: TensorOrigin, place: str) -> bool:
        """Enter a tensor that has become binary, or whole numbers, in a way that we have not seen."""
        # Before any weights, a slice of event counts or a rounded image may well have two values.
        suspect = origin.weights or not tensor.requires_grad
        whole = origin.weights and not (tensor.is_floating_point() or tensor.is_complex())
        if not (whole or (suspect and tensor.numel() >= FEWEST_VALUES and two_valued(tensor))):
            return False
        self._add(tensor, origin, "opaque", self.key((self._modules[-1], place)), tensor, None, place)
        return True

    def _inspect_input(self, tensor: Tensor) -> None:
        """Catch spikes that reach weights after being written into a tensor's data, which no gradient follows."""
        origin = self._lineage.of(tensor)
        if origin.analog and origin.weights and not origin.carries and torch.equal(tensor, tensor.sign()):
            self._inspect(tensor, origin, "the input of its weights")

    def _is_binary(self, tensor: Tensor) -> bool:
        origin = self._lineage.of(tensor)
        return origin.varies and (not origin.analog or two_valued(tensor))

    def _add(
        self,
        result: Tensor,
        origin: TensorOrigin,
        kind: Kind,
        key: Key,
        values: Tensor,
        step: Any,
        place: str,
    ) -> None:
        number, node = len(self.activations), self.tape.of(result) or self.tape.add(result, [], origin)
        node.analog, node.module, node.place, node.weights = False, self._modules[-1], place, origin.weights
        self.activations.append(Activation(kind, key, node, values.detach(), step))
        ancestors = origin.ancestors | 1 << number
        carries = 1 << number | (0 if origin.analog else origin.carries)
        self._lineage.set(result, origin._replace(analog=False, carries=carries, ancestors=ancestors))
        if kind != "function":
            self._idioms.start(result, number)


def _outside_neurons(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """A neuron's surrogate is often one module that all neurons share, so its name would say nothing."""
    inner = {part for module in model.modules() if is_neuron(module) for part in module.children()}
    return [
        (name, module)
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
        and ".surrogate_function" not in f".{name}"
        and (is_neuron(module) or module not in inner)
    ]


def _as_float(operand: Any) -> Any:
    return operand.float() if isinstance(operand, Tensor) and not operand.is_floating_point() else operand
