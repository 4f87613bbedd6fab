"""One attack with everything that fixes how it runs, and reading that from `name(key=value, ...)`."""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Literal, get_args, get_type_hints

import torch
from pydantic import Field, create_model
from torch import Tensor

from spikeproof import usercode
from spikeproof.attacks.catalog import ATTACKS, Attack
from spikeproof.attacks.choice import ChoosingTarget
from spikeproof.attacks.estimate import EstimatingTarget
from spikeproof.attacks.route import Gradient, Method, Route, read_gradient
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import HUGE, THREATS
from spikeproof.errors import InputError, look_up
from spikeproof.records.settings import Settings, parse_fraction, validate
from spikeproof.records.text import parse_assignments

TARGETS: dict[Gradient, type[Target]] = {Method.CHOICE: ChoosingTarget, Method.ESTIMATE: EstimatingTarget}
MAY_BE_ZERO = ("toward", "decay", "confidence", "overshoot")
# For counts, such as steps and queries, and for sizes.
LIMITS = {int: 1_000_000, float: HUGE}


Source = Literal["source", "twin"]
SOURCES: tuple[Source, ...] = get_args(Source)
DrawProtocol = Literal["averaged", "known", "redraw", "fresh"]


@dataclass(frozen=True)
class AttackSpec:
    name: str  # A key of `ATTACKS`, or a reference to the user's function.
    attack: Attack
    settings: Mapping[str, Any] = field(default_factory=dict)
    route: Route = field(default_factory=Route)
    source: Source | None = None  # The model that is attacked in place of the audited one.
    protocol: DrawProtocol = "averaged"
    draws: int | None = None  # For each gradient or query. None takes `default_draws`, or else the level's.
    default_draws: int | None = None
    start: Literal["worst", "clean"] | None = None  # In place of the attack's own start.
    proposals: Tensor | None = None  # Inputs that are ready, one per sample, in place of running the attack.
    # For the audit's own attacks: gradients may come from a faster form, and fewer draws may choose the inputs.
    approximate: bool = False
    inside: bool = False  # Its target is an `InteriorTarget`,
    recodes: bool = False  # whose gradients are in the encoder's spikes.
    untouched: bool = False  # It calls the model as deployed, with no copy and no repair.
    batch_size: int | None = None  # In place of the audit's, for a population on a small model.
    stream: int = 0  # With a built-in attack's name, this seeds it.
    remark: str = ""  # Why it runs, for the label.
    repeat: int = 1  # Which run of this very attack it is.
    title: str | None = None  # The user's own spelling, or a name for a set of trials.

    @property
    def label(self) -> str:
        """What the record calls the attack."""
        if self.title:
            return self.title
        protocol = self.protocol if self.protocol == "fresh" else None
        shown = {**self.settings, "source": self.source, "protocol": protocol, "draws": self.draws}
        spelled = ",".join(f"{key}={value}" for key, value in shown.items() if value is not None)
        words = [f"{self.name}({spelled})" if spelled else self.name, self.remark]
        return " ".join(filter(None, [*words, f"#{self.repeat}" if self.repeat > 1 else ""]))

    @property
    def held(self) -> bool:
        """Whether every call of the attack sees the same draw."""
        return self.protocol in ("known", "redraw")

    @property
    def follows_own_gradients(self) -> bool:
        """Whether it climbs a gradient of the audited model, rather than querying it or using a source."""
        return not (self.attack.queries or self.source)


def built_in(name: str, route: Route | None = None, **settings: Any) -> AttackSpec:
    return AttackSpec(name, ATTACKS[name], settings, route or Route())


class _Shared(Settings):
    """The settings that every attack takes."""

    gradient: str | None = None
    straight_through: bool = False
    detach_reset: bool = False
    source: Source | None = None
    protocol: DrawProtocol = "averaged"
    draws: int | None = Field(None, ge=1, le=4096)


def split_attacks(attacks: str | Sequence[str]) -> list[str]:
    """Split at the commas outside parentheses, and drop repeats."""
    texts = [attacks] if isinstance(attacks, str) else attacks
    parts = [part.strip() for text in texts for part in re.split(r",(?![^()]*\))", text)]
    return list(dict.fromkeys(part for part in parts if part))


def _split_settings(text: str) -> tuple[str, dict[str, Any]]:
    match = re.fullmatch(r"(.*?)\s*\(([^()]*)\)", text)
    if match is None:
        return text, {}
    return match[1], parse_assignments(part for part in match[2].split(",") if part.strip())


def parse_attack(text: str, norm: str, gradient: str | None = None) -> AttackSpec:
    """Read `pgd`, `pgd(steps=7,gradient=rga)` or `file.py:attack`. `gradient` is for those that name none."""
    name, given = _split_settings(text)
    attack = _users_attack(name) if usercode.is_reference(name) else look_up("attack", name, ATTACKS)
    if attack.bounded and norm not in attack.norms:
        raise InputError(f"{name} is not defined under {norm}. Give --norm {' or '.join(attack.norms)}.")
    given = {key: _number(value) for key, value in given.items()}
    checked = validate(_schema(attack.function), given, f"The attack {text}")
    settings = {key: getattr(checked, key) for key in given if key not in _Shared.model_fields}
    if name in ATTACKS:
        _check_limits(text, settings)
    chosen = checked.gradient or gradient
    own = None if attack.queries else read_gradient(chosen) if chosen else attack.gradient
    route = Route(own, checked.straight_through, checked.detach_reset)
    return AttackSpec(
        name, attack, settings, route, checked.source, checked.protocol, checked.draws, title=text
    )


def _check_limits(text: str, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        limit = LIMITS.get(type(value))
        if limit and not (0 < value <= limit or (value == 0 and key in MAY_BE_ZERO)):
            raise InputError(
                f"The attack {text} has {key} = {value}. It must be a positive number, and at most {limit:,.0f}."
            )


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

    return Attack(explained, THREATS)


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
