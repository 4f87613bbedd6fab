"""How near a step comes to the processor's limit: its products by themselves, and the whole of it."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.speed import networks
from benchmarks.speed.panels import block_products
from benchmarks.speed.steps import Step, attack_step, interleaved, training_step
from spikeproof.nn.faster import coarse_type
from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.kernels.packing import Products
from spikeproof.nn.kernels.winograd import convolution
from spikeproof.nn.kernels.winograd.forms import FOUR_BY_FOUR, WinogradForm, form_for

PEAK_SIDE = 1536
PEAK_OPERATIONS = 2 * PEAK_SIDE**3


class LayerShape(NamedTuple):
    """A layer's forward pass as `count` products of [rows, inputs] and [inputs, outputs]."""

    count: int
    rows: int
    inputs: int
    outputs: int
    form: WinogradForm | None = None

    @property
    def operations(self) -> int:
        return 2 * self.count * self.rows * self.inputs * self.outputs

    @property
    def narrow(self) -> bool:
        return self.form is FOUR_BY_FOUR and self.inputs * self.outputs <= convolution.WIDEST_NARROW_LAYER


def layer_shapes(model: nn.Module, x: Tensor) -> list[LayerShape]:
    """What is really multiplied, which in Winograd's form is a quarter of the direct sum."""
    shapes, model = [], copy.deepcopy(model).eval()

    def note(layer: nn.Module, given: tuple[Tensor], out: Tensor) -> None:
        (outputs, inputs), rows = layer.weight.shape[:2], len(x) * len(out)
        if out.ndim == 4 and (form := form_for(rows, inputs, outputs, *out.shape[2:])):
            shapes.append(
                LayerShape(form.positions, rows * form.tiles(*out.shape[2:]), inputs, outputs, form)
            )
        else:
            shapes.append(LayerShape(1, rows * out.shape[2:].numel(), layer.weight[0].numel(), outputs))

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(note)
    with torch.no_grad():
        model(x[:1])
    return shapes


def by_library(a: Tensor, b: Tensor) -> dict[str, Step]:
    """Every way here to multiply two stacks. oneDNN gets b packed beforehand, which no training step could."""
    ways: dict[str, Step] = {"bmm": partial(torch.bmm, a, b)}
    if a.dtype == torch.float32:
        ways["numpy"] = partial(np.matmul, a.numpy(), b.numpy())
    if torch.backends.mkldnn.is_available():
        onednn = torch.ops.mkldnn
        pairs = [
            (x, onednn._reorder_linear_weight(w.T.contiguous(), len(x))) for x, w in zip(a, b, strict=True)
        ]
        ways["oneDNN"] = lambda: [onednn._linear_pointwise(x, w, None, "none", [], "") for x, w in pairs]
    # NumPy's threads go on spinning after a product, and would take the cores from whatever is timed next.
    return {name: way for name, way in ways.items() if name != "numpy" or torch.get_num_threads() == 1}


def _ours(shape: LayerShape, dtype: torch.dtype) -> Iterator[tuple[Step, Tensor, Tensor]]:
    """One slab's three products as a wide layer takes them, each with its factors as plain stacks."""
    form, rows = shape.form, min(shape.rows, convolution.TILES_PER_SLAB)
    assert form
    weight, products = torch.randn(shape.outputs, shape.inputs, 3, 3), Products(dtype, dtype)
    given, upstream = (
        convolution._positions_of(
            torch.randn(rows, form.tile, form.tile, channels).movedim(3, 1), form, form.transforms()[0], dtype
        )
        for channels in (shape.inputs, shape.outputs)
    )
    forward, backward = (convolution._wide_weights(weight, form, products, back) for back in (False, True))
    for a, b in ((given, forward), (upstream, backward), (upstream.mT, given)):
        yield partial(convolution._multiply, a, b), a.contiguous(), b.flatten(2).contiguous()


