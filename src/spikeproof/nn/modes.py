"""Changing or watching a model for the length of a block, and asking about its modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode. Afterwards each submodule has the mode that it had before."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def assigned(owners: Iterable[object], name: str, value: object) -> Iterator[None]:
    """Each of `owners` has this value for the attribute `name`, and afterwards its own again."""
    before = [(owner, getattr(owner, name)) for owner in owners]
    try:
        for owner, _ in before:
            setattr(owner, name, value)
        yield
    finally:
        for owner, own in before:
            setattr(owner, name, own)


def frozen(model: nn.Module) -> AbstractContextManager[None]:
    """No parameter asks for a gradient, so a backward pass computes the input's alone."""
    return assigned((p for p in model.parameters() if p.requires_grad), "requires_grad", False)


def detached_resets(model: nn.Module) -> AbstractContextManager[None]:
    """Turn on each `detach_reset` switch, which our neurons and SpikingJelly's have."""
    attached = (module for module in model.modules() if vars(module).get("detach_reset") is False)
    return assigned(attached, "detach_reset", True)


@contextmanager
def hooked(
    modules: Iterable[nn.Module], before: Callable | None = None, after: Callable | None = None, **how: bool
) -> Iterator[None]:
    """Each module has the forward pre-hook `before`, registered with `how`, and the forward hook `after`."""
    with ExitStack() as hooks:
        for module in modules:
            if before:
                hooks.enter_context(module.register_forward_pre_hook(before, **how))
            if after:
                hooks.enter_context(module.register_forward_hook(after))
        yield


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Running statistics are put back afterwards, so passes in train mode leave no trace."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


def modules_of(model: nn.Module, kind: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return modules_of(model, nn.modules.batchnorm._BatchNorm)


def unobserved(module: nn.Module) -> bool:
    """Whether no hook would miss the call of `module`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._has_any_global_hook()
    )
