"""Batch norm and the bounds on a neuron's spikes as one kernel, joined to autograd. It runs in float32.

It serves training only, and on a GPU only for firing rates. `graph/bounds` has the references, which also give
the certificates.
"""

from typing import Any

import torch
from torch import Tensor


def bound_spikes(
    centre: Tensor, radius: Tensor, scale: Tensor, shift: Tensor, leak: Tensor, **fields: Any
) -> tuple[Tensor, Tensor]:
    """The centre and radius of the spikes, from those of the current [T, N, C, ...].

    `scale`, `shift` and `leak` have an entry for each channel. `fields` are those of `count_sweeps.JOB_TYPE`,
    and with `edges` [levels] the result is the firing rate.
    """
    centre, radius = (tensor.movedim(2, -1).contiguous() for tensor in (centre, radius))
    centre, radius = _Bounds.apply(centre, radius, *(t.contiguous() for t in (scale, shift, leak)), fields)
    return centre.movedim(-1, 2), radius.movedim(-1, 2)


def _launch(backward: bool, tensors: tuple[Tensor, ...], fields: dict[str, Any]) -> Tensor:
    centre, *rest = tensors
    fields = fields | dict(zip(("radius", "scale", "shift", "leaks"), rest, strict=True))
    if centre.is_cpu:
        return _on_cpu(backward, centre, fields)
    from spikeproof.nn.kernels import count_tiles  # Triton takes a while to import.

    return count_tiles.launch(backward, centre, fields)


def _on_cpu(backward: bool, centre: Tensor, fields: dict[str, Any]) -> Tensor:
    from spikeproof.nn.kernels import count_sweeps, cpu  # So does numba.

    sweeps = count_sweeps.IN_TIME
    if (edges := fields.get("edges")) is not None:
        table = edges.float().reshape(-1, 1).repeat(1, count_sweeps.WIDTH)
        sweeps, fields = count_sweeps.ON_RATES, fields | {"edges": table, "levels": len(edges)}
    return torch.from_numpy(cpu._launch(sweeps[backward], centre, centre.shape[-1], **fields)).float()


class _Bounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.fields = arguments
        ctx.save_for_backward(*tensors)
        out, out_radius = (tensors[0].new_empty(ctx.fields["steps"], *tensors[0].shape[1:]) for _ in range(2))
        _launch(False, tuple(tensors), ctx.fields | {"out": out, "out_radius": out_radius})
        return out, out_radius

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple:
        centre, _, scale, *_ = tensors = ctx.saved_tensors
        given = {
            "upstream": upstream[0].contiguous(),
            "upstream_radius": upstream[1].contiguous(),
            "out": torch.empty_like(centre),
            "out_radius": torch.empty_like(centre),
            "of_leaks": torch.zeros_like(centre[0]) if ctx.needs_input_grad[4] else None,
            "centre": scale,  # Any tensor here asks for the sums.
        }
        of_shift, of_scale = _launch(True, tensors, ctx.fields | given)
        of_leak = None if given["of_leaks"] is None else given["of_leaks"].view(-1, len(scale)).sum(0)
        return given["out"], given["out_radius"], of_scale, of_shift, of_leak, None