def _whole_layer(shape: LayerShape, dtype: torch.dtype) -> Step:
    """Both passes of a narrow layer, with its transforms."""
    images, upstream = (
        torch.randn(shape.rows // 4, 8, 8, channels).movedim(3, 1).to(dtype).requires_grad_()
        for channels in (shape.inputs, shape.outputs)
    )
    weight = torch.randn(shape.outputs, shape.inputs, 3, 3, requires_grad=True)
    layer = partial(convolution.convolve, images, weight, shape.form, Products(dtype, dtype))
    return lambda: torch.autograd.grad(layer(), (images, weight), upstream)


def _layer_times(shape: LayerShape, dtype: torch.dtype, rounds: int) -> Counter[str]:
    """Milliseconds for a layer's three products: ours, each library's, and those of the best for each."""
    total, slabs = Counter[str](), max(1, shape.rows / convolution.TILES_PER_SLAB)
    for ours, a, b in _ours(shape, dtype):
        ms = interleaved(by_library(a, b) | ({} if shape.narrow else {"spikeproof": ours}), rounds)
        ms["best library"] = min(time for side, time in ms.items() if side != "spikeproof")
        total.update({side: slabs * time for side, time in ms.items()})
    if shape.narrow:
        layer = _whole_layer(shape, dtype)
        in_slabs = patch.object(convolution, "WIDEST_NARROW_LAYER", 0)(layer)
        alone = block_products(shape.rows, shape.inputs, shape.outputs, dtype)
        sides = {"spikeproof": alone, "with the transforms": layer, "with them, in slabs": in_slabs}
        total.update(interleaved(sides, rounds))
    return total


def products(network: str, rounds: int, device: str) -> dict:
    """GFLOP/s over the products of a training step's layers in Winograd's form."""
    record, shapes = {}, layer_shapes(networks.ours(network), networks.batch()[0])
    for narrow, dtype in itertools.product((False, True), dict.fromkeys((torch.float32, coarse_type()))):
        if chosen := [shape for shape in shapes if shape.form and shape.narrow == narrow]:
            total = sum((_layer_times(shape, dtype, rounds) for shape in chosen), Counter[str]())
            operations = 3 * sum(shape.operations for shape in chosen)
            rates = {side: round(operations / ms / 1e6) for side, ms in total.items()}
            record[f"{'narrow' if narrow else 'wide'} layers, {_name(dtype)}"] = rates
    return {"gflops": record}


def _at_peak(dtype: torch.dtype) -> dict[str, Step]:
    """A square product and a direct convolution, each of `PEAK_OPERATIONS`."""
    square, count = torch.randn(1, PEAK_SIDE, PEAK_SIDE).to(dtype), PEAK_OPERATIONS // (18 * 128**2 * 16**2)
    images, weight = (
        torch.randn(shape).to(dtype, memory_format=torch.channels_last)
        for shape in ((count, 128, 18, 18), (128, 128, 3, 3))
    )
    return by_library(square, square) | {"convolution": partial(torch.conv2d, images, weight)}


def shares(network: str, rounds: int, device: str) -> dict:
    """Each step's time, and the share of it that its multiplications would take at the measured peak."""
    model, (x, y), coarse = networks.ours(network), networks.batch(), coarse_type()
    first, *others = (shape.operations for shape in layer_shapes(model, x))
    fresh: Callable[[], nn.Module] = partial(copy.deepcopy, model)
    one_pass, training = first + sum(others), 2 * first + 3 * sum(others)  # An image needs no gradient there.
    cases = {"training": (training_step(fresh(), x, y), [(torch.float32, training)])}
    if coarse != torch.float32:
        cases["training, bfloat16"] = training_step(fresh(), x, y, coarse), [(coarse, training)]
    for rule in ("arctan", "assg"):
        work = [(torch.float32, one_pass), (coarse, one_pass)]
        cases[f"attack, {rule}"] = attack_step(fresh(), GradientRun(rule), x, y), work
    steps, dtypes = {name: step for name, (step, _) in cases.items()}, {torch.float32, coarse}
    for dtype in dtypes:
        steps |= {f"{dtype} {name}": way for name, way in _at_peak(dtype).items()}
    ms = interleaved(steps, rounds)
    peaks = {
        dtype: PEAK_OPERATIONS / min(time for name, time in ms.items() if name.startswith(str(dtype)))
        for dtype in dtypes
    }
    return {
        "peak_gflops": {_name(dtype): round(peak / 1e6) for dtype, peak in peaks.items()},
        "ms": {name: ms[name] for name in cases},
        "share": {
            name: round(sum(operations / peaks[dtype] for dtype, operations in work) / ms[name], 3)
            for name, (_, work) in cases.items()
        },
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
