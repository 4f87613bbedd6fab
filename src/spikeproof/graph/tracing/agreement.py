"""Whether a graph's layers give what the model really computed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy

import torch
from torch import Tensor, nn

from spikeproof.graph.bounds.arithmetic import FLOAT32
from spikeproof.graph.bounds.interval import Interval
from spikeproof.graph.bounds.rules import bound
from spikeproof.graph.layers import Layer, NeuronLayer, NotUnderstood
from spikeproof.graph.tracing.leaves import Leaf

TRIAL_STEPS, TRIAL_NEURONS = 10, 300


def confirmed(layer: Layer, inputs: Sequence[Tensor], seen: Tensor | None) -> Tensor:
    """The layer's output, with the model's own values where those were `seen`, and NaN marks where they were not.

    The next layer goes on from the model's values, so a difference in rounding cannot flip a later spike.
    """
    expected = layer(*inputs)
    if seen is None:
        return expected
    found = torch.where(seen.isnan(), expected, seen.to(expected))
    if isinstance(layer, NeuronLayer):
        agree = torch.equal(found, expected) or _within_rounding(layer, inputs[0], found)
    else:
        agree = torch.allclose(expected, found, 0, 1e-3 * max(1.0, float(found.abs().max())))
    if not agree:
        raise NotUnderstood("gives other values than its rule does")
    return found


def try_out(leaf: Leaf, like: Tensor) -> None:
    """The user's samples may never make a neuron fire twice, or reach its floor. These currents do."""
    neuron, (before, after) = leaf.neuron(), leaf.around()
    layer = leaf.layer(neuron, TRIAL_STEPS)
    chain = [part.map(Tensor.cpu) for part in (before, layer, after) if part]
    shapes = [tensor.shape for part in chain[bool(before) :] for tensor in part.tensors()]
    shape = before.tensors()[0].shape[1:] if before else torch.broadcast_shapes((1,), *shapes)
    generator = torch.Generator().manual_seed(0)
    shares = torch.randn(TRIAL_STEPS, TRIAL_NEURONS // shape.numel() + 2, *shape, generator=generator) + 0.5
    shares = shares * 2 ** torch.randint(-3, 3, shares.shape[1:], generator=generator)
    shares[:, ::2] = (4 * shares[:, ::2]).round() / 4  # Such currents meet the threshold exactly.
    unit = torch.as_tensor(neuron.threshold / neuron.gain).abs().cpu().nan_to_num(1.0, 1.0).clamp(1e-6, 1e6)
    x = (shares * unit.mean()).to(like.dtype)
    with _restoring(leaf.module):
        found = leaf.respond(x.to(like.device)).cpu()
    if after:
        found = (found / chain.pop().tensors()[0]).round()
    x = chain[0](x) if before else x
    confirmed(chain[-1], [x], found)


def _within_rounding(layer: NeuronLayer, x: Tensor, found: Tensor) -> bool:
    point = Interval(x.double(), torch.zeros_like(x, dtype=torch.float64))
    bounds = bound(layer.map(Tensor.double), FLOAT32, FLOAT32.widen(point, 4)).per_step()
    return bool(((bounds.lower <= found) & (found <= bounds.upper)).all())


@contextmanager
def _restoring(module: nn.Module) -> Iterator[None]:
    saved = {
        name: copy(value) if isinstance(value, Mapping) else value for name, value in vars(module).items()
    }
    try:
        yield
    finally:
        vars(module).clear()
        vars(module).update(saved)
