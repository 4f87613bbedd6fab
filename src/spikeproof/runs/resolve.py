"""From what the user asked for (a recipe, flags, Python objects) to a complete recipe and its data."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from spikeproof import usercode
from spikeproof.attacks.threat import COUNTED, Threat, parse_eps
from spikeproof.data import sources
from spikeproof.data.dataset import Dataset
from spikeproof.data.options import DataOptions, FirstReaders, Orientation
from spikeproof.defenses.at import InnerAttack
from spikeproof.defenses.base import Defense
from spikeproof.defenses.catalog import DEFENSES
from spikeproof.errors import InputError, look_up
from spikeproof.hashing import file_digest
from spikeproof.models.blueprint import ModelSettings
from spikeproof.models.catalog import MODELS
from spikeproof.models.conversion import CONVERSION_NEURON
from spikeproof.records.run import FACTS, FORMAT, WEIGHTS, is_run, read_facts, read_recipe
from spikeproof.records.settings import flattened, merged, validate
from spikeproof.records.text import check_format, read_toml
from spikeproof.runs.assembly import defense_class, spell_out_defenses
from spikeproof.runs.holdout import HOLDOUT_KEYS
from spikeproof.runs.own_code import UserCode
from spikeproof.runs.recipe import Recipe, defense_list, parse_recipe, table_name

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
IN_MEMORY = "(in memory)"
SHARED_WITH_TWIN = {"seed", "width", "norm", "eps", "validation", "train_samples", "dataset"}
# Keys that take a name, each with the way to write the setting that was probably meant.
NOT_TABLES = {"data": "dataset.size = 32", "model": "width = 0.5", "defense": "at.steps = 3"}


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    dataset: Dataset
    code: UserCode

    @property
    def threat(self) -> Threat:
        return Threat(self.recipe.norm, self.recipe.eps, *self.dataset.form.range)

    @property
    def init_hash(self) -> str | None:
        """Of the weights that `init` names, where they lie on disk."""
        if not self.recipe.init or self.recipe.init in RECIPES:
            return None
        init = Path(self.recipe.init)
        weights = init / WEIGHTS if init.is_dir() else init
        return file_digest(weights) if weights.is_file() else None

    def twin(self) -> "Request | None":
        """The run to train first, where `init` names a built-in recipe."""
        recipe = self.recipe
        if recipe.init in RECIPES:
            relu_twin = _twin_to_convert(recipe.model, recipe.init)
            shared = recipe.model_dump(include=SHARED_WITH_TWIN) | ({"model": relu_twin} if relu_twin else {})
            twin = self._related(recipe.init, merged(shared, recipe.twin))
            if twin.recipe.model not in (recipe.model, relu_twin) or twin.recipe.width != recipe.width:
                raise InputError(
                    f"init = {recipe.init} trains a {twin.recipe.model} of width {twin.recipe.width:g}, whose "
                    f"weights cannot start a {recipe.model} of width {recipe.width:g}. Use the same model and "
                    "width for both, or a spiking model with its ReLU twin."
                )
            return twin
        if recipe.twin:
            raise InputError(
                "The twin table changes the built-in recipe that init names, and init names none. Drop it."
            )
        return None

    def plain(self, changes: Mapping[str, Any]) -> "Request":
        """This recipe from scratch, without its defenses and with `changes`."""
        kept = self.recipe.model_dump(
            exclude={"defense", "defense_settings", "init", "twin"}, exclude_none=True
        )
        if isinstance(self.code.model, nn.Module):
            raise InputError(
                "A defense trains a second network of this kind, and the model is a single module. "
                "Pass a function that builds it instead."
            )
        return self._related(None, merged(kept, {"model": self.code.model or self.recipe.model}, changes))

    def _related(self, source: str | None, settings: Mapping[str, Any]) -> "Request":
        related = resolve(source, {**settings, "data": self.dataset})
        related.recipe.data = self.recipe.data
        return related


def resolve(
    source: str | Path | None,
    overrides: Mapping[str, Any],
    load: Callable[[Any, DataOptions], Dataset] = sources.load,
) -> Request:
    """`overrides` win over the recipe in `source`, which wins over the model's and defenses' defaults."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    written, where = _read(source), f"Recipe {source}" if source else "Recipe"
    _refuse_tables_for_names(written, overrides)
    code = UserCode()
    # A recipe that lies in a run folder may be someone else's, so the code that it names is not run.
    own_file = source is None or not (Path(source).parent / FACTS).exists()
    named = _register_code({**written, **overrides} if own_file else overrides, code)
    named |= {"init": _init_path(overrides["init"])} if "init" in overrides else {}
    chosen = {"model": Recipe.model_fields["model"].default, "defense": [], **written, **overrides, **named}
    names = sorted(map(str, defense_list(chosen["defense"])), key=_place_in_catalog)
    unused = DEFENSES.keys() - set(names)
    _refuse_stray_tables(merged(overrides) if "defense" in overrides else merged(written, overrides), unused)

    data = chosen.get("data", Recipe.model_fields["data"].default)
    defaults = _defaults(str(chosen["model"]), chosen.get("init"), names, code)
    below = merged(_holdout_of(chosen.get("init"), data, load), *defaults, written)
    below = {key: value for key, value in below.items() if key not in unused}
    table = merged(below, overrides if "data" not in overrides else {**overrides, "data": ""}, named)
    recipe = parse_recipe({**table, "defense": names, "data": _data_name(data)}, where)
    defenses = spell_out_defenses(recipe, code)
    if recipe.init and recipe.init not in RECIPES:
        recipe.init = str(Path(recipe.init).expanduser().resolve())

    dataset = load(data, _oriented_as_init(recipe))
    if "eps" not in table:
        recipe.eps = _default_eps(recipe.norm, dataset)
    inner = [d.eps for d in defenses.values() if isinstance(d, InnerAttack) and d.eps is not None]
    parse_eps([recipe.eps, *inner], recipe.norm, dataset.form.range != (0, 1))
    if dataset.events:
        recipe.steps = _one_step_per_frame({**written, **overrides}.get("steps"), dataset)
    if recipe.norm in COUNTED and dataset.form.kind not in ("frames", "spikes"):
        raise InputError(f"{recipe.norm} changes events, and {dataset.name} holds none. Use linf or l2.")
    request = Request(recipe, dataset, code)
    for name, defense in defenses.items():
        defense.check_threat(name, request.threat)
    return request


