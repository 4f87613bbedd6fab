"""Intercepting the tensor operations and the `autograd.Function` calls of one forward pass."""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_active: ContextVar["Watcher | None"] = ContextVar("watcher", default=None)

# One call of a pass: where in the code it happens, and how often it has happened there before.
Key = tuple[Hashable, int]


@dataclass
class Call:
    """One call of a PyTorch operation, of an `autograd.Function`, or of a step that the user named.

    `source` is the calling frame, the Function's class or the user's name for the step. An operation's `name`
    has no underscores around it, so `x += y` is "add" with `in_place` set.
    """

    name: str
    source: FrameType | type | str | None
    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    in_place: bool = False

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def operands(self) -> tuple:
        return (*self.args, *self.kwargs.values())

    @property
    def is_function(self) -> bool:
        return isinstance(self.source, type | str)

    @property
    def ours(self) -> bool:
        """Whether it belongs to one of spikeproof's own layers, which see to their gradients themselves."""
        if isinstance(self.source, str):
            return False
        module = _module_of(self.source) if isinstance(self.source, FrameType) else self.source.__module__
        # A model that is made only of PyTorch's modules has our driver as its calling frame.
        return module.startswith("spikeproof.") and ".foreign." not in module

    @property
    def site(self) -> Hashable:
        if not isinstance(self.source, FrameType):
            return self.source
        return self.name, self.source.f_code, _position(self.source.f_code, self.source.f_lasti)

    @property
    def place(self) -> str:
        if not isinstance(self.source, FrameType):
            return self.name
        if _module_of(self.source).startswith("spikeproof."):
            return f"torch.{self.name}"
        return f"{_file_name(self.source.f_code)}, line {self.source.f_lineno}"


class Watcher:
    """The base of whatever observes or changes a pass. It sees only its own thread, and not its own work."""

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()

    def heeds(self, name: str) -> bool:
        """Whether operations of this name go to `on_operation`, which costs more than most of them do."""
        return True

    def on_operation(self, call: Call) -> Any:
        return call.run()

    def on_function(self, call: Call) -> Any:
        """Handle an `autograd.Function` or a named step. All its arguments are positional."""
        return call.run()

    def key(self, site: Hashable) -> Key:
        self.counts[site] += 1
        return site, self.counts[site] - 1

    @contextmanager
    def watching(self, operations: bool = True) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(_FUNCTIONS.diverted())
            undo.enter_context(_watched_by(self))
            if operations:
                undo.enter_context(_Operations())
            yield


