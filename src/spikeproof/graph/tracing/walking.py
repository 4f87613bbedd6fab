"""From a few watched passes to one graph, if they all show the same."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.graph import layers
from spikeproof.graph.layers import Graph, NotUnderstood, same_layer
from spikeproof.graph.run import GraphNetwork
from spikeproof.graph.tracing.agreement import try_out
from spikeproof.graph.tracing.leaves import leaf_of
from spikeproof.graph.tracing.watch import CannotRun, Tracer, blaming
from spikeproof.nn.modes import evaluating, unobserved
from spikeproof.nn.random import RandomLayer


def walk(model: nn.Module, x: Tensor, frames: bool | None = None) -> Graph:
    """What `model` computes in eval mode on inputs like the batch `x`. Raises `NotUnderstood` otherwise.

    `frames` says whether the axis after the batch is time. By default both readings are tried.
    """
    leaves = {}
    for name, module in model.named_modules():
        with blaming(name, module):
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
            tracers = {n: Tracer(model, x[torch.arange(n) % len(x)], reading, leaves) for n in (2, 3, 1)}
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


def _checked_graph(tracers: dict[int, Tracer]) -> Graph:
    """Passes on batches of 1, 2 and 3 must give one graph, and an unwatched pass the same logits."""
    first, last = tracers[2], tracers[3]
    (graph, _), (again, logits) = first.run(), last.run()
    same = first.stored == last.stored and _alike(graph.nodes, again.nodes)
    with suppress(CannotRun):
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
            with blaming(first.names[module], module):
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
