"""Watching a forward pass, and writing down what it does to the input."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from spikeproof.graph import layers
from spikeproof.graph.layers import Graph, Node, NotUnderstood, same_layer
from spikeproof.graph.run import GraphNetwork
from spikeproof.graph.tracing import whole
from spikeproof.graph.tracing.agreement import confirmed, try_out
from spikeproof.graph.tracing.calls import (
    BORROWING_LAYOUT,
    LIKE,
    QUERIES,
    RULES,
    per_sample,
    unknown_function,
)
from spikeproof.graph.tracing.constants import Constants
from spikeproof.graph.tracing.leaves import Leaf, leaf_of
from spikeproof.graph.tracing.views import Builder, Rows, Unread, View
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.modes import evaluating, unobserved
from spikeproof.nn.neuron import LIF
from spikeproof.nn.orthogonal import OrthogonalKernels
from spikeproof.nn.random import RandomLayer

_PRECISIONS = (torch.float32, torch.float64)
_FAILURES = (RuntimeError, ValueError, AssertionError, IndexError)
_ADVICE = "change that layer, or rely on the audit's attacks, which need no bounds"


class _CannotRun(NotUnderstood):
    pass


def walk(model: nn.Module, x: Tensor, frames: bool | None = None) -> Graph:
    """What `model` computes in eval mode on inputs like the batch `x`. Raises `NotUnderstood` otherwise.

    `frames` says whether the axis after the batch is time. By default both readings are tried.
    """
    leaves = {}
    for name, module in model.named_modules():
        with _blaming(name, module):
            _object_to(module)
            if leaf := leaf_of(module):
                leaf.require_step(x.device)
                leaves[module] = leaf
    if isinstance(model, GraphNetwork):
        return model.graph(x)
    readings = [frames] if frames is not None else [x.ndim == 5, x.ndim != 5][: 1 + (x.ndim > 2)]
    failures: list[tuple[int, NotUnderstood]] = []
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), torch.random.fork_rng(devices=[]):
        for reading in readings:
            tracers = {n: _Tracer(model, x[torch.arange(n) % len(x)], reading, leaves) for n in (2, 3, 1)}
            try:
                return _checked_graph(tracers)
            except NotUnderstood as failure:
                failures.append((len({node.name for node in tracers[2].graph.nodes}), failure))
    # The reading that got through more of the modules is the likelier one.
    raise max(failures, key=lambda failure: failure[0])[1]


def _object_to(module: nn.Module) -> None:
    if isinstance(module, RandomLayer):
        raise NotUnderstood("is random at inference; a proof needs one answer for each input")
    if (
        isinstance(module, torch.jit.ScriptModule)
        or module._compiled_call_impl
        or hasattr(module, "_orig_mod")
    ):
        raise NotUnderstood("is compiled, which hides what it computes; give the model uncompiled")
    if not unobserved(module):
        raise NotUnderstood("has a hook, which could change what it computes; remove the hook")


@contextmanager
def _blaming(name: str, module: nn.Module, subject: str = "") -> Iterator[None]:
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


def _checked_graph(tracers: dict[int, "_Tracer"]) -> Graph:
    """Passes on batches of 1, 2 and 3 must give one graph, and an unwatched pass the same logits."""
    first, last = tracers[2], tracers[3]
    (graph, _), (again, logits) = first.run(), last.run()
    same = first.stored == last.stored and _alike(graph.nodes, again.nodes)
    with suppress(_CannotRun):
        # One sample alone leaves open which axis is the batch, so its graph may rearrange in other steps.
        alone, _ = tracers[1].run()
        same = same and _alike(
            *(
                [replace(n, inputs=()) for n in g.nodes if not isinstance(n.layer, layers.Moving)]
                for g in (graph, alone)
            )
        )
    if not same:
        raise NotUnderstood(
            "The model computes something else from call to call, or for another batch size: it keeps state, is "
            "random, or runs code outside PyTorch. Make it compute one function in eval mode."
        )
    # A fused kernel may round one sample's membrane across the threshold.
    if torch.isclose(last.model(last.sample.clone()), logits, rtol=1e-3, atol=1e-3).all(1).sum() < 2:
        raise NotUnderstood("The model gives other logits when nothing watches its layers.")
    for module, leaf in first.leaves.items():
        if module in first.steps:
            with _blaming(first.names[module], module):
                try:
                    try_out(leaf, first.sample)
                except NotUnderstood as failure:
                    raise NotUnderstood(
                        f"{failure} on trial currents; its version or a setting is not covered"
                    ) from None
    return graph


def _alike(ours: Any, theirs: Any) -> bool:
    def same(a: Tensor, b: Tensor) -> bool:
        return torch.equal(a.flatten().cpu(), b.flatten().cpu())

    return len(ours) == len(theirs) and all(
        a.inputs == b.inputs and same_layer(a.layer, b.layer, same) for a, b in zip(ours, theirs, strict=True)
    )


def _random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class _Tracer(TorchFunctionMode):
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
            raise _CannotRun(
                f"The model cannot be run on a batch of shape {list(self.x.shape)}: {error}"
            ) from None
        with _blaming("", self.model, "its output"):
            last = self._logits(logits)
        needed = self.graph.needed_for(last)
        values = {0: self.graph.seen[0]}
        for number in needed[1:]:
            node, seen = self.graph.nodes[number], self.graph.seen.get(number)
            if number in self.graph.given:
                values[number] = seen  # type: ignore[assignment]
                continue
            with _blaming(node.name, self.model.get_submodule(node.name)):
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
        with ExitStack() as stack:
            for module in self.names:
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with reference_kernels(), self:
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

        def finish(returned: Any) -> None:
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
        return _blaming(self.names[self.running[-1]], self.running[-1], subject)
