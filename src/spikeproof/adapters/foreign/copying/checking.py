"""Making a copy of a pass, and keeping it only if it does what the model does."""

from collections.abc import Callable

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.adapters.foreign.copying.cells import SAMPLES
from spikeproof.adapters.foreign.copying.computation import Uncopyable
from spikeproof.adapters.foreign.copying.running import Copy
from spikeproof.adapters.foreign.copying.tracing import trace
from spikeproof.errors import is_out_of_memory
from spikeproof.nn.gradients import ASSG, GradientRun

CHECKED, MOST_WRONG = 5, 1  # Another order of summation may flip a spike, and so change one sample's course.
TOLERANCE = 1e-3

Forward = Callable[[Tensor, GradientRun | None], Tensor]


def checked_copy(
    forward: Forward, x: Tensor, encode: Callable[[Tensor], Tensor] | None, swapped: bool
) -> Copy:
    """A copy of `forward`, which takes the samples `x` or, with an encoder, the sequence that is made of them."""
    # The check sees a batch of another size and with other values, which shows whatever the trace has missed.
    traced, tried = x[torch.arange(SAMPLES) % len(x)], x[-1 - torch.arange(CHECKED) % len(x)].flip(-1)
    if encode:
        traced, tried = encode(traced), encode(tried)
    steps = len(traced) if encode else 1
    try:
        copy = Copy(trace(lambda x, run: forward(x, run if swapped else None), traced, steps))
        expected, found = (_outcome(way, tried, swapped) for way in (forward, copy))
        pairs = zip(expected, found, (copy.output_steps, steps), strict=True)
        wrong = torch.stack([_differing(*pair) for pair in pairs]).any(0)
    except Exception as error:  # The model has run without the trace, so the fault is not the user's.
        if isinstance(error, Uncopyable) or is_out_of_memory(error):
            raise
        raise Uncopyable(f"making one failed with {type(error).__name__}") from error
    if wrong.sum() > MOST_WRONG:
        raise Uncopyable("the one that was made gave other outputs or gradients than the model")
    return copy


@torch.enable_grad()
def _outcome(forward: Forward, x: Tensor, swapped: bool) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    outputs = forward(x, GradientRun(ASSG()) if swapped else None)
    upstream = torch.randn(outputs.shape, generator=seeds.generator(0))
    return outputs.detach(), torch.autograd.grad(outputs, x, upstream)[0]


def _differing(expected: Tensor, found: Tensor, steps: int) -> Tensor:
    """[samples], for two tensors in the order [steps, samples, ...]."""
    if expected.shape != found.shape:
        return torch.ones(CHECKED, dtype=torch.bool)
    a, b = (each.nan_to_num(0.0, 0.0, 0.0).double().reshape(steps, CHECKED, -1) for each in (expected, found))
    return (a - b).norm(dim=(0, 2)) > TOLERANCE * a.norm(dim=(0, 2))
