"""A GPU on a CPU: the values are real, and the rules are those of `cuda` or `mps`.

Each storage knows its side. An operator refuses tensors or a generator from the other side, and NumPy refuses
the device's. `mps` has no float64, and lacks each operator for which PyTorch's own table lists no kernel there.

Python's calls name the two sides as the CPUs with the indices 1 and 2, which PyTorch hands on to the operators.
"""

import pkgutil
import re
import traceback
import weakref
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib import import_module
from importlib.resources import files
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # It takes stock of torch's functions, and must not find ours.
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import spikeproof
from spikeproof.graph.tracing.calls import RULES
from tests.devices import capture

# spikeproof tells a model's calls apart by the first frame that is not PyTorch's.
__name__ = "torch.stand_in"

aten, CPU = torch.ops.aten, torch.device("cpu")
DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu", 2)
EITHER = "made by PyTorch's own C++, like some tensor that it was given"
MAKERS = ["arange", "empty", "empty_strided", "eye", "full", "linspace", "logspace", "ones", "zeros"]
MAKERS += ["normal", "rand", "randint", "randn", "randperm", "scalar_tensor", "tril_indices", "triu_indices"]
MAKERS_OF_THE_LIKE = [
    f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
]
METHODS = ("new_empty", "new_full", "new_ones", "new_zeros")
PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device}
CROSSING = {aten.copy_, aten._foreach_copy_, aten.set_, aten._has_compatible_shallow_copy_type}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
real_storage, real_to, RealGenerator = Tensor.untyped_storage, Tensor.to, torch.Generator


def side_of(tensor):
    with torch._C.DisableTorchFunction():
        return _side(tensor)


def _side(tensor):
    try:
        return real_storage(tensor).__dict__.get("side", HOST)
    except NotImplementedError:  # A sparse tensor, or one of `torch.func`.
        wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return _side(torch._C._functorch.get_unwrapped(tensor)) if wrapped else EITHER


def tensors_in(values):
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += tensors_in(value)
        elif type(value) not in PLAIN and isinstance(value, Tensor):
            found.append(value)
    return found


@cache
def missing_on_mps():
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = dict(re.findall(r"^- func: ([\w.]+)\((.*?)(?=^- func|\Z)", table, re.M | re.S))
    keys = {name: " ".join(re.findall(r"^    ([\w, ]+):", entry, re.M)) for name, entry in entries.items()}
    for name, entry in entries.items():
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            keys[name] += " " + keys[delegate[1]]
    # An operator that only a CPU has was chosen because the values really are on one.
    return {
        f"aten::{name}"
        for name, found in keys.items()
        if re.search(r"\bCUDA\b", found) and not re.search(r"\bMPS\b|Composite", found)
    }


