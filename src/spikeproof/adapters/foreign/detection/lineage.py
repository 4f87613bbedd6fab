"""Following what each tensor of a pass was made from, which is enough to tell a spike from a mask."""

from collections.abc import Hashable, Iterable
from functools import reduce
from operator import or_
from typing import NamedTuple

from torch import Tensor, nn

from spikeproof.adapters.foreign.intercept import tensors_in

WEIGHTED = ("conv", "linear", "bilinear", "matmul", "mm", "bmm", "addmm", "einsum", "lstm", "gru", "rnn_")
GATING = {
    *("mul", "multiply", "div", "where", "masked_fill", "masked_select", "getitem", "setitem", "index_put"),
    *("gather", "scatter", "index_select", "take_along_dim", "max_unpool1d", "max_unpool2d", "max_unpool3d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
CASTS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16"),
    *("long", "int", "short", "char", "byte", "bool"),
}
RANDOM = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "uniform", "normal"}
# These take only the shape, type or device from their other arguments.
FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class TensorOrigin(NamedTuple):
    """What a tensor depends on.

    `weights`, `carries` and `ancestors` are sets, stored as integers so that a union is cheap. Bit k of `weights`
    stands for the k-th weight tensor that the pass has used, and bit k of the others for its k-th activation.
    """

    varies: bool = False  # It depends on the model's input.
    analog: bool = False  # It does so by some path that passes no binary activation after the last weights.
    random: bool = False  # It depends on random numbers.
    weights: int = 0  # The last weights on each path from the input.
    carries: int = (
        0  # The activations since those weights, except for those that only masked their own input.
    )
    ancestors: int = 0  # All activations that it depends on.


class Lineage:
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        # Holding each tensor keeps its id from being used again.
        self._origins: dict[int, tuple[Tensor, TensorOrigin]] = {}
        self._weight_bits: dict[Hashable, int] = {}
        self._latest = TensorOrigin(varies=True, analog=True)
        self.consumed = 0  # Activations that were fed to weights.
        # State that has a history was left by an earlier call, and so depends on an input.
        held = (tensor for tensor in (*model.buffers(), *_attributes(model)) if tensor.grad_fn is None)
        for tensor in (*model.parameters(), *held):
            self.set(tensor, TensorOrigin())
        self.set(x, self._latest)

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._origins

    def of(self, tensor: Tensor) -> TensorOrigin:
        """A tensor that was never seen, as from TorchScript or NumPy, may depend on all that came before."""
        if self.knows(tensor):
            return self._origins[id(tensor)][1]
        return self._latest if tensor.ndim > 1 else TensorOrigin()

    def set(self, tensor: Tensor, origin: TensorOrigin) -> None:
        self._origins[id(tensor)] = tensor, origin
        if origin.ancestors & ~self._latest.ancestors:
            self._latest = self._latest._replace(ancestors=self._latest.ancestors | origin.ancestors)

    def follow(self, name: str, operands: list[Tensor], module: str) -> TensorOrigin:
        """The origin of the result of the operation `name`, called in the submodule `module`."""
        origins = [self.of(tensor) for tensor in (operands[:1] if name in FIRST_ONLY else operands)]
        if name in RANDOM and not (name == "normal" and any(origin.varies for origin in origins)):
            return TensorOrigin(random=True)
        if name.endswith("_like") or name.startswith("new_"):
            return TensorOrigin()
        origin = merge(origins)
        if origin.varies and name.startswith(WEIGHTED):
            return self._weighted(origin, operands, module)
        if name in GATING and origin.analog:
            analog = merge(each for each in origins if each.analog)
            # Spikes that gate the output of other weights than their own are a signal, as in attention.
            # So are spikes that get their height from a summary of their membranes, as in XNOR-Net.
            size = max(tensor.numel() for tensor, each in zip(operands, origins, strict=True) if each.analog)
            gates = (
                each
                for tensor, each in zip(operands, origins, strict=True)
                if name == "mul" and (each.weights & ~analog.weights or tensor.numel() > size)
            )
            return origin._replace(carries=merge([analog, *gates]).carries)
        return origin

    def _weighted(self, origin: TensorOrigin, operands: list[Tensor], module: str) -> TensorOrigin:
        self.consumed |= origin.carries
        weight = next((tensor for tensor in operands if not self.of(tensor).varies), None)
        # A weight that is computed, as a standardized one is, is a new tensor at every step.
        name = id(weight) if isinstance(weight, nn.Parameter) else (module, getattr(weight, "shape", None))
        bit = self._weight_bits.setdefault(name, 1 << len(self._weight_bits))
        self._latest = self._latest._replace(weights=bit)
        return origin._replace(analog=True, weights=bit, carries=0)


def merge(origins: Iterable[TensorOrigin]) -> TensorOrigin:
    return reduce(lambda a, b: TensorOrigin(*map(or_, a, b)), set(origins), TensorOrigin())


def _attributes(model: nn.Module) -> list[Tensor]:
    return [tensor for module in model.modules() for tensor in tensors_in(list(vars(module).values()))]
