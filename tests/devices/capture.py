"""CUDA graphs on a CPU: a capture notes PyTorch's operators, and a replay runs them on the same memory.

It is as strict as the real thing. A capture computes nothing and may not read a value. A replay runs no
Python, keeps no outside tensor alive, and draws only from registered generators.
"""

import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Address:
    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self.storage() is not None, "The graph uses memory that has been freed."
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def waits(operator, arguments):
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    # The last is a tensor made from Python's numbers, which a GPU would be sent.
    return WAITING & set(operator.tags) or operator is torch.ops.aten.lift_fresh.default


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.own, self.before, self.replays = [], {}, {}, 0
        self.generators = [torch.default_generator]

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Which spares the import of the compiler.

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def pool(self):
        return self

    def reset(self):
        self.calls = self.own = None

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named = named or {}
        if waits(operator, arguments):
            raise RuntimeError(f"{operator} waits for the device.")
        if (drawn := named.get("generator")) and drawn._cdata not in [g._cdata for g in self.generators]:
            raise RuntimeError("The generator is not registered.")
        given = {
            id(storage): storage for storage in map(Tensor.untyped_storage, tensors_in((arguments, named)))
        }
        for key in given.keys() - self.own.keys() - self.before.keys():
            self.before[key] = given[key], given[key].clone()
        result = operator(*arguments, **named)
        made = [
            tensor if id(tensor.untyped_storage()) not in given else None for tensor in tensors_in(result)
        ]
        self.own |= {id(t.untyped_storage()): t.untyped_storage() for t in made if t is not None}
        if not operator.is_view:
            self.calls.append((operator, *tree_map_only(Tensor, Address, (arguments, named, made))))
        return result

    @contextmanager
    def capture(self, *_, **__):
        states = [generator.get_state() for generator in self.generators]
        try:
            with self:
                yield
        finally:
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)
            for storage, values in self.before.values():
                storage.copy_(values)
            for storage in self.own.values():
                storage.fill_(255)  # NaN as a float.
            self.before = {}

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, *call in self.calls:
            arguments, named, made = tree_map_only(Address, Address.tensor, call)
            for place, values in zip(made, tensors_in(operator(*arguments, **named)), strict=True):
                if place is not None:
                    place.copy_(values)


def install(monkeypatch):
    """Put the stand-in into `torch.cuda`. Gives the list that every graph joins."""
    graphs = []
    for name, replacement in {
        "CUDAGraph": lambda: graphs.append(Graph()) or graphs[-1],
        "graph": Graph.capture,
        "Stream": lambda _: None,
        "stream": nullcontext,
        "synchronize": lambda _=None: None,
        "get_sync_debug_mode": int,
        "set_sync_debug_mode": lambda _: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    # Each would take a tenth of a second.
    monkeypatch.setattr("spikeproof.cuda_capture.gc.collect", int)
    return graphs