class Rules(TorchDispatchMode):
    """`broken` lists each error with its place, since spikeproof may catch one and quietly do less."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.broken, self.calls = torch.device(kind, 0), [], 0
        self.generators = weakref.WeakValueDictionary()
        self.missing = missing_on_mps() if kind == "mps" else set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def refuse(self, error):
        frames = [frame for frame in traceback.extract_stack() if "/src/spikeproof/" in frame.filename]
        places = [f"{frame.filename.rpartition('/spikeproof/')[2]}:{frame.lineno}" for frame in frames[-3:]]
        self.broken.append(f"{error} At {', '.join(places)}")
        raise error

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named = named or {}
        with torch._C.DisableTorchFunction():
            if operator.is_view or operator.overloadpacket in CROSSING:
                return operator._op(*arguments, **named)
            if (wanted := named.get("device")) is not None and wanted.index:
                side, named = DEVICE if wanted == DEVICE else HOST, named | {"device": CPU}
            else:
                side = self.side_for(operator, arguments, tensors_in((*arguments, *named.values())))
            drawn = None if side is EITHER else named.get("generator")
            if drawn is not None and (drawn._cdata in self.generators) != (side is DEVICE):
                self.refuse(RuntimeError(f"The generator of {operator} is on another device."))
            if side is DEVICE:
                self.calls += 1
                if operator._name in self.missing:
                    self.refuse(NotImplementedError(f"{operator} is not implemented for MPS."))
            result = operator._op(*arguments, **named)
            for tensor in () if side is HOST else tensors_in([result]):
                if tensor.layout is torch.strided:
                    real_storage(tensor).side = side
                if self.missing and side is DEVICE and tensor.dtype is torch.float64:
                    self.refuse(TypeError(f"MPS has no float64 for {operator}."))
        return result

    def side_for(self, operator, arguments, given):
        sides = [_side(tensor) for tensor in given]
        if not any(side is DEVICE for side in sides):
            return HOST if any(side is HOST for side in sides) else EITHER
        # Single numbers may come from the host, and so may the indices into a tensor on the device.
        for place, tensor in enumerate(given):
            if sides[place] is HOST:
                indices = arguments[1] if operator.overloadpacket in INDEXING else ()
                written = not place and (indices or operator._schema.is_mutable)
                if (written or tensor.ndim) and not any(tensor is index for index in indices):
                    self.refuse(RuntimeError(f"{operator} expected all tensors to be on the same device."))
        return DEVICE

    def side_named(self, device):
        kind = torch.device("cuda" if isinstance(device, int) else device).type
        return DEVICE if kind == self.device.type else HOST if kind == "cpu" else device


def _tensor_patches(rules):
    def to(tensor, *arguments, copy=False, **named):
        if torch.overrides.has_torch_function((tensor,)):
            options = named | ({"copy": True} if copy else {})
            return torch.overrides.handle_torch_function(to, (tensor,), tensor, *arguments, **options)
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (arguments[0].device, arguments[0].dtype, *arguments[1:])
        device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **named)
        here = side_of(tensor)
        there = here if device is None else rules.side_named(device)
        stays = there == here or (here == EITHER and there == DEVICE)
        moved = real_to(tensor, None if stays else there, dtype, copy=copy, memory_format=layout)
        if not stays and moved.grad_fn:
            moved.grad_fn.register_hook(
                lambda found, _: tuple(g if g is None else real_to(g, here) for g in found)
            )
        return moved

    def cpu(tensor):
        if torch.overrides.has_torch_function((tensor,)):
            return torch.overrides.handle_torch_function(cpu, (tensor,), tensor)
        return to(tensor, "cpu")

    def numpy(tensor, *, force=False, real=Tensor.numpy):
        if side_of(tensor) == DEVICE and not force:
            rules.refuse(TypeError(f"Can't convert a tensor on {rules.device} to NumPy."))
        return real(tensor, force=force)

    def deep_copy(tensor, memo, real=Tensor.__deepcopy__):
        if side_of(tensor) == HOST or not tensor.is_leaf:
            return real(tensor, memo)
        return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

    def new_tensor(tensor, data, dtype=None, device=None, **named):
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **named)

    return {
        "to": to,
        "cpu": cpu,
        "numpy": numpy,
        "new_tensor": new_tensor,
        "__deepcopy__": deep_copy,
        "device": property(lambda tensor: CPU if side_of(tensor) == HOST else rules.device),
        "is_cpu": property(lambda tensor: side_of(tensor) == HOST),
        f"is_{rules.device.type}": property(lambda tensor: side_of(tensor) != HOST),
        **{name: _placing(rules, getattr(Tensor, name), None) for name in METHODS},
    }


def _placing(rules, make, default):
    @wraps(make)
    def placed(*arguments, device=None, **named):
        given = default is None or any(isinstance(argument, Tensor) for argument in arguments)
        if device is None and (given or "out" in named):
            return make(*arguments, **named)
        return make(*arguments, device=rules.side_named(device or default), **named)

    return placed


def _from_data(make):
    @wraps(make)
    def moved(data, dtype=None, device=None, requires_grad=False, **named):
        data = data.to(device) if isinstance(data, Tensor) and device is not None else data
        tensor = make(data, dtype=dtype, **named)
        tensor = tensor if device is None else tensor.to(device)
        return tensor.requires_grad_() if requires_grad else tensor

    return moved


def _generator_class(rules):
    class Generator(RealGenerator):
        def __new__(cls, device="cpu"):
            generator = super().__new__(cls, "cpu")
            if rules.side_named(device) == DEVICE:
                rules.generators[generator._cdata] = generator
            return generator

        def __init__(self, device="cpu"):
            pass

        @property
        def device(self):
            return rules.device if self._cdata in rules.generators else CPU

    return Generator


@cache
def _import_everything():
    """A module that was first imported within the block would keep the patches."""
    for module in pkgutil.walk_packages(spikeproof.__path__, "spikeproof."):
        if not module.name.endswith(("__main__", "kernels.gpu")) and ".reporting." not in module.name:
            with suppress(ImportError):  # Of an extra.
                import_module(module.name)


@contextmanager
def stand_in(kind):
    """Within the block this machine has one device of that `kind`, which is the default. Gives its `Rules`."""
    _import_everything()
    rules, gib = Rules(kind), 1 << 30
    patches = {
        Tensor: _tensor_patches(rules),
        torch: {
            **{name: _placing(rules, getattr(torch, name), "cpu") for name in MAKERS},
            **{name: _placing(rules, getattr(torch, name), None) for name in MAKERS_OF_THE_LIKE},
            **{name: _from_data(getattr(torch, name)) for name in ("tensor", "as_tensor")},
            "Generator": _generator_class(rules),
        },
        torch.accelerator: {
            "current_accelerator": lambda check_available=False: torch.device(kind),
            "current_stream": lambda *_: SimpleNamespace(is_capturing=bool),
            "device_count": lambda: 1,
            "synchronize": lambda *_: None,
        },
        getattr(torch, kind): {
            "get_rng_state": lambda *_: torch.get_rng_state(),
            "set_rng_state": lambda state, *_: torch.set_rng_state(state),
            "synchronize": lambda *_: None,
        },
    }
    if kind == "cuda":
        # A pass takes a GiB, so the batches stay small.
        patches[torch.cuda] |= {
            "get_device_name": lambda *_: "Stand-in",
            "get_device_properties": lambda *_: SimpleNamespace(total_memory=16 * gib),
            "max_memory_allocated": lambda *_: gib,
            "mem_get_info": lambda *_: (16 * gib, 16 * gib),
            **dict.fromkeys(("memory_allocated", "memory_reserved", "reset_peak_memory_stats"), lambda *_: 0),
        }
    with pytest.MonkeyPatch.context() as patch:
        # The tracer knows a call by its function.
        for name in ("to", "cpu"):
            if getattr(Tensor, name) in RULES:
                patch.setitem(RULES, patches[Tensor][name], RULES[getattr(Tensor, name)])
        for owner, replacements in patches.items():
            for name, replacement in replacements.items():
                patch.setattr(owner, name, replacement)
        if kind == "cuda":
            rules.graphs = capture.install(patch)
            # The kernels for a GPU have their own tests, under Triton's interpreter.
            patch.setattr("spikeproof.nn.backend._passes_check", lambda _: False)
        with rules:
            yield rules
