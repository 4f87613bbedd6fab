"""From what the user asked for (a recipe, flags, Python objects) to a complete recipe and its data."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from torch import nn

from spikeproof import usercode
from spikeproof.attacks.threat import COUNTED, DEFAULT_EPS, Threat, default_eps, parse_eps, threats_for
from spikeproof.data import sources
from spikeproof.data.dataset import Dataset
from spikeproof.data.editions import CURRENT
from spikeproof.data.options import DataOptions
from spikeproof.defenses.base import Defense
from spikeproof.defenses.catalog import DEFENSES
from spikeproof.errors import InputError, look_up, unknown
from spikeproof.models.catalog import MODELS
from spikeproof.records.flags import ABOUT_THE_DATA, Driving
from spikeproof.records.input import Kind
from spikeproof.records.run import FACTS, FORMAT, is_run, read_facts
from spikeproof.records.settings import flattened, merged
from spikeproof.records.text import check_format, read_toml
from spikeproof.records.torch_files import guarding
from spikeproof.runs.assembly import defense_class, make_defenses, spell_out_defenses
from spikeproof.runs.origin import Loader, Origin
from spikeproof.runs.own_code import UserCode
from spikeproof.runs.recipe import (
    IN_MEMORY,
    RECIPES,
    Recipe,
    defense_list,
    parse_recipe,
    table_name,
)

CASES = "for"
SHARED_WITH_TWIN = {"seed", "width", "norm", "eps", "validation", "train_samples", "dataset"}
# Keys that take a name, each with the way to write the setting that was probably meant.
NOT_TABLES = {"data": "dataset.size = 32", "model": "width = 0.5", "defense": "at.steps = 3"}


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    dataset: Dataset
    code: UserCode
    has_eps: bool = True  # If not, the recipe holds a default that means nothing for this data.

    @cached_property
    def threat(self) -> Threat:
        return threats_for(self.dataset.spec, self.recipe.norm, [self.recipe.eps])[0]

    @property
    def init_hash(self) -> str | None:
        """A hash of the weights that `init` names, if they lie on disk."""
        return Origin(self.recipe.init).weights_hash

    def twin(self) -> "Request | None":
        """The run to train first, where `init` names a built-in recipe."""
        recipe, origin = self.recipe, Origin(self.recipe.init)
        if not origin.built_in:
            if recipe.twin:
                raise InputError(
                    "The twin table changes the built-in recipe that init names, and init names none. Drop it."
                )
            return None
        relu_twin = origin.twin_of(recipe.model)
        shared = recipe.model_dump(include=SHARED_WITH_TWIN) | ({"model": relu_twin} if relu_twin else {})
        twin = self._related(recipe.init, merged(shared, recipe.twin))
        if twin.recipe.model not in (recipe.model, relu_twin) or twin.recipe.width != recipe.width:
            raise InputError(
                f"init = {recipe.init} trains a {twin.recipe.model} of width {twin.recipe.width:g}, whose "
                f"weights cannot start a {recipe.model} of width {recipe.width:g}. Use the same model and "
                "width for both, or a spiking model with its ReLU twin."
            )
        return twin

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
        settings = {key: value for key, value in settings.items() if self.has_eps or key != "eps"}
        related = resolve(source, {**settings, "data": self.dataset})
        related.recipe.data = self.recipe.data
        return related


def resolve(source: str | Path | None, flags: Mapping[str, Any], load: Loader = sources.load) -> Request:
    """`source` is a built-in recipe's name or a file. `flags` are recipe keys from the command line or a call."""
    written = _read(source)
    flags = _in_tables({key: value for key, value in flags.items() if value is not None}, written)
    _refuse_tables_for_names(written, flags)
    cases, chosen = _cases(written.pop(CASES, {}), source), written | flags

    # Whether the data are recordings shows only once they are read, so they are read as if they were.
    binning = {"dataset.binning": "time"} if chosen.get("norm") == "shift" else {}
    hoped = merged(binning, written, cases.get("recordings", {}))
    request = _laid_over(source, hoped, flags, load, None)
    dataset = request.dataset
    applying = [cases.get("recordings", {}) if dataset.spec.binning else {}, cases.get(dataset.spec.kind, {})]
    fitted = merged(binning if dataset.spec.binning else {}, written, *applying)
    if _is_built_in(source) and not dataset.may_be_mirrored and flattened(fitted).get("augment.flip"):
        fitted = merged(fitted, {"augment.flip": False})
    if "model" not in flags and ("model" not in fitted or _is_built_in(source)):
        usual = fitted.get("model", request.recipe.model)
        if (kind := dataset.spec.kind) not in MODELS[usual].takes:
            fitted["model"] = next(
                name for name, architecture in MODELS.items() if kind in architecture.takes
            )
    # Whether the data are those of the starting run, too, shows only now.
    if fitted != hoped or request.recipe.init:
        request = _laid_over(source, fitted, flags, load, dataset)

    recipe, table = request.recipe, fitted | flags
    defenses = make_defenses(recipe, request.code)
    # A run's own recipe spells out its default.
    if "eps" not in table or (_is_in_run(source) and "eps" not in flags and recipe.eps == DEFAULT_EPS):
        request = _with_default_eps(request, defenses)
    if dataset.events or (dataset.spec.timed and recipe.model in MODELS):
        recipe.steps = _one_step_per_frame(table.get("steps"), dataset)
    _check_threat(request, defenses)
    return request


