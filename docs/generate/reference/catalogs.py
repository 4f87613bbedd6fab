"""What can be asked for by name: models, defenses, attacks, spike gradients, levels, recipes and studies."""

import inspect
import re
import tomllib
from collections.abc import Callable, Mapping
from itertools import pairwise, takewhile
from typing import Any

import torch

from docs.generate.markdown import codes, prose, source_link, summary, table
from docs.generate.reference.fields import meanings, value
from spikeproof.attacks.breed import FAMILY
from spikeproof.attacks.catalog import ATTACKS
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.cascade.probes import samples_to_rule_out
from spikeproof.conditions.catalog import CONDITIONS
from spikeproof.defenses.at import InnerAttack
from spikeproof.defenses.catalog import DEFENSES
from spikeproof.models.catalog import MODELS, build
from spikeproof.nn.gradients import RULES
from spikeproof.records.checks import CHECKS
from spikeproof.records.settings import flattened
from spikeproof.runs.recipe import RECIPES
from spikeproof.studies.definition import STUDIES

EXAMPLE_SHAPES = {"image": (3, 32, 32), "frames": (60, 2, 34, 34), "spikes": (100, 700), "signal": (3, 128)}


def conditions() -> str:
    rows = (
        [
            f"`{name}`",
            each.unit,
            ", ".join(f"**{s:g}**" if s == each.headline else f"{s:g}" for s in each.strengths),
        ]
        for name, each in CONDITIONS.items()
    )
    return table(["Condition", "Strength", "Default"], rows)


def models() -> str:
    rows = []
    for function in dict.fromkeys(_unwrapped(each.layers) for each in MODELS.values()):
        alike = {name: each for name, each in MODELS.items() if _unwrapped(each.layers) is function}
        text = summary(function)
        for each in alike.values():
            text += f" It sets {_assignments(each.defaults)}." if each.defaults else ""
        names = ", ".join(source_link(f"`{name}`", function) for name in alike)
        rows.append([names, ", ".join(f"{_parameters(name) / 1e6:.2f}" for name in alike), text])
    return table(["Name", "Millions of parameters", "Layout"], rows)


def _parameters(name: str) -> int:
    with torch.device("meta"):
        model = build(name, shape=EXAMPLE_SHAPES[MODELS[name].takes[0]], classes=10)
    return sum(weights.numel() for weights in model.parameters())


def defenses() -> str:
    rows = []
    for name, defense in DEFENSES.items():
        about, shared = summary(inspect.getmodule(defense)), _keys_of_at(name)
        if shared:
            changed = (
                _key(defense, key) for key in shared if _key(defense, key) != _key(DEFENSES["at"], key)
            )
            about += f" Its attack has `at`'s keys, with {codes(changed)}."
        if defense.recipe_defaults:
            about += f" It sets {_assignments(defense.recipe_defaults)}."
        rows.append([source_link(f"`{name}`", defense), about])
    return table(["Name", "Method"], rows)


def defense_keys() -> str:
    rows: list[list[str]] = []
    for name, defense in DEFENSES.items():
        for key, text in meanings(defense).items():
            written = f"`{name}.{_key(defense, key)}`"
            if rows and text == rows[-1][1] and rows[-1][0].startswith(f"`{name}."):
                rows[-1][0] += f", {written}"
            elif key not in _keys_of_at(name):
                rows.append([written, text])
    return table(["Key and default", "Meaning"], rows)


def _keys_of_at(name: str) -> list[str]:
    attacks = issubclass(DEFENSES[name], InnerAttack) and name != "at"
    return [key for key in DEFENSES["at"].model_fields if attacks and key in DEFENSES[name].model_fields]


def _key(defense: Any, key: str) -> str:
    default = defense.model_fields[key].default
    return key if default is None else f"{key}={value(default)}"


