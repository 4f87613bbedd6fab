"""The recipe keys that keep a run from becoming an integer network or a NIR file.

They are found by building the recipe's model with one defense at a time, so a user's own defense is named too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from spikeproof.defenses.base import Defense
from spikeproof.graph import NotUnderstood, walk
from spikeproof.graph.folding import fold
from spikeproof.graph.integer.network import trial_inputs
from spikeproof.models.catalog import MODELS
from spikeproof.runs.assembly import apply_defenses, bare_model, make_defenses
from spikeproof.runs.own_code import UserCode
from spikeproof.runs.recipe import Recipe


@contextmanager
def naming_keys(recipe: Recipe, shape: Sequence[int], classes: int, code: UserCode) -> Iterator[None]:
    """Where the block cannot fold the recipe's network, its error also says what to train instead."""
    try:
        yield
    except NotUnderstood as failure:
        changes = _changes(recipe, shape, classes, code) if recipe.model in MODELS else []
        advice = f" Train a network with {' '.join(changes)}." if changes else ""
        raise NotUnderstood(f"{failure}{advice}") from None


def _changes(recipe: Recipe, shape: Sequence[int], classes: int, code: UserCode) -> list[str]:
    if not MODELS[recipe.model].spiking:
        twins = [name for name, architecture in MODELS.items() if architecture.twin == recipe.model]
        return [f"--model {(twins or ['spiking-convnet'])[0]}"]
    direct = recipe.model_copy(update={"encoder": "direct"})

    def folds(name: str, defense: Defense) -> bool:
        model = bare_model(direct, shape, classes, code)
        apply_defenses(model, {name: defense}, recipe.seed)
        try:
            fold(walk(model, trial_inputs(shape)))
        except NotUnderstood:
            return False
        return True

    defenses = zip(recipe.defense, make_defenses(recipe, code).items(), strict=True)
    kept = [written for written, named in defenses if folds(*named)]
    changes = [] if recipe.encoder == "direct" else ["--set encoder=direct"]
    return changes if kept == recipe.defense else [*changes, f"--defense {','.join(kept) or 'none'}"]
