"""Faster forms of convolutions and dense layers, whose rounding flips a spike now and then.

A layer may take one in train mode, and while an attack proposes. It never does where a model is scored or
certified. The shape and the processor choose the form, so a seed gives one result on one machine.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeproof.nn.backend import device_kernel, kernel_takes
from spikeproof.nn.kernels import dense, direct, processor, tensor_cores
from spikeproof.nn.kernels.packing import Products
from spikeproof.nn.kernels.winograd.forms import WinogradForm, form_for
from spikeproof.nn.modes import unobserved

Sizes = int | Sequence[int]
PADDED_CHANNELS = 16


class FasterForms:
    """Lets layers in eval mode take their faster form. No weight may change while one of these lives.

    With `coarse`, the backward pass multiplies in bfloat16 where the processor has it. An attack needs only its
    gradient's direction, but tips neurons by less than bfloat16 can tell, so the forward pass stays in float32.
    """

    def __init__(self, coarse: bool = False) -> None:
        self.coarse = coarse
        self.products = Products(backward=coarse_type() if coarse else torch.float32, kept={})

    def differed(self, device: torch.device) -> bool:
        """Whether any pass so far may have differed from the model's own. A GPU's may be replayed unseen."""
        return bool(self.products.kept) or (self.coarse and tensor_cores.serves(device))

    @contextmanager
    def allowed(self) -> Iterator[None]:
        token = _allowing.set(self)
        try:
            yield
        finally:
            _allowing.reset(token)


_allowing: ContextVar[FasterForms | None] = ContextVar("faster_forms", default=None)


def coarse_type(device: torch.device | None = None) -> torch.dtype:
    """The cheapest type for a product's factors on that GPU, or else on this processor."""
    fast = (device and tensor_cores.serves(device)) or processor.multiplies_bfloat16()
    return torch.bfloat16 if fast else torch.float32


def products_name(device: torch.device) -> str:
    """For a record: what takes the float32 products of the faster forms, where a layer has one."""
    if tensor_cores.serves(device):
        return "cuDNN"
    if device.type != "cpu" or device_kernel(device) != "numba" or not torch.backends.mkl.is_available():
        return "none"
    return "numba and oneDNN" if processor.mkl_lags() else "numba and MKL"


def allowed_products() -> Products:
    """How products are taken within the innermost `FasterForms.allowed`, or else in training."""
    return allowing.products if (allowing := _allowing.get()) else Products()


def is_coarse() -> bool:
    """Whether the pass at hand may take its gradient from bfloat16."""
    return not torch.compiler.is_compiling() and allowed_products().backward == torch.bfloat16


def in_search() -> bool:
    """Whether the pass at hand is one of the audit's own searches."""
    return not torch.compiler.is_compiling() and bool((allowing := _allowing.get()) and allowing.coarse)


def faster_call(layer: object, x: Tensor) -> Tensor | None:
    """`layer(x)` in a faster form, or None unless it is a layer that has one and may take it."""
    if torch.compiler.is_compiling() or type(layer) not in (nn.Conv2d, nn.Linear):
        return None
    assert isinstance(layer, nn.Conv2d | nn.Linear)
    allowing, replaced = _allowing.get(), "forward" in vars(layer) or "_conv_forward" in vars(layer)
    if not (layer.training or allowing) or replaced or not unobserved(layer):
        return None
    if in_search() and torch.is_autocast_enabled("cpu"):
        return None  # In bfloat16, a faster forward pass would stray too far from the one that is scored.
    products = allowed_products()
    if isinstance(layer, nn.Linear):
        return faster_linear(x, layer.weight, layer.bias, products)
    if layer.padding_mode != "zeros":
        return None
    if in_search() and tensor_cores.serves(x.device):
        return tensor_cores.convolve(x, layer)
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    return faster_conv2d(x, layer.weight, layer.bias, geometry, products)


def with_more_channels(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros pad an image's few channels, for which cuDNN's deterministic weight gradient can take most of a step."""
    missing = (0, 0, 0, 0, 0, PADDED_CHANNELS - x.shape[1])
    return (F.pad(x, missing), F.pad(weight, missing)) if x.shape[1] < 4 else (x, weight)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d` for a training pass."""
    out = faster_conv2d(x, weight, bias, (stride, padding, dilation, groups), Products())
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups) if out is None else out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a training pass."""
    out = faster_linear(x, weight, bias, Products())
    return F.linear(x, weight, bias) if out is None else out


def faster_linear(x: Tensor, weight: Tensor, bias: Tensor | None, products: Products) -> Tensor | None:
    # Under autocast, PyTorch itself gives the products to oneDNN.
    if not _takes(x, weight, bias) or torch.is_autocast_enabled("cpu") or x.shape[-1:] != weight.shape[1:]:
        return None
    gains = dense.gains(x.shape[:-1].numel(), weight, products.backward)
    return dense.linear(x, weight, bias, products) if gains else None


def faster_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple, products: Products
) -> Tensor | None:
    """`geometry` is the stride, padding, dilation and groups."""
    if not _takes(x, weight, bias):
        return None
    if (form := winograd_form(x.shape, weight, geometry, products)) is None:
        fixed = not weight.requires_grad and (bias is None or not bias.requires_grad)
        gains = fixed and x.requires_grad and direct.gains(x.shape, weight, geometry, products)
        return direct.convolve(x, weight, bias, geometry, products) if gains else None
    if torch.is_autocast_enabled("cpu"):
        if torch.get_autocast_dtype("cpu") != coarse_type() or processor.has_matrix_unit():
            return None
        x, products = x.bfloat16(), products._replace(forward=torch.bfloat16, backward=torch.bfloat16)
    from spikeproof.nn.kernels.winograd.convolution import convolve  # Numba takes a while to import.

    out = convolve(x, weight, form, products)
    return out if bias is None else out + bias.to(out.dtype)[:, None, None]


def winograd_form(
    shape: Sequence[int], weight: Tensor, geometry: tuple, products: Products
) -> WinogradForm | None:
    """The form, if any, that speeds up this convolution of images of this shape."""
    stride, padding, dilation, groups = geometry
    ones = (1, (1, 1), [1, 1])
    plain = stride in ones and padding in (*ones, "same") and dilation in ones and groups == 1
    if not plain or len(shape) != 4 or weight.shape[1:] != (shape[1], 3, 3):
        return None
    return form_for(shape[0], shape[1], len(weight), shape[2], shape[3], kept=products.kept is not None)


def _takes(x: Tensor, *parameters: Tensor | None) -> bool:
    return (
        x.is_cpu
        and all(p is None or (p.is_cpu and p.dtype == torch.float32) for p in parameters)
        and (x.dtype == torch.float32 or torch.is_autocast_enabled("cpu"))
        and kernel_takes(x)
        and not torch.jit.is_tracing()
        and not torch.compiler.is_compiling()
        # Other libraries' matrix products have not been measured.
        and torch.backends.mkl.is_available()
    )
