"""The allowance for rounding, and the ways of running a model that stay within it.

A result that passes through n roundings, of relative size at most u each, is off by at most
γ(n)·Σ|terms| with γ(n) = nu / (1 − nu), in whatever order the terms are added, and with or without fused
multiply-adds (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).
"""

import os
import platform
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.graph import Graph, NotUnderstood
from spikeproof.graph.bounds.interval import ANY, Interval
from spikeproof.graph.layers import Conv

# No value of a certified sample exceeds this, so that no partial sum can overflow.
LARGEST = 2.0**50
# This covers underflow, also where a processor flushes tiny numbers to zero.
SMALLEST = 2.0**-38
X86 = ("x86_64", "amd64")


@dataclass(frozen=True)
class Arithmetic:
    """`unit` is the largest relative error of one operation of the model. With 0, nothing is allowed for."""

    unit: float
    rounds_input: bool = False  # Until a `Round` layer, the model computes in float32 all the same.

    def share(self, roundings: int) -> float:
        """γ for so many roundings and one more, which covers the float64 arithmetic of the bounds themselves."""
        worst = (roundings + 1) * self.unit
        if worst > 0.5:
            raise NotUnderstood(
                f"has a sum of {roundings:,} terms, too long to bound its rounding in float32"
            )
        return worst / (1 - worst)

    def error(self, size: Tensor, roundings: int) -> Tensor:
        """How far so many roundings can move a sum whose terms have absolute values that add up to `size`."""
        return self.share(roundings) * size + SMALLEST

    def widen(self, x: Interval, roundings: int) -> Interval:
        """`x` with room for the error that each entry brings to such a sum, which no `span` may cut off."""
        if not self.unit:
            return x
        singles = x.singles and self.widen(x.singles, roundings)
        return replace(x, radius=x.radius + self.error(x.size(), roundings), span=ANY, singles=singles)


EXACT = Arithmetic(0.0)
INTEGERS = Arithmetic(0.0, rounds_input=True)
FLOAT32 = Arithmetic(2.0**-24)


def arithmetic_of(graph: Graph, x: Tensor) -> tuple[Arithmetic, str | None]:
    """The allowance for running `graph` on `x` with PyTorch as it is set now, and what it leaves uncovered."""
    if graph.whole_numbers:
        return INTEGERS, None
    if x.device.type != "cpu":
        return FLOAT32, (
            f"The certificate was proved on the CPU, for float32 with sums in any order. On {x.device.type} it "
            "holds only while convolutions take neither TF32 nor Winograd's or Fourier's form."
        )
    onednn = torch.backends.mkldnn
    settings = [part.fp32_precision for part in (onednn.matmul, onednn.conv)]  # type: ignore[attr-defined]
    settings += [os.environ.get(f"{name}_DEFAULT_FPMATH_MODE", "strict") for name in ("ONEDNN", "DNNL")]
    if reduced := [mode for mode in settings if mode.lower() not in ("none", "ieee", "strict")]:
        raise NotUnderstood(
            f"PyTorch is set to compute float32 products in {reduced[0]}, and a certificate covers only "
            "full float32 and float64."
        )
    filters = [node.layer.weight.shape[1:] for node in graph.nodes if isinstance(node.layer, Conv)]
    if x.dtype == torch.float32 and (1, 3, 3) in filters and platform.machine().lower() not in X86:
        raise NotUnderstood(
            f"On {platform.machine()}, PyTorch may give a 3×3 convolution of single channels Winograd's form, "
            "which a certificate does not cover. Run the model in float64, or on an x86 processor."
        )
    direct = onednn.is_available() and onednn.enabled
    winograd = not direct and torch._C._get_nnpack_enabled() and torch.backends.nnpack.is_available()
    if winograd and x.dtype == torch.float32 and filters:
        return FLOAT32, (
            "The certificate is for the model without NNPACK, whose Winograd form this PyTorch gives to large "
            "batches. Deploy it within torch.backends.nnpack.flags(enabled=False)."
        )
    return FLOAT32, None