def loader_for(out: Path, overwrite: bool) -> Callable[[Any, DataOptions], Dataset]:
    """A run that the first readers began goes on with their samples."""
    if overwrite or _readers_of(out)[0] > 1:
        return sources.load
    return lambda data, options: sources.load(
        data, FirstReaders(**options.model_dump(exclude={"orientation"}))
    )


def _oriented_as_init(recipe: Recipe) -> DataOptions:
    """A run that starts from another sees recordings the same way up."""
    if not recipe.init or recipe.init in RECIPES:
        return recipe.dataset
    readers, orientation = _readers_of(Path(recipe.init))
    return recipe.dataset.as_read_before(DataOptions.readers, "cifar10-dvs" if readers == 1 else orientation)


def _readers_of(folder: Path) -> tuple[int, Orientation | None]:
    """How the data of the run in `folder` was read. Without such a run, that is the present default."""
    try:
        facts = read_facts(folder)
    except InputError:
        return DataOptions.readers, None
    return facts.readers, facts.orientation


def _default_eps(norm: str, dataset: Dataset) -> float:
    if norm != "linf":
        raise InputError(f"The default ε is meant for linf. Under {norm} set eps, such as 0.5.")
    if dataset.options.range and dataset.form.range != (0, 1):
        raise InputError(
            "The default ε is meant for pixels. With dataset.range, set eps in the inputs' own units."
        )
    return dataset.default_eps


def _one_step_per_frame(steps: int | None, dataset: Dataset) -> int:
    if steps not in (None, frames := dataset.shape[0]):
        raise InputError(
            f"steps is {steps}, but {dataset.name} has {frames} frames per sample, and each frame is one "
            f"step. Set steps to {frames}, or bin recordings into {steps} with dataset.frames."
        )
    return frames


def _read(source: str | Path | None) -> dict[str, Any]:
    if source is None:
        return {}
    if is_run(Path(source)) and str(source) not in RECIPES:
        raise InputError(
            f"{source} is a run folder. Give {Path(source, 'recipe.toml')} to repeat the run, "
            f"or --init {source} to start from its weights."
        )
    is_path = Path(source).is_file() or Path(source).suffix or len(Path(source).parts) > 1
    path = Path(source) if is_path else look_up("recipe", str(source), RECIPES)
    if not (table := read_toml(path)):
        raise InputError(
            f"{path} is empty. Write a recipe in it, or leave it out to train with the defaults."
        )
    check_format(table.get("format", FORMAT), FORMAT, path)
    return table


