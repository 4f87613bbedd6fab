"""One attack with everything that fixes how it runs, and reading that from `name(key=value, ...)`."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Literal, NamedTuple, get_type_hints

import torch
from pydantic import Field, create_model
from torch import Tensor

from spikeproof import usercode
from spikeproof.attacks.catalog import ATTACKS, Attack
from spikeproof.attacks.choice import ChoosingTarget
from spikeproof.attacks.estimate import EstimatingTarget
from spikeproof.attacks.threat import HUGE, NORMS
from spikeproof.errors import InputError, look_up, unknown
from spikeproof.nn.gradients import RULES, parse_gradient
from spikeproof.records.settings import Settings, parse_fraction, validate
from spikeproof.records.text import parse_assignments

OWN_GRADIENT = "model"
# Gradients that take more than a rule for the spikes' backward pass.
TARGETS = {"choice": ChoosingTarget, "estimate": EstimatingTarget}
MAY_BE_ZERO = ("toward", "decay", "confidence", "overshoot")
# For counts, such as steps and queries, and for sizes.
LIMITS = {int: 1_000_000, float: HUGE}


class Route(NamedTuple):
    """How gradients get from the loss to the input."""

    gradient: str | None = None
    straight_through: bool = False
    detach_reset: bool = False

    @property
    def rule(self) -> str:
        return (self.gradient or OWN_GRADIENT).partition(":")[0]

    def sharpened(self, factor: float) -> "Route":
        """The same kind of surrogate, `factor` times as sharp. Other gradients stay as they are."""
        name, _, setting = (self.gradient or "").partition(":")
        if name == "arctan":
            return self._replace(gradient=f"arctan:{float(setting) * factor:.3g}")
        if name == "assg":
            share = math.atan(factor * math.tan(math.pi / 2 * float(setting))) * 2 / math.pi
            return self._replace(gradient=f"assg:{min(share, 0.999):.3g}")
        return self

    def __str__(self) -> str:
        extras = {"straight-through": self.straight_through, "reset detached": self.detach_reset}
        return ", ".join([self.gradient or OWN_GRADIENT, *(name for name, on in extras.items() if on)])


@dataclass(frozen=True)
class Step:
    name: str
    attack: Attack
    settings: Mapping[str, Any] = field(default_factory=dict)
    route: Route = field(default_factory=Route)
    source: str | None = None  # The model that is attacked in place of the audited one.
    protocol: str = "averaged"
    draws: int | None = None  # None: the level's.
    start: Literal["worst", "clean"] | None = None  # In place of the attack's own start.
    proposals: Tensor | None = None  # Inputs that are ready, one per sample, in place of running the attack.

    @property
    def held(self) -> bool:
        return self.protocol in ("known", "redraw")


def built_in(name: str, route: Route | None = None, **settings: Any) -> Step:
    """A step named as `--attacks` would spell it."""
    spelled = ",".join(f"{key}={value}" for key, value in settings.items())
    return Step(f"{name}({spelled})" if settings else name, ATTACKS[name], settings, route or Route())


class _Shared(Settings):
    """The settings that every attack takes."""

    gradient: str | None = None
    straight_through: bool = False
    detach_reset: bool = False
    source: Literal["source", "twin"] | None = None
    protocol: Literal["averaged", "known", "redraw", "fresh"] = "averaged"
    draws: int | None = Field(None, ge=1, le=4096)


def split_attacks(attacks: str | Sequence[str]) -> list[str]:
    """Split at the commas outside parentheses, and drop repeats."""
    texts = [attacks] if isinstance(attacks, str) else attacks
    parts = [part.strip() for text in texts for part in re.split(r",(?![^()]*\))", text)]
    return list(dict.fromkeys(part for part in parts if part))


def split_settings(text: str) -> tuple[str, dict[str, Any]]:
    match = re.fullmatch(r"(.*?)\s*\(([^()]*)\)", text)
    if match is None:
        return text, {}
    return match[1], parse_assignments(part for part in match[2].split(",") if part.strip())


def parse_step(text: str, norm: str, gradient: str | None = None) -> Step:
    """Read `pgd`, `pgd(steps=7,gradient=rga)` or `file.py:attack`. `gradient` is for those that name none."""
    name, given = split_settings(text)
    attack = _users_attack(name) if usercode.is_reference(name) else look_up("attack", name, ATTACKS)
    if attack.bounded and norm not in attack.norms:
        raise InputError(f"{name} is not defined under {norm}. Give --norm {' or '.join(attack.norms)}.")
    given = {key: _number(value) for key, value in given.items()}
    checked = validate(_schema(attack.function), given, f"The attack {text}")
    settings = {key: getattr(checked, key) for key in given if key not in _Shared.model_fields}
    if name in ATTACKS:
        _check_limits(text, settings)
    rule = None if attack.queries else read_gradient(checked.gradient or gradient or attack.gradient)
    route = Route(rule, checked.straight_through, checked.detach_reset)
    return Step(text, attack, settings, route, checked.source, checked.protocol, checked.draws)


def _check_limits(text: str, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        limit = LIMITS.get(type(value))
        if limit and not (0 < value <= limit or (value == 0 and key in MAY_BE_ZERO)):
            raise InputError(
                f"The attack {text} has {key} = {value}. It must be a positive number, and at most {limit:,.0f}."
            )


def read_gradient(text: str | None) -> str | None:
    """A gradient's name as it is recorded. None stands for the model's own."""
    if text is None or text == OWN_GRADIENT:
        return None
    if text.partition(":")[0] not in RULES and text not in TARGETS:
        raise unknown("gradient", text, [OWN_GRADIENT, *RULES, *TARGETS])
    return text if text in TARGETS else str(parse_gradient(text))


def _number(value: Any) -> Any:
    return parse_fraction(value) if isinstance(value, str) and re.fullmatch(r"[\d./]*\d", value) else value


def _users_attack(reference: str) -> Attack:
    function = usercode.resolve(reference)
    try:
        inspect.signature(function).bind("target", "x", "y", "threat")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{reference} cannot be called as attack(target, x, y, threat): {error}. "
            "Further arguments need defaults, and are keyword-only if they are settings."
        ) from None

    @wraps(function)
    def explained(*arguments: Any, **settings: Any) -> Tensor:
        try:
            with torch.enable_grad(), usercode.search_path(reference):
                return function(*arguments, **settings)
        except InputError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[1:2]
            line = f" at line {place[0].lineno}" if place else ""
            raise InputError(f"{reference} failed{line} with {type(error).__name__}: {error}") from error

    return Attack(explained, NORMS)


def _schema(function: Callable[..., Any]) -> type[_Shared]:
    """An attack's keyword-only arguments, checked against their annotations."""
    try:
        hints = get_type_hints(getattr(function, "func", function))
    except (NameError, TypeError):
        hints = {}
    fields: dict[str, Any] = {
        name: (hints.get(name, Any) | None, None)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in _Shared.model_fields
    }
    return create_model("AttackSettings", __base__=_Shared, **fields)
