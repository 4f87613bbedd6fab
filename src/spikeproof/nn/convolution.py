"""When a convolution may take a faster form, whose rounding flips a spike now and then.

It may in train mode, and while an attack proposes. It never does where a model is scored or certified.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from spikeproof.nn.backend import kernel_takes
from spikeproof.nn.kernels import winograd
from spikeproof.nn.kernels.winograd_forms import WinogradForm, form_for
from spikeproof.nn.modes import unobserved


class FastConvolutions:
    """Lets convolutions in eval mode take their faster form. No weight may change while one of these lives."""

    def __init__(self) -> None:
        self._transformed: dict[tuple[nn.Conv2d, WinogradForm], winograd.WeightPositions] = {}

    @property
    def used(self) -> bool:
        """Whether any pass so far may have differed from the model's own."""
        return bool(self._transformed)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        token = _allowing.set(self)
        try:
            yield
        finally:
            _allowing.reset(token)

    def transformed(self, conv: nn.Conv2d, form: WinogradForm) -> winograd.WeightPositions:
        if (conv, form) not in self._transformed:
            self._transformed[conv, form] = winograd.transform_weight(conv.weight, form)
        return self._transformed[conv, form]


_allowing: ContextVar[FastConvolutions | None] = ContextVar("fast_convolutions", default=None)


def fast_convolution(layer: object, images: Tensor) -> Tensor | None:
    """`layer(images)` in a faster form, or None unless it is a convolution that has one and may take it."""
    if torch.compiler.is_compiling() or type(layer) is not nn.Conv2d:
        return None
    allowing = _allowing.get()
    if not (layer.training or allowing) or not _is_plain(layer):
        return None
    if (form := faster_form(images, layer.weight)) is None:
        return None
    out = winograd.convolve(
        images, layer.weight, form, allowing.transformed(layer, form) if allowing else None
    )
    return out if layer.bias is None else out + layer.bias[:, None, None]


def faster_form(images: Tensor, weight: Tensor) -> WinogradForm | None:
    """The form, if any, that speeds up a 3×3 convolution of these with a stride and a border of 1."""
    if not _on_numba(images, weight) or weight.shape[1:] != (images.shape[1], 3, 3):
        return None
    count, channels, height, width = images.shape
    return form_for(count, channels, len(weight), height, width)


def _is_plain(conv: nn.Conv2d) -> bool:
    geometry = conv.weight.shape[2:], conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    replaced = "forward" in vars(conv) or "_conv_forward" in vars(conv)
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and unobserved(conv) and not replaced


def _on_numba(images: Tensor, weight: Tensor) -> bool:
    return (
        all(t.is_cpu and t.dtype == torch.float32 and t.ndim == 4 for t in (images, weight))
        and kernel_takes(images)
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
        # The matrix products have been measured only with MKL.
        and torch.backends.mkl.is_available()
    )