def _laid_over(
    source: str | Path | None,
    written: Mapping[str, Any],
    flags: dict[str, Any],
    load: Loader,
    dataset: Dataset | None,
) -> Request:
    """The flags over the recipe over the defaults. The data is read unless `dataset` has it, split as asked."""
    code = UserCode()
    # A recipe that lies in a run folder may be someone else's, so the code that it names is not run.
    init = {**written, **flags}.get("init")
    with guarding(Path(init).expanduser() if isinstance(init, str | Path) else None):
        named = _register_code(flags if _is_in_run(source) else {**written, **flags}, code)
    named |= {"init": _init_path(flags["init"])} if "init" in flags else {}

    # The data, the model, the defenses and `init` are settled first, since they bring the layers of defaults.
    chosen = {key: Recipe.model_fields[key].default for key in ("data", "model", "init")}
    chosen |= {"defense": [], **written, **flags, **named}
    model, origin, data = str(chosen["model"]), Origin(chosen["init"]), data_name(chosen["data"])
    names = sorted(map(str, defense_list(chosen["defense"])), key=_place_in_catalog)
    architecture = None if usercode.is_reference(model) else look_up("model", model, MODELS)
    unused = DEFENSES.keys() - set(names)
    _refuse_stray_tables(merged(flags) if "defense" in flags else merged(written, flags), unused)
    # Each layer wins over those above it, and all of them over the defaults in `Recipe`.
    layers = {
        "the holdout of the run that it starts from": origin.holdout(data, load, dataset),
        "the model's defaults": architecture.defaults if architecture else {},
        "the model settings of the run that it starts from": origin.model_settings(model),
        "the defenses' defaults": merged(*(defense_class(name, code).recipe_defaults for name in names)),
        "a conversion's defaults": origin.conversion(model),
        "the recipe": written,
        "the flags": flags | {"data": data},
        "the user's own objects": named,
        "what was settled first": {"defense": names} | ({"init": str(origin.path)} if origin.path else {}),
    }
    table = {key: value for key, value in merged(*layers.values()).items() if key not in unused}
    recipe = parse_recipe(table, f"Recipe {source}" if source else "Recipe")
    spell_out_defenses(recipe, code)
    if architecture and recipe.driving:
        raise InputError(
            f"{', '.join(recipe.driving.given)}: only a model of your own takes these flags, and {model} is built in."
        )
    if dataset is None or dataset.split_seed not in (None, recipe.dataset.split_seed):
        dataset = load(chosen["data"], origin.oriented(recipe.dataset))
    return Request(recipe, dataset.for_standard_order() if architecture else dataset, code)