def attacks() -> str:
    """An attack that is another with other settings shares its row."""
    rows: dict[Any, list[str]] = {}
    first_of: dict[str, str] = {}
    for name, attack in ATTACKS.items():
        function, settings = _unwrapped(attack.function), _settings(attack.function)
        if function in rows:
            changed = [each for each in settings if f"`{each}`" not in rows[function][2]]
            rows[function][3] += f" `{name}` has {codes(changed)}."
            continue
        # A file's docstring names the method and its source, and is given for the file's first attack.
        first = first_of.setdefault(function.__module__, name)
        about = summary(inspect.getmodule(function)) if first == name else f"See `{first}`."
        if attack.gradient:
            about += f" Its gradient is `{attack.gradient}`."
        norms = ", ".join(attack.norms) if attack.bounded else "Ignores ε"
        rows[function] = [source_link(f"`{name}`", function), norms, codes(settings), about]
    return table(["Name", "Norms", "Settings", "Method"], rows.values())


def spike_gradients() -> str:
    rows = ([f"`{rule()}`", prose(rule.summary)] for rule in RULES.values())
    return table(["Name and default", "Backward pass"], rows)


def checks() -> str:
    rows = (
        [f"`{name}`", fails, "Likewise." if response == above else response]
        for (_, (_, above)), (name, (fails, response)) in pairwise([("", ("", "")), *CHECKS.items()])
    )
    return table(["Check", "It fails if", "What the audit does"], rows)


def levels() -> str:
    def longest(stages: Any, setting: str = "steps") -> int:
        return max(stage.settings.get(setting, 0) for stage in stages)

    facts: dict[str, Callable[[Any], object]] = {
        "Samples on which spike gradients are tried": lambda level: level.tuning_samples,
        "Steps in the longest run": lambda level: longest(level.stages),
        "Runs in the largest population": lambda level: FAMILY * longest(level.stages, "families"),
        "Multiplications to try all of a sample's inputs": lambda level: (
            f"{level.listing_work / 1e9:g} billion"
        ),
        "Survivors that queries probe": lambda level: samples_to_rule_out(level.probe_share) or "all",
        "Queries for each, at most": lambda level: f"{level.probe_queries:,}",
        "Far survivors in a long run": lambda level: samples_to_rule_out(level.far_share),
        "Randomized model: steps in the longest run": lambda level: longest(level.late_random_stages),
        "Randomized model: draws per gradient": lambda level: ", ".join(map(str, level.ladder)),
        "Randomized model: draws that score": lambda level: level.scoring_draws,
    }
    rows = ([name, *map(fact, LEVELS.values())] for name, fact in facts.items())
    return table(["", *(f"`{name}`" for name in LEVELS)], rows)


def recipes() -> str:
    """The rows of one table in a paper share a row here."""
    rows: dict[str, list[str]] = {}
    for name, path in RECIPES.items():
        text = path.read_text(encoding="utf-8")
        comment = " ".join(line[2:] for line in takewhile(lambda s: s.startswith("#"), text.splitlines()))
        link = f"[`{name}`](../../src/spikeproof/runs/recipes/{path.name})"
        about = re.sub(r"^The \S+ row of", "That data's row of", re.split(r"(?<=\.) ", comment)[0])
        rows.setdefault(about, []).append(link)
    return table(["Recipe", "What it is"], ([", ".join(links), about] for about, links in rows.items()))


def studies() -> str:
    """A study that is named after a paper's table or figure needs no row of its own."""
    replicas = [name for name in STUDIES if re.search(r"-(table|figure)\d", name)]
    rows = [
        [f"`{name}`", tomllib.loads(path.read_text(encoding="utf-8"))["title"]]
        for name, path in STUDIES.items()
        if name not in replicas
    ]
    return table(
        ["Study", "What it measures"], [*rows, [codes(replicas), "That table or figure of the paper."]]
    )


def _unwrapped(function: Any) -> Any:
    return getattr(function, "func", function)


def _assignments(settings: Mapping[str, Any]) -> str:
    return codes(f"{key}={value(given)}" for key, given in flattened(settings).items())


def _settings(function: Callable) -> list[str]:
    return [
        name if parameter.default is None else f"{name}={value(parameter.default)}"
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
