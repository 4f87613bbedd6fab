"""What is measured at the end of each epoch. It leaves the model and its random streams as they were."""

from dataclasses import dataclass

import torch
from torch import nn

from spikeproof import seeds
from spikeproof.data.dataset import Split
from spikeproof.diagnostics.collinearity import gtc
from spikeproof.models.classifier import is_spiking
from spikeproof.nn.modes import evaluating
from spikeproof.nn.random import fixed_draws
from spikeproof.ranks import rank, ranks, total
from spikeproof.runs.recipe import Recipe


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    gtc: float | None


def validate_epoch(
    recipe: Recipe, model: nn.Module, training: Split, validation: Split, device: torch.device
) -> Scores:
    size = max(2, recipe.batch_size // (recipe.accumulate * ranks()))
    sums = torch.zeros(2, device=device)
    with fixed_draws(model, recipe.seed, device=device):
        with torch.no_grad(), evaluating(model):
            for x, y in validation.batches(torch.arange(len(validation)).split(size)[rank() :: ranks()]):
                logits, y = model(x.to(device)), y.to(device)
                sums[0] += nn.functional.cross_entropy(logits, y, reduction="sum")
                sums[1] += (logits.argmax(1) == y).sum()
        measured = recipe.gtc_batches and is_spiking(model)
        collinearity = _training_gtc(recipe, model, training, size, device) if measured else None
    loss, correct = total(sums).tolist()
    return Scores(loss / len(validation), correct / len(validation), collinearity)


def _training_gtc(
    recipe: Recipe, model: nn.Module, training: Split, size: int, device: torch.device
) -> float | None:
    """In train mode, as the paper measures it, and on the same batches every epoch."""
    order = torch.randperm(len(training), generator=seeds.generator(recipe.seed, "gtc"))
    chosen = [batch for batch in order.split(size)[: recipe.gtc_batches] if len(batch) > 1]
    batches = ((x.to(device), y.to(device)) for x, y in training.batches(chosen))
    return gtc(model, batches, recipe.loss == "per-step")
