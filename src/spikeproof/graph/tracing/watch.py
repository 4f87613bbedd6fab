"""Watching a forward pass, and writing down what it does to the input."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from spikeproof.graph import layers
from spikeproof.graph.layers import Graph, Layer, Node, NotUnderstood, same_layer
from spikeproof.graph.run import GraphNetwork
from spikeproof.graph.tracing.calls import BORROWING_LAYOUT, QUERIES, RULES
from spikeproof.graph.tracing.views import Builder, Rows, View
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.modes import evaluating, unobserved
from spikeproof.nn.neuron import LIF
from spikeproof.nn.orthogonal import OrthogonalKernels
from spikeproof.nn.random import RandomLayer

# Modules of exactly these types map [T, N, ...] to [T, N, ...], and are taken whole. Each gives its layer
# for a number of steps, or None where it changes nothing.
WHOLE_MODULES: dict[type, Callable[[Any, int], Layer | None]] = {
    LIF: lambda module, steps: layers.Fire(module.neuron, steps),
    OrthogonalKernels: lambda module, _: (
        layers.PatchKernels(module.kernels, module.patch) if module.enabled else None
    ),
}
_PRECISIONS = (torch.float32, torch.float64)


def walk(model: nn.Module, x: Tensor, frames: bool | None = None) -> Graph:
    """What `model` computes in eval mode on inputs like the batch `x`. Raises `NotUnderstood` otherwise.

    `frames` says whether the axis after the batch is time. By default both readings are tried.
    """
    for name, module in model.named_modules():
        if objection := _objection(module):
            raise NotUnderstood(f"{_place(name, module)} {objection}.")
    if isinstance(model, GraphNetwork):
        return model.graph(x)
    readings = [frames] if frames is not None else [x.ndim == 5, x.ndim != 5][: 1 + (x.ndim > 2)]
    failures = []
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), torch.random.fork_rng(devices=[]):
        for reading in readings:
            try:
                return _checked_walk(model, x, reading)
            except NotUnderstood as failure:
                failures.append(failure)
    raise failures[0]


def _objection(module: nn.Module) -> str | None:
    if isinstance(module, RandomLayer):
        return "is random at inference"
    if (
        isinstance(module, torch.jit.ScriptModule)
        or module._compiled_call_impl
        or hasattr(module, "_orig_mod")
    ):
        return "is compiled, which hides what it computes"
    if not unobserved(module):
        return "has a hook, which could change what it computes"
    if isinstance(module, LIF) and type(module) is not LIF:
        return "is a neuron with dynamics of its own"
    if type(module) in WHOLE_MODULES and any(
        callable(getattr(type(module), key, None)) for key in vars(module)
    ):
        return "has had one of its methods replaced"
    if type(module) is LIF and any(isinstance(number, Tensor) for number in module.neuron):
        return "has a tensor for its leak, threshold or initial membrane"
    return None


def _place(name: str, module: nn.Module) -> str:
    return f"{name or 'The model'} ({type(module).__name__})"


def _checked_walk(model: nn.Module, x: Tensor, frames: bool) -> Graph:
    """Two passes on batches of different sizes must give one graph, and an unwatched pass the same logits."""
    small, large = (x[torch.arange(size) % len(x)] for size in (2, 3))
    drawn = _random_states()
    first, second = _Tracer(model, small, frames), _Tracer(model, large, frames)
    (graph, _), (again, logits) = first.run(), second.run()
    if drawn != _random_states():
        raise NotUnderstood("The model draws random numbers at inference.")
    same_nodes = len(graph.nodes) == len(again.nodes) and all(
        a.inputs == b.inputs and same_layer(a.layer, b.layer)
        for a, b in zip(graph.nodes, again.nodes, strict=True)
    )
    if not same_nodes or first.stored.keys() != second.stored.keys():
        raise NotUnderstood(
            "The model computes something else from call to call, or for another batch size: "
            "it keeps state, is random, or runs code outside PyTorch."
        )
    # A fused kernel may round one sample's membrane across the threshold.
    if torch.isclose(model(large.clone()), logits, rtol=1e-3, atol=1e-3).all(1).sum() < 2:
        raise NotUnderstood("The model gives other logits when nothing watches its layers.")
    return graph


def _random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Weights:
    """How each tensor that does not depend on the input was computed. Holding a tensor keeps its id unique."""

    def __init__(self) -> None:
        self.derived: dict[int, tuple[Tensor, Callable[..., Any], Any, int]] = {}

    def note(
        self, result: Any, function: Callable[..., Any], arguments: tuple, named: dict[str, Any]
    ) -> None:
        given = {id(leaf) for leaf in tree_leaves((arguments, named))}
        for place, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and id(tensor) not in given:
                self.derived[id(tensor)] = tensor, function, (arguments, named), place

    def recompute(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.derived:
            return tensor
        _, function, given, place = self.derived[id(tensor)]
        arguments, named = tree_map_only(Tensor, self.recompute, given)
        return tree_leaves(function(*arguments, **named))[place]


class _Tracer(TorchFunctionMode):
    """One forward pass. Each tensor that depends on the input is known by its `View`."""

    def __init__(self, model: nn.Module, x: Tensor, frames: bool) -> None:
        super().__init__()
        self.model, self.x, self.weights = model, x.clone(), _Weights()
        self.views: dict[int, tuple[Tensor, int, View]] = {}
        self.stored: dict[int, Tensor] = {}  # the tensors that the model had before the pass
        self.running: list[tuple[str, nn.Module]] = []
        self.paused = False
        value = layers.Input(frames)(x).clone(memory_format=torch.contiguous_format)
        node = Node("input", layers.Input(frames), (), len(value), tuple(value.shape[2:]))
        self.graph = Builder(len(x), [node], [value])
        numbers = torch.arange(len(value) * len(x), device=x.device).view(-1, len(x))
        self._bind(self.x, self.graph.view(Rows(0, numbers.T if frames else numbers[0])))

    def run(self) -> tuple[Graph, Tensor]:
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            stack.enter_context(reference_kernels())
            stack.enter_context(self)
            try:
                logits = self.model(self.x)
            except NotUnderstood:
                raise
            except (RuntimeError, ValueError, AssertionError, IndexError) as error:
                shape = list(self.x.shape)
                raise NotUnderstood(f"The model cannot be run on a batch of shape {shape}: {error}") from None
        view = self._view(logits) if isinstance(logits, Tensor) and logits.ndim == 2 else None
        if isinstance(view, View):
            with self._blaming("its output"):
                rows = self.graph.rows(view, 1)
            if self.graph.nodes[rows.node].steps == 1 and rows.numbers.tolist() == list(range(len(self.x))):
                return Graph(_needed_for(rows.node, self.graph.nodes), self.weights.recompute), logits
        raise NotUnderstood(
            "The model's output is not logits [N, classes], summed or averaged over its steps."
        )

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        self.weights.note(result, function, arguments, {})
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if self.paused or func in QUERIES:
            return func(*args, **named)
        with self._blaming(getattr(func, "__name__", str(func)).strip("_")):
            tensors = [leaf for leaf in tree_leaves((args, named)) if isinstance(leaf, Tensor)]
            viewed, viewed_named = tree_map_only(Tensor, self._view, (args, named))
            read = tensors[:1] if func in BORROWING_LAYOUT else tensors
            traced = [tensor for tensor in read if id(tensor) in self.views]
            if traced and func not in RULES:
                raise NotUnderstood("has no rule")
            versions = [_version(tensor) for tensor in tensors]
            result = func(*args, **named)
            if traced:
                try:
                    view = RULES[func](self, *viewed, **viewed_named)
                except (TypeError, AttributeError, RuntimeError):
                    raise NotUnderstood("is called with arguments that its rule does not cover") from None
                self._accept(result, view, traced[0])
            elif named.get("generator") or versions != [_version(tensor) for tensor in tensors]:
                raise NotUnderstood("draws random numbers, or changes a stored tensor")
            else:
                self.weights.note(result, func, args, named)
        return result

    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        if not self.paused:
            self.running.append((name, module))
            self.graph.name, self.paused = name, type(module) in WHOLE_MODULES

    def _leave(self, module: nn.Module, arguments: tuple, named: dict[str, Any], output: Any) -> None:
        if self.running[-1][1] is not module:
            return
        if self.paused:
            with self._blaming("its input"):
                self._take_whole(module, *arguments, *named.values(), output=output)
        self.running.pop()
        self.graph.name, self.paused = self.running[-1][0] if self.running else "", False

    def _take_whole(self, module: nn.Module, x: Tensor, *, output: Tensor) -> None:
        view, graph = self._view(x), self.graph
        if not isinstance(view, View):
            raise NotUnderstood("does not depend on the model's input")
        if (layer := WHOLE_MODULES[type(module)](module, len(x))) is None:
            return
        rows = graph.rows(view, 2) if x.ndim > 2 else None
        if rows is None or not graph.runs_in_time(rows, 0):
            raise NotUnderstood("is not laid out as [T, N, ...]")
        numbers = rows.numbers[0] + graph.batch * torch.arange(len(x), device=x.device)[:, None]
        self._accept(output, graph.view(Rows(graph.add(layer, rows.node), numbers)), x)

    def _accept(self, result: Any, view: View, source: Tensor) -> None:
        if not isinstance(result, Tensor):
            raise NotUnderstood("gives more than one tensor")
        narrower = result.dtype not in _PRECISIONS or result.itemsize < source.itemsize
        if narrower or result.device != source.device:
            raise NotUnderstood(
                f"turns {source.dtype} on {source.device} into {result.dtype} on {result.device}"
            )
        self.graph.confirm(view, result)
        self._bind(result, view)

    def _bind(self, tensor: Tensor, view: View) -> None:
        self.views[id(tensor)] = tensor, _version(tensor), view

    def _view(self, tensor: Tensor) -> View | Tensor:
        """The view of a tensor that depends on the input, and any other tensor as it is."""
        if id(tensor) in self.views:
            _, version, view = self.views[id(tensor)]
            if version != _version(tensor):
                raise NotUnderstood("reads a tensor that was changed in place through another view of it")
            return view
        if type(tensor) not in (Tensor, nn.Parameter):
            raise NotUnderstood(f"reads a {type(tensor).__name__}, which may have arithmetic of its own")
        if id(tensor) not in self.weights.derived:
            self.stored[id(tensor)] = tensor
        return tensor

    @contextmanager
    def _blaming(self, subject: str) -> Iterator[None]:
        try:
            yield
        except NotUnderstood as failure:
            place = _place(*self.running[-1]) if self.running else _place("", self.model)
            raise NotUnderstood(f"{place}: {subject} {failure}.") from None


def _needed_for(last: int, nodes: list[Node]) -> tuple[Node, ...]:
    """The nodes that node `last` depends on, numbered anew."""
    needed = {last}
    for number in range(last, 0, -1):
        if number in needed:
            needed.update(nodes[number].inputs)
    places = {number: place for place, number in enumerate(sorted(needed))}
    return tuple(
        replace(nodes[n], inputs=tuple(places[source] for source in nodes[n].inputs)) for n in places
    )