def loader_for(out: Path, overwrite: bool) -> Loader:
    """Load data as the run in `out` first read it, so that a run which an older release began can go on."""
    with suppress(InputError):
        if not overwrite and (readers := read_facts(out).readers) != CURRENT.number:

            def load(data: Any, options: DataOptions) -> Dataset:
                unturned = options.model_copy(update={"orientation": None})
                return sources.load(data, unturned.as_read_before(readers, None))

            return load
    return sources.load


def _cases(table: Any, source: str | Path | None) -> dict[str, dict[str, Any]]:
    """The tables `[for.KIND]`, whose keys hold for one kind of data."""
    known = ("recordings", *get_args(Kind))
    if not isinstance(table, dict) or not all(isinstance(keys, dict) for keys in table.values()):
        raise InputError(
            f"Recipe {source}: {CASES} holds a table for each kind of data, as in [{CASES}.frames]."
        )
    for kind, keys in table.items():
        if kind not in known:
            raise unknown("kind of data", kind, known)
        if "data" in keys or (kind != "recordings" and "dataset" in keys):
            raise InputError(f"Recipe {source}: [{CASES}.{kind}] cannot change the data that it depends on.")
    return table


def _is_built_in(source: str | Path | None) -> bool:
    return str(source) in RECIPES and not Path(str(source)).is_file()


def _is_in_run(source: str | Path | None) -> bool:
    return source is not None and (Path(source).parent / FACTS).exists()


def _check_threat(request: Request, defenses: Mapping[str, Defense]) -> None:
    norm, dataset, spec = request.recipe.norm, request.dataset, request.dataset.spec
    if norm in COUNTED and spec.units != "events":
        raise InputError(f"{norm} changes events, and {dataset.name} holds none. Use linf or l2.")
    threat = request.threat
    if norm == "shift" and spec.kind == "frames" and not spec.time_is_known:
        raise spec.unknown_time()
    if own := [eps for defense in defenses.values() for eps in defense.own_budgets()]:
        parse_eps(own, norm, threat.high - threat.low)
    for name, defense in defenses.items():
        defense.check_threat(name, threat)


def _with_default_eps(request: Request, defenses: Mapping[str, Defense]) -> Request:
    """Events have no default ε. They need none unless a defense trains against it."""
    recipe, dataset = request.recipe, request.dataset

    def needs_eps(defense: Defense) -> bool:
        kind = type(defense)
        crafts = kind.craft is not Defense.craft and kind.crafts_attacks
        attacks = crafts or kind.check_threat is not Defense.check_threat
        return attacks and not defense.own_budgets()

    if (recipe.norm, dataset.spec.units) == ("linf", "events") and not any(map(needs_eps, defenses.values())):
        return replace(request, has_eps=False)
    recipe.eps = default_eps(dataset.spec, recipe.norm, dataset.default_eps)
    return request


def _in_tables(flags: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """The audit's flags as recipe keys. `steps` and `encoder` are among them only where a flag makes the time axis."""
    tables = merged(written, {key: value for key, value in flags.items() if key.startswith("driving")})
    given = {**tables.get("driving", {}), **flags}
    sequenced = given.get("loop") == "audit" or given.get("layout")
    places = {
        key: f"driving.{key}" for key in Driving.model_fields if sequenced or key not in Recipe.model_fields
    }
    places |= {key: f"dataset.{key}" for key in ABOUT_THE_DATA} | {"weights": "init"}
    if "weights" in flags and "init" in flags:
        raise InputError("weights and init both name the weights to start from. Give one of them.")
    return {places.get(key, key): value for key, value in flags.items()}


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


def _refuse_tables_for_names(written: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    for key, meant in NOT_TABLES.items():
        dotted = any(given.startswith(f"{key}.") for given in flags)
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


def data_name(data: Any) -> str:
    """A path is stored whole, so that the run can be audited from any directory."""
    if isinstance(data, str) and data in sources.NAMES:
        return data
    return str(Path(data).expanduser().resolve()) if isinstance(data, str | Path) else IN_MEMORY
