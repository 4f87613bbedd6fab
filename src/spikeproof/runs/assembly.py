"""From a recipe to its defenses and its untrained model."""

from collections.abc import Sequence

from torch import nn

from spikeproof import seeds, usercode
from spikeproof.defenses.base import Defense
from spikeproof.defenses.catalog import DEFENSES
from spikeproof.errors import InputError, unknown
from spikeproof.models.catalog import build
from spikeproof.nn.random import reseed
from spikeproof.records.settings import validate
from spikeproof.runs.own_code import UserCode, missing_code
from spikeproof.runs.recipe import Recipe, table_name


def defense_class(name: str, code: UserCode) -> type[Defense]:
    if name in DEFENSES:
        return DEFENSES[name]
    if not usercode.is_reference(name):
        raise unknown("defense", name, ["none", *DEFENSES])
    if table_name(name) not in code.defenses:
        raise missing_code(name, "defense")
    return code.defenses[table_name(name)]


def make_defenses(recipe: Recipe, code: UserCode) -> dict[str, Defense]:
    """The recipe's defenses by table name, once it is clear that they go together."""
    defenses: dict[str, Defense] = {}
    for name in recipe.defense:
        table = table_name(name)
        if table in defenses:
            raise InputError(f"The defense {table} is listed twice. List it once.")
        settings = recipe.defense_settings.get(table, {})
        defenses[table] = validate(defense_class(name, code), settings, f"Settings of {table}")
    for name, defense in defenses.items():
        for other in defense.rules_out().keys() & defenses.keys():
            raise InputError(
                f"{name} and {other} cannot be combined: {defense.rules_out()[other]}. Drop one."
            )
    return defenses


def spell_out_defenses(recipe: Recipe, code: UserCode) -> None:
    """Write every setting of the defenses into the recipe, defaults included."""
    defenses = make_defenses(recipe, code).items()
    recipe.defense_settings = {name: d.model_dump(mode="json", exclude_none=True) for name, d in defenses}


def bare_model(recipe: Recipe, shape: Sequence[int], classes: int, code: UserCode) -> nn.Module:
    if not usercode.is_reference(recipe.model):
        return build(recipe.model, shape=shape, classes=classes, seed=recipe.seed, **recipe.model_settings())
    with seeds.global_seed(recipe.seed, "weights"):
        return code.build_model(
            recipe.model, shape, classes, recipe.driving.arguments if recipe.driving else {}
        )


def apply_defenses(model: nn.Module, defenses: dict[str, Defense], seed: int) -> None:
    """Let each defense change the model in place. A user's module that is passed again is not changed twice."""
    applied = vars(model).setdefault("_spikeproof_defenses", {})
    for name, defense in defenses.items():
        settings = defense.model_dump()
        if name not in applied:
            with seeds.global_seed(seed, "modify", name):
                defense.modify(model)
        elif applied[name] != settings:
            raise InputError(
                f"This module already has {name}, with other settings. Pass a freshly built one."
            )
        if type(defense).modify is not Defense.modify:
            applied[name] = settings
    reseed(model, seed)
