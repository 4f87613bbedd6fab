"""Finding the logits in what a model returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.foreign.calling.axes import SampleAxis
from spikeproof.errors import InputError
from spikeproof.nn.rates import within_unit_range

REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda steps: steps.mean(0),
    "sum": lambda steps: steps.sum(0),
    "last": lambda steps: steps[-1],
    "max": lambda steps: steps.amax(0),
    # The share of the steps by which a neuron has fired, so that the earliest has the largest logit.
    "first": lambda steps: 1 - (1 - within_unit_range(steps)).cumprod(0).mean(0),
}


@dataclass(frozen=True)
class Readout:
    """How a model's outputs become logits [N, K]."""

    axis: SampleAxis = field(default_factory=SampleAxis)
    time_last: bool = False  # [N, K, T]
    reduce: str = "mean"
    group: int = 1  # How many neighbouring outputs vote for one class.

    def logits(self, outputs: Tensor) -> Tensor:
        outputs = outputs if outputs.is_floating_point() else outputs.float()
        if outputs.ndim > 2 or self.axis != SampleAxis():
            outputs = REDUCTIONS[self.reduce](self.steps(outputs))
        return outputs if self.group == 1 else outputs.unflatten(1, (-1, self.group)).mean(2)

    def steps(self, outputs: Tensor) -> Tensor:
        """[T, N, outputs]."""
        steps = self.axis.time_first(outputs.transpose(1, 2) if self.time_last else outputs)
        return steps.flatten(2) if steps.ndim > 2 else steps[..., None]


def pick_output(returned: Any, choice: int | str | None) -> Tensor:
    """The tensor that `choice` names. Without a choice there must be only one that could be the logits."""
    if isinstance(returned, Tensor):
        if choice is not None:
            raise InputError(f"--output is {choice}, but the model returns a single tensor. Leave it out.")
        return returned
    items = items_of(returned)
    if choice is None:
        # A list of like tensors is a record of the steps; a tuple of them is (spikes, membranes).
        if isinstance(returned, list) and len(returned) != 2 and (steps := _tensor(returned)) is not None:
            return steps
        tensors = [tensor for item in items.values() if (tensor := _tensor(item)) is not None]
        if len(likely := [tensor for tensor in tensors if tensor.ndim in (2, 3)]) == 1:
            return likely[0]
    elif (chosen := _tensor(_chosen(items, str(choice)))) is not None:
        return chosen
    listed = "; ".join(f"{key}: {_describe(item)}" for key, item in list(items.items())[:8])
    if not listed:
        raise InputError(f"The model returns {_describe(returned)}. Expected logits [N, classes].")
    fault = "" if choice is None else f", and --output {choice} is not a tensor among them"
    raise InputError(
        f"The model returns several things ({listed}){fault}. Say which holds the logits, as in "
        f"--output {next(iter(items))}."
    )


def items_of(returned: Any) -> dict[str, Any]:
    """What a tuple, a dict or a dataclass holds, by name or by place."""
    if isinstance(returned, Mapping):
        return {str(key): item for key, item in returned.items()}
    if is_dataclass(returned):
        return {field.name: getattr(returned, field.name) for field in fields(returned)}
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", map(str, range(len(returned)))), returned, strict=True))
    return {}


def _chosen(items: dict[str, Any], choice: str) -> Any:
    if choice in items:
        return items[choice]
    if choice == "all":
        return list(items.values())
    positions = {str(position): position for position in range(-len(items), len(items))}
    return list(items.values())[positions[choice]] if choice in positions else None


def _tensor(item: Any) -> Tensor | None:
    """A tensor as it is, and a list of tensors of one shape, one for each step, as a stack."""
    if isinstance(item, list) and item and all(isinstance(step, Tensor) for step in item):
        return torch.stack(item) if len({step.shape for step in item}) == 1 else None
    return item if isinstance(item, Tensor) else None


def _describe(item: Any) -> str:
    return f"a tensor {list(item.shape)}" if isinstance(item, Tensor) else f"a {type(item).__name__}"
