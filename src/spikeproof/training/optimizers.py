"""The recipe's optimizers and their shared schedule."""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.runs.recipe import Recipe
from spikeproof.training.muon import Muon, convolution_weights


def make_optimizer(recipe: Recipe, parameters: Iterable[Tensor], **changes: float) -> Optimizer:
    parameters = list(parameters)
    rate, decay = changes.get("lr", recipe.learning_rate), changes.get("weight_decay", recipe.weight_decay)
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(parameters, rate, weight_decay=decay)
    nesterov = recipe.nesterov and recipe.momentum > 0
    return torch.optim.SGD(
        parameters, rate, recipe.momentum, weight_decay=decay, nesterov=nesterov, foreach=True
    )


def all_optimizers(recipe: Recipe, model: nn.Module, defenses: Iterable[Defense]) -> list[Optimizer]:
    """The defenses' optimizers, Muon if the recipe asks for it, and the main one for every parameter that they left."""
    make = partial(make_optimizer, recipe)
    optimizers = [optimizer for defense in defenses for optimizer in defense.optimizers(model, make)]
    claimed = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    rest = [p for p in model.parameters() if p.requires_grad and id(p) not in claimed]
    if recipe.muon_rate is not None:
        convolutions = convolution_weights(model)
        if not (weights := [p for p in rest if id(p) in convolutions]):
            reason = (
                "a defense trains them itself" if convolutions & claimed else "this model has none to train"
            )
            raise InputError(f"muon_rate trains convolutions, and {reason}. Leave it out.")
        optimizers.append(Muon(weights, recipe.muon_rate))
        rest = [p for p in rest if id(p) not in convolutions]
    if rest:
        optimizers.append(make(rest))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
    return optimizers


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The learning rate of step 0, 1, ... as a fraction of its peak."""
    rising = int(recipe.warmup * steps)
    if step < rising:
        return (step + 1) / (rising + 1)
    falling = (step - rising) / (steps - rising)
    return {
        "cosine": (1 + math.cos(math.pi * falling)) / 2,
        "linear": 1 - falling,
        "steps": 0.1 ** sum(step / steps >= milestone for milestone in recipe.milestones),
        "constant": 1.0,
    }[recipe.schedule]


def set_rates(optimizers: Iterable[Optimizer], factor: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor
