"""Where the samples lie in a tensor, measured from batches of two sizes, so that T may equal N."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SampleAxis:
    """Samples lie along `axis`, which holds `folded` entries for each: [T·N], or [N·T] if `samples_first`."""

    axis: int = 0
    folded: int = 1
    samples_first: bool = False
    time_second: bool = False  # [N, T, ...], which shapes alone cannot tell from [N, C, ...].

    def time_first(self, tensor: Tensor) -> Tensor:
        """As [T, N, ...]. All axes before the samples' count as time, and T is 1 if there are none."""
        if self.time_second:
            return tensor.transpose(0, 1)
        if self.samples_first and self.axis:  # [T, N·F], as parallel neurons flatten it.
            return tensor.unflatten(self.axis, (-1, self.folded)).flatten(0, self.axis - 1)
        if self.samples_first:
            tensor = tensor.unflatten(self.axis, (-1, self.folded)).transpose(self.axis, self.axis + 1)
        else:
            tensor = tensor.unflatten(self.axis, (self.folded, -1))
        return tensor.flatten(0, self.axis)

    def restored(self, tensor: Tensor, like: Tensor) -> Tensor:
        """The inverse of `time_first`."""
        if self.time_second:
            return tensor.transpose(0, 1)
        if self.samples_first and not self.axis:
            tensor = tensor.unflatten(0, (-1, self.folded)).transpose(1, 2)
        return tensor.reshape(like.shape)


# The batch sizes that are compared. The smaller batch is the start of the larger.
FEWER, MORE = 2, 3


def find_sample_axis(
    fewer: Tensor, more: Tensor, fixed_batch: int | None = None, samples_lead: bool = False
) -> SampleAxis | None:
    """Compare one tensor of a model in the two batches. None unless exactly one axis follows the batch.

    Where both were filled up to a `fixed_batch`, no axis grows, and the values alone must tell. A silent
    network's values tell nothing, and a folded first axis is then [N·T] if `samples_lead`.
    """
    if fewer.ndim != more.ndim:
        return None
    sizes = (fixed_batch, fixed_batch) if fixed_batch else (FEWER, MORE)
    growing = [axis for axis in range(more.ndim) if fewer.shape[axis] != more.shape[axis]]
    if len(growing) != (0 if fixed_batch else 1):
        return None
    folds = {axis: more.shape[axis] // sizes[1] for axis in growing or range(more.ndim)}
    candidates = [
        SampleAxis(axis, folded, samples_first)
        for axis, folded in sorted(folds.items(), key=lambda item: item[1])
        if folded and (fewer.shape[axis], more.shape[axis]) == (sizes[0] * folded, sizes[1] * folded)
        for samples_first in (
            ((True, False) if axis > 0 or samples_lead else (False, True)) if folded > 1 else (False,)
        )
    ]

    def disagreement(found: SampleAxis) -> float:
        one, other = (found.time_first(tensor.detach())[:, :FEWER].float() for tensor in (fewer, more))
        return float((one - other).abs().sum())

    return min(candidates, key=disagreement) if len(candidates) > 1 else next(iter(candidates), None)
