"""Starting every pass from a fresh state, and leaving the user's model with the state that it had."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.nn.gradients import SpikingLayer
from spikeproof.nn.random import RandomLayer

RESETS = ("reset_mem", "reset", "reset_state", "reset_states", "reset_hidden", "reset_membrane")
# What PyTorch keeps in every module. Of this only the buffers can be a neuron's state.
_MACHINERY = frozenset(vars(nn.Module()))
# The audit itself sets the draws and the gradient of our layers, in a user's subclass too.
_SET_BY_THE_AUDIT = _MACHINERY | {"seed", "salt", "draws", "held", "swapped", "detach_reset"}
_SEQUENCES = (list, tuple, deque)

Attributes = dict[nn.Module, tuple[dict[str, Any], dict[str, Any]]]  # The plain ones, and the buffers.


class FreshState:
    """The model's attributes just after a reset. No library is imported, and no other model is touched."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {
            module: name for name, module in model.named_modules() if not _is_from(module, "spikeproof.")
        }
        with _holding(_attributes(self._names)):
            self._resettable = [module for module in self._names if _reset(module)]
            self._fresh = _attributes(self._names)
        self._changing: dict[nn.Module, set[str]] = {}
        self._learnt: dict[nn.Module, set[str]] = {}  # Stored buffers that are no state, such as statistics.
        self._learning = True

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Afterwards no module holds the pass's tensors, and with them its graph."""
        with _holding(self._fresh, self._learnt):
            before = {module: _fingerprint(module) for module in self._fresh} if self._learning else {}
            yield
            for module, prints in before.items():
                if changed := {name for name, *_ in prints.keys() ^ _fingerprint(module).keys()}:
                    self._changing.setdefault(module, set()).update(changed)

    def reset(self) -> None:
        """Within a pass: what the model's own reset methods do."""
        for module in self._resettable:
            _reset(module)

    @property
    def changes(self) -> bool:
        """Whether a pass has been seen to leave anything behind."""
        return bool(self._changing)

    @property
    def needs_reset(self) -> bool:
        """Whether a pass leaves something behind for a reset method to clear."""
        return any(part in self._changing for module in self._resettable for part in module.modules())

    def without_reset(self) -> list[str]:
        """What passes were seen to change, in modules that have no reset method if there are any."""
        modules = [module for module in self._changing if module not in self._resettable] or self._changing
        return [f"{self._names[m]}.{name}".lstrip(".") for m in modules for name in sorted(self._changing[m])]

    def settle(self) -> AbstractContextManager[None]:
        """From now on renew only modules that passes were seen to change. The rest is put back after the block.

        One with a reset method is renewed too, since it may keep state only in training, as a dropout's mask is.
        """
        self._fresh = {module: self._fresh[module] for module in (*self._changing, *self._resettable)}
        self._learnt = {
            module: set(buffers) - self._changing.get(module, set()) - _unstored(module)
            for module, (_, buffers) in self._fresh.items()
        }
        self._learning = False
        return _holding(_attributes(self._names))


@contextmanager
def on_copies(model: nn.Module) -> Iterator[None]:
    """Passes start from the model's present state, and leave neither it nor the running statistics changed."""
    attributes = _attributes(model.modules())
    with _holding(attributes):
        for module, (plain, buffers) in attributes.items():
            for name, value in (plain | buffers).items():
                for before, copy in zip(_tensors(value), _tensors(getattr(module, name)), strict=True):
                    if before.requires_grad and copy is not before and not copy.requires_grad:
                        # No leaf, so that the model may write to it.
                        copy.add_(copy.new_zeros(()).requires_grad_())
        yield


def state_pattern(model: nn.Module) -> tuple:
    """Each module's mode, and whether its state has a gradient. A call takes the same course while this stays."""
    return tuple(
        (module.training, any(t.requires_grad for t in _tensors([*plain.values(), *buffers.values()])))
        for module, (plain, buffers) in _attributes(model.modules()).items()
    )


