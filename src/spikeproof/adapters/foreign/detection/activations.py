"""Watching one forward pass for activations that are flat almost everywhere, and for how each comes about."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.detection import thresholds as steps
from spikeproof.adapters.foreign.detection.detach_idiom import SUMS, Idioms
from spikeproof.adapters.foreign.detection.flats import Activation, Guesses, with_staircases
from spikeproof.adapters.foreign.detection.lineage import FIRST_ONLY, WEIGHTED, Lineage, Origin, merge
from spikeproof.adapters.foreign.detection.staircases import flat_outputs
from spikeproof.adapters.foreign.detection.tape import Node, Tape
from spikeproof.adapters.foreign.detection.thresholds import Step, two_valued
from spikeproof.adapters.foreign.intercept import Call, Key, Watcher, items_in, mapped, tensors_in, unwatched
from spikeproof.adapters.foreign.libraries import current_of, is_neuron
from spikeproof.adapters.wrapped import SQUASHING
from spikeproof.nn.gradients import SpikingLayer

SAMPLING = {"bernoulli", "poisson"}
FEWEST_VALUES = 8
OUT_OF_SIGHT = "code outside PyTorch's Python interface"


class Survey(Watcher):
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self.neuron_calls: dict[str, list[tuple[Tensor, Tensor]]] = {}  # Input and output, by name.
        self.passes_gradient: dict[type | str, bool] = {}
        self._model, self._lineage, self._idioms, self._tape = model, Lineage(model, x), Idioms(), Tape()
        self._tape.add(x, [], True, 0)
        self._modules = [""]
        self._saturated = 0  # In the outputs, such values are the concern of the check on logits.
        self._guesses: dict[type | str, Step | None] = {}
        self._flat: dict[Hashable, list[bool]] = {}
        self._unseen: dict[Hashable, list[Node]] = {}  # Tensors from code out of sight, by where they appear.

    def observe(self, forward: Callable[[], Tensor], staircases: Guesses) -> None:
        with self._naming_modules(), self.watching():
            self.outputs = forward()
        self._meet(self.outputs, None)
        origin, ends = self._lineage.of(self.outputs), self._idioms.ends()
        used = (self._lineage.consumed | (origin.carries & ~self._saturated)) & origin.ancestors
        for number, activation in enumerate(self.activations):
            activation.used = bool(used >> number & 1)
            if number in ends and isinstance(step := activation.step, Step):
                activation.end, scale = ends[number]
                activation.step = replace(step, height=step.height * scale)
            elif number in ends:
                activation.used = True
        self._tape.close(self.outputs)
        self.stepping_names = {found.place for found in self.activations if found.kind == "function"}
        self.activations = with_staircases(self._tape, self.activations, staircases) + list(
            self._few_valued()
        )
        self.stepping_names |= {found.place for found in self.activations if found.kind == "staircase"}

    def on_operation(self, call: Call) -> Any:
        name, operands, ours = call.name, tensors_in(call.operands), call.ours
        for operand in operands:
            self._meet(operand, call.site)
            if name.startswith(WEIGHTED) and not ours:
                self._inspect_input(operand)
        origin = self._lineage.follow(name, operands, self._modules[-1])
        key = (None, 0) if ours else self.key(call.site)
        template = self._tape.template(call, operands[:1] if name in FIRST_ONLY else operands)
        if name in steps.COMPARISONS and not ours:
            return self._compare(call, template, key, origin)
        smooth = origin.analog and not ours and not any(map(self._is_binary, operands))
        result = call.run()
        if name in ("tensor", "as_tensor", "asarray") and not operands:
            return result  # Perhaps the input, back from NumPy.
        results = operands[:1] if name in ("setitem", "set") else tensors_in(result)
        origin = replace(origin, analog=False) if name in SAMPLING else origin
        for tensor in results:
            self._record(tensor, origin, call, template, key, len(results) == 1 and name not in SAMPLING)
            if call.in_place and tensor._base is not None:
                self._lineage.set(tensor._base, merge([origin, self._lineage.of(tensor._base)]))
            regained = self._idioms.follow(
                name, operands, tensor, origin.analog, key if name in SUMS else None
            )
            if regained is not None and not ours:
                self._lineage.set(tensor, replace(origin, analog=False, carries=1 << regained))
            elif smooth and name not in {"relu", *SAMPLING}:
                binary = self._inspect(tensor, origin, call.place)
                self._saturated |= self._lineage.of(tensor).carries if binary and name in SQUASHING else 0
        return result

    def on_function(self, call: Call) -> Any:
        key, operands = self.key(call.site), tensors_in(call.args)
        for operand in operands:
            self._meet(operand, call.site)
        origin, template = merge(map(self._lineage.of, operands)), self._tape.template(call, operands)
        before = mapped(lambda arg: arg.detach().clone() if isinstance(arg, Tensor) else arg, call.args)
        results = tensors_in(result := call.run())
        for tensor in results:
            self._record(tensor, origin, call, template, key, isinstance(result, Tensor))
        if not origin.varies or call.ours:
            return result
        if step := self._step_of(call.site, call.function, before, result):
            self._add(result, origin, "function", key, step.distance(before), step, call.place)
        elif origin.analog or origin.weights:
            flat = self._flat_outputs(template, key) or [False] * len(results)
            for tensor, is_flat in zip(results, flat, strict=True):
                if is_flat and (origin.weights or not tensor.requires_grad):
                    self._add(
                        tensor, origin, "opaque", self.key((call.site, "flat")), tensor, None, call.place
                    )
                elif origin.analog and not any(map(self._is_binary, operands[:1])):
                    self._inspect(tensor, origin, call.place)
        return result

    def _record(
        self, tensor: Tensor, origin: Origin, call: Call, template: Call, key: Key, alone: bool
    ) -> None:
        """alone: whether the call has no other result, and draws no random numbers."""
        self._lineage.set(tensor, origin)
        if not (origin.varies or origin.random):
            return
        parents = list(dict.fromkeys(items_in(template.operands, Node)))
        weighted = call.name.startswith(WEIGHTED) and not isinstance(call.source, type | str)
        node = self._tape.add(tensor, parents, origin.analog, origin.weights, weighted=weighted)
        if alone and origin.varies and not (weighted or call.ours):
            node.call, node.key, node.module, node.place = template, key, self._modules[-1], call.place
            node.with_gradient = torch.is_grad_enabled()
        if call.in_place:
            self._tape.note_write(node)

    def _flat_outputs(self, template: Call, key: Key) -> list[bool]:
        """Tested on other values than the samples', on which a neuron may be silent."""
        inputs = [node for node in items_in(template.args, Node) if node.value.is_floating_point()]

        def function(*values: Tensor) -> Any:
            given = dict(zip(inputs, values, strict=True))
            return template.function(
                *mapped(
                    lambda arg: given.get(arg, arg.value) if isinstance(arg, Node) else arg, template.args
                )
            )

        if inputs and (site := (self._modules[-1], key[0])) not in self._flat:
            self._flat[site] = flat_outputs(function, [node.value for node in inputs])
        return self._flat[self._modules[-1], key[0]] if inputs else []

    def _few_valued(self) -> Iterator[Activation]:
        """Code out of sight cannot be tested. It is doubted if it gives very few values, or only ever one."""
        listed = {activation.node for activation in self.activations if activation.used}
        for site, nodes in self._unseen.items():
            values = torch.cat([node.value.detach().flatten().float() for node in nodes])
            few = len(values.unique()) * FEWEST_VALUES <= min(len(values), 32 * FEWEST_VALUES)
            if few and any(node.users for node in nodes) and not listed.intersection(nodes):
                first = nodes[0]
                yield Activation(
                    "opaque",
                    (site, 0),
                    first.value,
                    None,
                    first.module,
                    OUT_OF_SIGHT,
                    first.weights,
                    used=True,
                )

    def _step_of(self, site: Any, function: Callable, args: tuple, result: Any) -> Step | None:
        guess = self._guesses.get(site)
        if isinstance(site, str):
            step = steps.named_step(function, args, result, guess)
        else:
            step = steps.find_step(function, args, result, guess)
            if (positions := steps.shaped_like(args, result)) and not self.passes_gradient.get(site):
                self.passes_gradient[site] = steps.passes_gradient(function, args, positions[0])
        self._guesses[site] = step or guess
        return step

    def _compare(self, call: Call, template: Call, key: Key, origin: Origin) -> Any:
        if not origin.varies:
            self._record(result := call.run(), origin, call, template, key, True)
            return result
        step, operands = steps.comparison_step(call.name), tensors_in(call.operands)
        distance = step.distance(tuple(_as_float(operand) for operand in call.operands))
        sampled = any(each.random and not each.varies for each in map(self._lineage.of, operands))
        kind: Any = "comparison" if origin.analog and origin.weights and not sampled else "encoder"
        if kind == "comparison" and any("Sigmoid" in type(each.grad_fn).__name__ for each in operands):
            kind = "opaque"  # Any slope put after the sigmoid would vanish where that does.
        self._record(result := call.run(), origin, call, template, key, True)
        self._add(result, origin, kind, key, distance, step, call.place)
        return result

    def _meet(self, tensor: Tensor, site: Hashable) -> None:
        if not self._lineage.knows(tensor):
            self._lineage.set(tensor, origin := self._lineage.of(tensor))
            if origin.varies:
                node = self._tape.add_unseen(tensor, origin.weights)
                node.module = self._modules[-1]
            if origin.varies and origin.weights:
                self._unseen.setdefault((node.module, site, origin.weights), []).append(node)
                self._inspect(tensor, origin, OUT_OF_SIGHT)

    def _inspect(self, tensor: Tensor, origin: Origin, place: str) -> bool:
        """Enter a tensor that has become binary, or whole numbers, in a way that we have not seen."""
        # Before any weights, a slice of event counts or a rounded image may well have two values.
        suspect = origin.weights or not tensor.requires_grad
        whole = origin.weights and not (tensor.is_floating_point() or tensor.is_complex())
        if not (whole or (suspect and tensor.numel() >= FEWEST_VALUES and two_valued(tensor))):
            return False
        self._add(tensor, origin, "opaque", self.key((self._modules[-1], place)), tensor, None, place)
        return True

    def _inspect_input(self, tensor: Tensor) -> None:
        """A last net, for spikes that were written into a tensor behind its back, as by `v.data = spikes`."""
        origin = self._lineage.of(tensor)
        if origin.analog and origin.weights and not origin.carries and torch.equal(tensor, tensor.sign()):
            self._inspect(tensor, origin, "the input of its weights")

    def _accept_own_spikes(self, outputs: list[Tensor]) -> None:
        with unwatched():
            for tensor in filter(two_valued, outputs):
                self._lineage.set(tensor, replace(self._lineage.of(tensor), analog=False))

    def _is_binary(self, tensor: Tensor) -> bool:
        origin = self._lineage.of(tensor)
        return origin.varies and (not origin.analog or two_valued(tensor))

    def _add(
        self,
        result: Tensor,
        origin: Origin,
        kind: Any,
        key: Key,
        values: Tensor,
        step: Step | None,
        place: str,
    ) -> None:
        number, node = len(self.activations), self._tape.of(result)
        if node:
            node.analog = False
        self.activations.append(
            Activation(kind, key, values.detach(), step, self._modules[-1], place, origin.weights, node)
        )
        ancestors = origin.ancestors | 1 << number
        self._lineage.set(result, replace(origin, analog=False, carries=1 << number, ancestors=ancestors))
        if kind != "function":
            self._idioms.start(result, number)

    @contextmanager
    def _naming_modules(self) -> Iterator[None]:
        def leave(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            with unwatched():
                for position, tensor in enumerate(tensors_in(output)):
                    self._meet(tensor, position)
            current = current_of(module, args, kwargs) if is_neuron(module) else None
            if current is not None and tensors_in(output):
                self.neuron_calls.setdefault(name, []).append((current, tensors_in(output)[0]))
            elif type(module).__module__.startswith("spikeproof.") or isinstance(module, SpikingLayer):
                self._accept_own_spikes(tensors_in(output))
            self._modules.pop()

        with ExitStack() as undo:
            for name, module in _outside_neurons(self._model):
                undo.enter_context(
                    module.register_forward_pre_hook(lambda *_, name=name: self._modules.append(name))
                )
                undo.enter_context(module.register_forward_hook(partial(leave, name), with_kwargs=True))
            yield


def _outside_neurons(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """A neuron's surrogate is often one module that all neurons share, so its name would say nothing."""
    inner = {part for module in model.modules() if is_neuron(module) for part in module.children()}
    named = model.named_modules()
    return [
        (name, module)
        for name, module in named
        if not isinstance(module, torch.jit.ScriptModule)
        and ".surrogate_function" not in f".{name}"
        and (is_neuron(module) or module not in inner)
    ]


def _as_float(operand: Any) -> Any:
    return operand.float() if isinstance(operand, Tensor) and not operand.is_floating_point() else operand