def divert(source: type | str, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Hand a call to the watcher, if this thread has one."""
    if (watcher := _active.get()) is None:
        return function(*args, **kwargs)
    count, names = len(args), tuple(kwargs)

    def positional(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    name = source if isinstance(source, str) else source.__name__
    with unwatched():
        return watcher.on_function(Call(name, source, positional, (*args, *kwargs.values()), {}))


def interception_fault() -> str | None:
    """Try the interception, which rests on PyTorch's internals. Say what fails, if anything does."""

    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> Tensor:
            return upstream

    class Doubling(Watcher):
        def on_function(self, call: Call) -> Any:
            return 2 * call.run()

        def on_operation(self, call: Call) -> Any:
            return 2 * call.run() if call.name == "clone" else call.run()

    ways: dict[str, Callable[[Tensor], Tensor]] = {
        "tensor operations": lambda x: x.clone(),
        "calls of autograd.Function.apply": lambda x: Same.apply(x),
        "calls of an autograd.Function.apply that was bound to a name": Same.apply,
    }
    for name, way in ways.items():
        x = torch.ones(1, requires_grad=True)
        try:
            with torch.enable_grad(), Doubling().watching(operations=name == "tensor operations"):
                y = way(x)
            works = y.item() == torch.autograd.grad(y, x)[0].item() == 2
        except Exception:
            works = False
        if not works:
            return f"spikeproof cannot intercept {name} in torch {torch.__version__}; use an earlier torch"
    return None


def items_in(value: Any, kind: Any) -> list[Any]:
    return [item for item in tree_leaves(value) if isinstance(item, kind)]


def tensors_in(value: Any) -> list[Tensor]:
    return items_in(value, Tensor)


@contextmanager
def replaced(table: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    had, before = name in table, table.get(name)
    table[name] = value
    try:
        yield
    finally:
        if had:
            table[name] = before
        else:
            table.pop(name, None)


@contextmanager
def _watched_by(watcher: Watcher | None) -> Iterator[None]:
    token = _active.set(watcher)
    try:
        yield
    finally:
        _active.reset(token)


unwatched = partial(_watched_by, None)


class _Operations(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (watcher := _active.get()) is None:
            return function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if not watcher.heeds(name.strip("_")):
            return function(*args, **(kwargs or {}))
        frame = sys._getframe(1)
        while _is_plumbing(_module_of(frame)) and frame.f_back:
            frame = frame.f_back
        in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        token = _active.set(None)  # As `unwatched` does, but sooner.
        try:
            return watcher.on_operation(Call(name.strip("_"), frame, function, args, kwargs or {}, in_place))
        finally:
            _active.reset(token)


class _FunctionCalls:
    """Hooks the attributes of every `autograd.Function` class, through their metaclass, while a pass is watched."""

    def __init__(self) -> None:
        self._metaclass: Any = type(torch.autograd.Function)
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def diverted(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            self._metaclass.__getattribute__ = _function_attribute
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    del self._metaclass.__getattribute__


_FUNCTIONS = _FunctionCalls()


def _function_attribute(cls: type, name: str) -> Any:
    found = type.__getattribute__(cls, name)
    if _active.get() is None:
        return found
    if name == "apply" and getattr(found, "__self__", None) is cls:
        return partial(divert, cls, found)
    # After `spike = Spike.apply`, a call of `spike` looks up only these two. With the default `setup_context`,
    # PyTorch passes the context to `forward`.
    if name == "forward":
        return partial(_divert_from_inside, cls, found)
    return type.__getattribute__(torch.autograd.Function, name) if name == "setup_context" else found


def _divert_from_inside(cls: Any, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the `forward` of a Function whose `apply` is already running, and divert a new call of it.

    The running `apply` strips the history from what we return. It then drops its context, and at that moment
    the history is put back.
    """
    if not (args and isinstance(args[0], FunctionCtx)):
        return forward(*args, **kwargs)
    context: Any = args[0]

    def apply(*args: Any, **kwargs: Any) -> Any:
        # Copies, because the Function may have saved its outputs, and `_put_back` writes to them.
        return tree_map_only(Tensor, torch.clone, cls.apply(*args, **kwargs))

    with torch.set_grad_enabled(bool(context.next_functions)):
        result = divert(cls, apply, *args[1:], **kwargs)
    with unwatched(), torch.enable_grad():
        histories = [(tensor, tensor.clone()) for tensor in tensors_in(result) if tensor.requires_grad]
    context.mark_non_differentiable(*tensors_in(result))
    weakref.finalize(context, _put_back, histories)
    return result


def _put_back(histories: list[tuple[Tensor, Tensor]]) -> None:
    with unwatched(), torch.enable_grad():
        for tensor, history in histories:
            tensor.copy_(history)


def _is_plumbing(module: str) -> bool:
    """PyTorch's code acts for its caller. Its quantizers are the user's, even inside one of our models."""
    return module.partition(".")[0] == "torch" and not module.startswith("torch.ao.")


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@lru_cache(4096)
def _file_name(code: CodeType) -> str:
    return Path(code.co_filename).name


@lru_cache(4096)
def _position(code: CodeType, offset: int) -> Hashable:
    # Lines and columns, since the offset of a call moves when the interpreter specializes it.
    return next(islice(code.co_positions(), offset // 2, None))