def _register_code(given: Mapping[str, Any], code: UserCode) -> dict[str, Any]:
    """Hand the user's own objects and references to `code`, and return the recipe keys that name them."""

    def name_of(piece: Any) -> str:
        return piece if isinstance(piece, str) and not usercode.is_reference(piece) else code.add(piece)

    named: dict[str, Any] = {"model": name_of(given["model"])} if "model" in given else {}
    if "defense" in given:
        pieces = defense_list(given["defense"])
        named["defense"] = [name_of(piece) for piece in pieces]
        for name, piece in zip(named["defense"], pieces, strict=True):
            if isinstance(piece, Defense):
                named[table_name(name)] = piece.model_dump(exclude_unset=True)
    return named


def _init_path(init: Any) -> Any:
    """A run that the user named after its recipe wins over that recipe, which would be trained again."""
    is_path = isinstance(init, os.PathLike) or (
        isinstance(init, str) and init in RECIPES and is_run(Path(init))
    )
    return str(Path(init).expanduser().resolve()) if is_path else init


def _defaults(model: str, init: Any, defenses: list[str], code: UserCode) -> list[Mapping[str, Any]]:
    """In rising order: the model's, the settings of the run that it starts from, the defenses', a conversion's."""
    of_model = {} if usercode.is_reference(model) else look_up("model", model, MODELS).defaults
    of_defenses = [defense_class(name, code).recipe_defaults for name in defenses]
    start, converts = _recipe_of(init), _twin_to_convert(model, init)
    if start.get("model") == model and init not in RECIPES:
        return [
            of_model,
            {key: start[key] for key in ModelSettings.model_fields if key in start},
            *of_defenses,
        ]
    conversion = {"width": start.get("width", 1.0), "neuron": CONVERSION_NEURON, "loss": "mean"}
    return [of_model, *of_defenses, conversion if converts else {}]


def _holdout_of(init: Any, data: Any, load: Callable[[Any, DataOptions], Dataset]) -> dict[str, Any]:
    """A run that starts from another on the same data holds out the same samples, which neither trains on."""
    start = _recipe_of(init)
    if not (isinstance(data, str | Path) and "data" in start):
        return {}
    same_data = start["data"] == _data_name(data)
    if not same_data and init not in RECIPES and Path(start["data"]).name == Path(_data_name(data)).name:
        # The project may have been moved or copied.
        options = validate(DataOptions, start.get("dataset", {}), str(init))
        same_data = load(data, options).content_hash == read_facts(Path(init).expanduser()).data_hash
    return {key: value for key, value in flattened(start).items() if same_data and key in HOLDOUT_KEYS}


def _recipe_of(init: Any) -> dict[str, Any]:
    """Empty unless `init` names a run or a built-in recipe."""
    if not (init and isinstance(init, str)):
        return {}
    folder = Path(init).expanduser()
    return read_toml(RECIPES[init]) if init in RECIPES else read_recipe(folder) if is_run(folder) else {}


def _twin_to_convert(model: str, init: Any) -> str | None:
    """The model's ReLU twin, if `init` is a run of it, or a built-in recipe for ReLU networks."""
    twin, start = MODELS[model].twin if model in MODELS else None, _recipe_of(init).get("model")
    if start is None:
        return None
    return twin if start == twin or (init in RECIPES and not MODELS[start].spiking) else None


def _refuse_tables_for_names(written: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, meant in NOT_TABLES.items():
        dotted = any(given.startswith(f"{key}.") for given in overrides)
        if dotted or isinstance(written.get(key), Mapping):
            raise InputError(
                f"{key} takes a name, and has no keys of its own. Write a setting as in {meant}."
            )


def _place_in_catalog(name: str) -> int:
    return list(DEFENSES).index(name) if name in DEFENSES else len(DEFENSES)


def _refuse_stray_tables(table: Mapping[str, Any], unused: set[str]) -> None:
    for name in sorted(unused & table.keys()):
        raise InputError(
            f"There are settings for {name}, which is not among the defenses. Add it, or drop them."
        )


def _data_name(data: Any) -> str:
    """A path is stored whole, so that the run can be audited from any directory."""
    if isinstance(data, str) and data in sources.NAMES:
        return data
    return str(Path(data).expanduser().resolve()) if isinstance(data, str | Path) else IN_MEMORY