def has_known_code(module: nn.Module) -> bool:
    """Whether its class is spikeproof's or PyTorch's, and its code in plain sight."""
    return _is_from(module, "spikeproof.", "torch.nn.")


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _leaves(value: Any) -> list[Any]:
    items = value.values() if type(value) is dict else value if type(value) in _SEQUENCES else None
    return [value] if items is None else [leaf for item in items for leaf in _leaves(item)]


@contextmanager
def _holding(attributes: Attributes, shared: dict[nn.Module, set[str]] | None = None) -> Iterator[None]:
    """The modules work on copies of `attributes`, and then get their own back. They keep their `shared` buffers."""

    def present(module: nn.Module) -> dict[str, Any]:
        return {name: module._buffers[name] for name in (shared or {}).get(module, ())}

    own = _attributes(attributes)
    copies: dict[int, Any] = {}
    fresh = {module: _copied(values, copies) for module, values in attributes.items()}
    _install({module: (plain, buffers | present(module)) for module, (plain, buffers) in fresh.items()})
    try:
        yield
    finally:
        _install({module: (plain, buffers | present(module)) for module, (plain, buffers) in own.items()})


def _unstored(module: nn.Module) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())


def _is_from(module: nn.Module, *packages: str) -> bool:
    return type(module).__module__.startswith(packages)


def _state_of(module: nn.Module) -> dict[str, Any]:
    skipped = _SET_BY_THE_AUDIT if isinstance(module, RandomLayer | SpikingLayer) else _MACHINERY
    return {name: value for name, value in vars(module).items() if name not in skipped}


def _attributes(modules: Iterable[nn.Module]) -> Attributes:
    return {module: (_state_of(module), dict(module._buffers.items())) for module in modules}


def _install(attributes: Attributes) -> None:
    for module, (plain, buffers) in attributes.items():
        for name in _state_of(module).keys() - plain.keys():
            del vars(module)[name]
        vars(module).update(plain)
        for name in set(module._buffers.keys()) - buffers.keys():
            del module._buffers[name]
        for name, buffer in buffers.items():
            module._buffers[name] = buffer


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Tensors and plain containers are copied. What was one object stays one."""
    if id(value) not in copies:
        if type(value) is Tensor:
            copies[id(value)] = value.detach().clone()
        elif type(value) in (list, tuple):
            copies[id(value)] = type(value)(_copied(item, copies) for item in value)
        elif type(value) is deque:
            copies[id(value)] = deque((_copied(item, copies) for item in value), value.maxlen)
        elif type(value) is dict:
            copies[id(value)] = {key: _copied(item, copies) for key, item in value.items()}
    return copies.get(id(value), value)


def _fingerprint(module: nn.Module) -> dict[tuple[str, int, int], Any]:
    """A key stays while an attribute holds the same object, unwritten. The values keep ids from being used again."""
    return {
        (name, id(leaf), leaf._version if isinstance(leaf, Tensor) else 0): leaf
        for name, value in (_state_of(module) | dict(module._buffers.items())).items()
        for leaf in _leaves(value)
    }


def _reset(module: nn.Module) -> bool:
    """Call the module's reset method, if it has one that needs no argument and spares the weights."""
    # A class method, as snnTorch has, would reset the neurons of every model.
    methods = (getattr(module, name, None) for name in RESETS)
    method = next((found for found in methods if inspect.ismethod(found) and found.__self__ is module), None)
    if method is None:
        return False
    plain = [part for part in module.modules() if _is_from(part, "spikeproof.", "torch.")]
    weights = [*module.parameters(), *(buffer for part in plain for buffer in part.buffers(recurse=False))]
    before = [weight.detach().clone() for weight in weights]
    done = False
    with suppress(Exception):
        method()
        done = True
    for weight, saved in zip(weights, before, strict=True):
        if not torch.equal(weight, saved):
            weight.data.copy_(saved)
            done = False
    return done
