"""Changing a model's mode for the length of a block, and asking about its modules."""

from collections.abc import Iterator
from contextlib import contextmanager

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
def frozen(model: nn.Module) -> Iterator[None]:
    """No parameter asks for a gradient, so a backward pass computes the input's alone."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def detached_resets(model: nn.Module) -> Iterator[None]:
    """Turn on each `detach_reset` switch, which our neurons and SpikingJelly's have."""
    attached = [vars(module) for module in model.modules() if vars(module).get("detach_reset") is False]
    for attributes in attached:
        attributes["detach_reset"] = True
    try:
        yield
    finally:
        for attributes in attached:
            attributes["detach_reset"] = False


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Running statistics are put back afterwards, so passes in train mode leave no trace."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def unobserved(module: nn.Module) -> bool:
    """Whether no hook would miss the call of `module`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._has_any_global_hook()
    )
