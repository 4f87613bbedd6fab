"""Watching a forward pass, and writing down what it does to the input."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from spikeproof.graph import layers
from spikeproof.graph.layers import Graph, Node, NotUnderstood
from spikeproof.graph.run import GraphNetwork
from spikeproof.graph.tracing import whole
from spikeproof.graph.tracing.agreement import confirmed
from spikeproof.graph.tracing.calls import (
    BORROWING_LAYOUT,
    LIKE,
    QUERIES,
    RULES,
    per_sample,
    unknown_function,
)
from spikeproof.graph.tracing.constants import Constants
from spikeproof.graph.tracing.leaves import Leaf
from spikeproof.graph.tracing.views import Builder, Rows, Unread, View
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.modes import hooked
from spikeproof.nn.neuron import LIF
from spikeproof.nn.orthogonal import OrthogonalKernels

_PRECISIONS = (torch.float32, torch.float64)
_FAILURES = (RuntimeError, ValueError, AssertionError, IndexError)
_ADVICE = "change that layer, or rely on the audit's attacks, which need no bounds"


class CannotRun(NotUnderstood):
    pass


@contextmanager
def blaming(name: str, module: nn.Module, subject: str = "") -> Iterator[None]:
    """A rule says only what is wrong, and after a semicolon what to do. This adds where."""
    try:
        yield
    except NotUnderstood as failure:
        if str(failure).endswith("."):
            raise
        fault, _, advice = str(failure).partition("; ")
        place, advice = f"{name or 'The model'} ({type(module).__name__})", advice or _ADVICE
        raise NotUnderstood(
            f"{place}{subject and ': '}{subject} {fault}. {advice[0].upper()}{advice[1:]}."
        ) from None


def _random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class Tracer(TorchFunctionMode):
    """One forward pass. Each tensor that depends on the input is known by its `View`."""

    def __init__(self, model: nn.Module, x: Tensor, frames: bool, leaves: dict[nn.Module, Leaf]) -> None:
        super().__init__()
        self.model, self.sample, self.x, self.leaves = model, x, x.clone(), leaves
        self.names = {module: name for name, module in model.named_modules()}
        self.constants, self.steps = Constants(), dict[nn.Module, int]()
        self.views: dict[int, tuple[Tensor, int, View]] = {}
        self.memory: set[int] = set()  # where those tensors lie
        self.stored: set[int] = set()  # the tensors that the graph's weights come from
        self.running: list[nn.Module] = [model]
        self.finish: Callable[[Any], None] | None = None  # while a module runs that is taken whole
        self.paused = False
        self.graph = Builder.starting_with(layers.Input(frames), x.cpu())
        numbers = torch.arange(self.graph.nodes[0].steps * len(x)).view(-1, len(x))
        self._bind(self.x, self.graph.view(Rows(0, numbers.T if frames else numbers[0])))

    def run(self) -> tuple[Graph, Tensor]:
        try:
            logits = self._watched_pass()
        except NotUnderstood:
            raise
        except _FAILURES as error:
            raise CannotRun(
                f"The model cannot be run on a batch of shape {list(self.x.shape)}: {error}"
            ) from None
        with blaming("", self.model, "its output"):
            last = self._logits(logits)
        needed = self.graph.needed_for(last)
        values = {0: self.graph.seen[0]}
        for number in needed[1:]:
            node, seen = self.graph.nodes[number], self.graph.seen.get(number)
            if number in self.graph.given:
                values[number] = seen  # type: ignore[assignment]
                continue
            with blaming(node.name, self.model.get_submodule(node.name)):
                if isinstance(node.layer, Unread):
                    raise NotUnderstood(node.layer.reason)
                values[number] = confirmed(node.layer, [values[source] for source in node.inputs], seen)
        places = {number: place for place, number in enumerate(needed)}
        nodes = [self._settled(self.graph.nodes[number], places) for number in needed]
        return Graph(tuple(nodes), self.constants.recompute), logits

    def _watched_pass(self) -> Any:
        if stateful := {module: leaf for module, leaf in self.leaves.items() if type(module) is not LIF}:
            self.steps = whole.count_steps(self.model, self.sample, stateful)
        drawn = _random_states()
        with hooked(self.names, self._enter, self._leave, with_kwargs=True), reference_kernels(), self:
            logits = self.model(self.x)
        if drawn != _random_states():
            raise NotUnderstood("The model draws random numbers at inference, and a proof needs one answer.")
        return logits

    def _logits(self, logits: Any) -> int:
        """The node that gives them."""
        view = self._view(logits) if isinstance(logits, Tensor) and logits.ndim == 2 else None
        if isinstance(view, View):
            rows = self.graph.rows(view, 1)
            steps, batch = self.graph.nodes[rows.node].steps, self.graph.batch
            if rows.numbers.tolist() == list(range((steps - 1) * batch, steps * batch)):
                return self.graph.add(layers.LastStep(steps), rows.node) if steps > 1 else rows.node
        raise NotUnderstood("is not logits [N, classes]; take the sum, mean, maximum or last of the steps")

    def _settled(self, node: Node, places: dict[int, int]) -> Node:
        for tensor in filter(self.constants.was_taken, node.layer.tensors()):
            self.stored |= self.constants.sources(tensor)
        layer = node.layer.map(partial(self.constants.settled, device=self.x.device), every=True)
        return replace(node, layer=layer, inputs=tuple(places[source] for source in node.inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if self.paused or func in QUERIES:
            return func(*args, **named)
        with self._blaming(getattr(func, "__name__", str(func)).strip("_")):
            tensors = [leaf for leaf in tree_leaves((args, named)) if isinstance(leaf, Tensor)]
            read = tensors[:1] if func in BORROWING_LAYOUT else tensors[1:] if func in LIKE else tensors
            traced = [tensor for tensor in read if self._depends(tensor)]
            if not traced:
                return self._on_constants(func, args, named, tensors)
            if func not in RULES:
                raise unknown_function(func)
            viewed, viewed_named = tree_map_only(Tensor, self._view, (args, named))
            result = func(*args, **named)
            try:
                views = RULES[func](self, *viewed, **viewed_named)
            except (TypeError, AttributeError, RuntimeError):
                raise NotUnderstood("is called with arguments that its rule does not cover") from None
            for tensor, view in zip(
                tree_leaves(args[0] if result is None else result), tree_leaves(views), strict=True
            ):
                self._accept(tensor, view, traced[0])
        return result

    def _on_constants(self, func: Any, args: tuple, named: dict[str, Any], tensors: list[Tensor]) -> Any:
        versions, result = [_version(tensor) for tensor in tensors], func(*args, **named)
        changed = [t for t, version in zip(tensors, versions, strict=True) if _version(t) != version]
        states = {id(buffer) for module in self.leaves for buffer in module.buffers()} if changed else ()
        if named.get("generator") or any(
            self.constants.is_stored(t) and id(t) not in states for t in changed
        ):
            raise NotUnderstood("draws random numbers, or changes a stored tensor")
        borrows = func in BORROWING_LAYOUT and len(tensors) > 1
        self.constants.note(
            result, None if func in LIKE else func, self._like(args) if borrows else args, named
        )
        return result

    def _like(self, args: tuple) -> tuple:
        """A tensor that lends its layout to a constant is none of that constant's sources."""
        lent = tree_map_only(Tensor, torch.empty_like, args[1:])
        self.constants.note(lent, None, (), {})
        return args[0], *lent

    def _enter(self, module: nn.Module, args: tuple, named: dict[str, Any]) -> None:
        if self.paused:
            return
        self.running.append(module)
        self.graph.name = self.names[module]
        if module in self.leaves:
            with self._blaming():
                self._enter_neurons(self.leaves[module], *whole.arguments_of(module, args, named))
        elif isinstance(module, GraphNetwork) or (type(module) is OrthogonalKernels and module.enabled):
            self.paused = True
            with self._blaming("its input"):
                x = whole.arguments_of(module, args, named)[0]
                if isinstance(module, GraphNetwork):
                    view = whole.take_graph(self.graph, module.graph(x), self._input(x))
                else:
                    kernels = layers.PatchKernels(self.constants.taken(module.kernels), module.patch)
                    view = whole.take_layer(self.graph, kernels, self._input(x))
            self.finish = lambda output: self._accept(output, view)

    def _enter_neurons(self, leaf: Leaf, x: Tensor, *given: Any) -> None:
        # These are still watched, so that a learnt setting gets its gradient through the bounds.
        neuron, (before, after) = leaf.neuron(), leaf.around()
        self.paused = True
        state, sequence = leaf.state_before(given), leaf.as_steps(x)
        views: Any = [self._view(part) if isinstance(part, Tensor) else part for part in state]
        goes_on = bool(views) and all(isinstance(view, View) for view in views)
        if not goes_on and (any(isinstance(v, View) for v in views) or not leaf.is_fresh(state, sequence[0])):
            raise NotUnderstood("starts from a state that is not fresh; reset the neurons before each pass")
        layer = leaf.layer(neuron, self.steps.get(leaf.module, len(sequence)))
        parts: Any = tuple(part and part.map(self._constant) for part in (before, layer, after))
        with self._blaming("its input"):
            view = self._input(x)
            view = replace(view, positions=leaf.as_steps(view.positions))
            view, state_of = whole.take_neurons(
                self.graph, leaf, parts, view, views if goes_on else None, partial(per_sample, self)
            )

        drawn = torch.get_rng_state()

        def finish(returned: Any) -> None:
            if leaf.shuffles_state:
                torch.set_rng_state(drawn)  # The rows of a fresh state are all alike.
            output, left = leaf.results(returned)
            for part, tensor in enumerate(left):
                self._accept(tensor, state_of(part))
            positions = torch.empty(output.shape, dtype=torch.long)
            leaf.as_steps(positions).copy_(view.positions)
            self._accept(output, replace(view, positions=positions))

        self.finish = finish

    def _leave(self, module: nn.Module, _: tuple, output: Any) -> None:
        if self.running[-1] is not module:
            return
        if self.finish:
            with self._blaming("its output"):
                self.finish(output)
        self.running.pop()
        self.graph.name, self.finish, self.paused = self.names[self.running[-1]], None, False

    def _accept(self, result: Tensor, view: View, source: Tensor | None = None) -> None:
        if not isinstance(self.graph.nodes[view.node].layer, Unread):
            narrower = source is not None and (
                result.dtype not in _PRECISIONS or result.itemsize < source.itemsize
            )
            if source is not None and (narrower or result.device != source.device):
                raise NotUnderstood(
                    f"turns {source.dtype} on {source.device} into {result.dtype} on {result.device}"
                )
            self.graph.record(view, result.cpu())
        self._bind(result, view)

    def _bind(self, tensor: Tensor, view: View) -> None:
        self.views[id(tensor)] = tensor, _version(tensor), view
        self.memory.add(_memory(tensor))

    def _depends(self, tensor: Tensor) -> bool:
        return id(tensor) in self.views or (_memory(tensor) or None) in self.memory

    def _view(self, tensor: Tensor) -> View | Tensor:
        """The view of a tensor that depends on the input, and the present values of any other."""
        if not self._depends(tensor):
            return self.constants.taken(tensor)
        _, version, view = self.views.get(id(tensor), (None, None, None))
        if view is None or version != _version(tensor):
            raise NotUnderstood("reads a tensor that was changed in place through another view of it")
        return view

    def _input(self, tensor: Tensor) -> View:
        if not isinstance(view := self._view(tensor), View):
            raise NotUnderstood("does not depend on the model's input")
        return view

    def _constant(self, tensor: Tensor) -> Tensor:
        if isinstance(values := self._view(tensor), View):
            raise NotUnderstood("has a setting that depends on the input")
        return values

    def _blaming(self, subject: str = "") -> Any:
        return blaming(self.names[self.running[-1]], self.running[-1], subject)
