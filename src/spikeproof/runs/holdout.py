"""Which of the training data a recipe trains on, and which it holds out."""

from spikeproof import seeds
from spikeproof.data.dataset import Split
from spikeproof.data.sampling import balanced_indices, holdout
from spikeproof.runs.recipe import Recipe

# The recipe keys that decide it.
HOLDOUT_KEYS = ("validation", "train_samples", "dataset.split_seed")


def kept_and_held(recipe: Recipe, available: Split) -> tuple[Split, Split]:
    # The data's own split seed, so that runs with different seeds are validated on the same samples.
    seed = seeds.derive(recipe.dataset.split_seed, "validation")
    if recipe.train_samples:
        available = available.subset(balanced_indices(available.labels, recipe.train_samples, seed))
    kept, held = holdout(available.labels, recipe.validation, seed)
    return available.subset(kept), available.subset(held)
