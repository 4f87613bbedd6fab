"""What can be asked for by name: models, defenses, attacks, spike gradients, levels, recipes and studies."""

import inspect
import re
import tomllib
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

import torch

from docs.generate.markdown import codes, prose, source_link, summary, table
from docs.generate.reference.fields import settings_table, value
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
from spikeproof.reporting.audits.comparison import FOOTNOTES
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
    rows, first_of = [], {}
    for name, architecture in MODELS.items():
        with torch.device("meta"):
            model = build(name, shape=EXAMPLE_SHAPES[architecture.takes[0]], classes=10)
        size = sum(weights.numel() for weights in model.parameters())
        function = _unwrapped(architecture.layers)
        first = first_of.setdefault(function, name)
        text = summary(function) if first == name else f"As `{first}`."
        if architecture.defaults:
            text += f" It changes the defaults to {_assignments(architecture.defaults)}."
        kind = "Spiking" if architecture.spiking else "ReLU"
        rows.append([source_link(f"`{name}`", function), kind, f"{size / 1e6:.2f}", text])
    return table(["Name", "Kind", "Millions of parameters", "Layout"], rows)


def defenses() -> str:
    rows = []
    for name, defense in DEFENSES.items():
        shared = DEFENSES["at"].model_fields if issubclass(defense, InnerAttack) and name != "at" else {}
        keys = [
            key if field.default is None else f"{key}={value(field.default)}"
            for key, field in defense.model_fields.items()
            if key not in shared or shared[key].default != field.default
        ]
        about = summary(inspect.getmodule(defense))
        if defense.recipe_defaults:
            about += f" It sets {_assignments(defense.recipe_defaults)}."
        rows.append(
            [source_link(f"`{name}`", defense), about, codes(keys) + ", and those of `at`" * bool(shared)]
        )
    return table(["Name", "Method", "Keys and defaults"], rows)


def defense(name: str) -> str:
    return settings_table(DEFENSES[name])


def attacks() -> str:
    rows, first_of = [], {}
    for name, attack in ATTACKS.items():
        function = _unwrapped(attack.function)
        # A file's docstring names the method and its source, and is given for the file's first attack.
        first = first_of.setdefault(function.__module__, name)
        about = summary(inspect.getmodule(function)) if first == name else f"See `{first}`."
        if attack.gradient:
            about += f" Its gradient is `{attack.gradient}`."
        norms = ", ".join(attack.norms) if attack.bounded else "Ignores ε"
        rows.append([source_link(f"`{name}`", function), norms, codes(_settings(attack.function)), about])
    return table(["Name", "Norms", "Settings", "Method"], rows)


def spike_gradients() -> str:
    rows = ([f"`{rule()}`", prose(rule.summary)] for rule in RULES.values())
    return table(["Name and default", "Backward pass"], rows)


def checks() -> str:
    return table(["Check", "It fails if", "What the audit does"], ([f"`{n}`", *m] for n, m in CHECKS.items()))


def marks() -> str:
    return table(["Mark", "Meaning"], FOOTNOTES.items())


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
    rows = []
    for name, path in RECIPES.items():
        text = path.read_text(encoding="utf-8")
        comment = " ".join(line[2:] for line in takewhile(lambda s: s.startswith("#"), text.splitlines()))
        link = f"[`{name}`](../../src/spikeproof/runs/recipes/{path.name})"
        rows.append([link, re.split(r"(?<=\.) ", comment)[0]])
    return table(["Recipe", "What it is"], rows)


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
