"""Typed settings that refuse an unknown key and name the nearest valid one."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from spikeproof.errors import InputError, unknown

# The limits of numbers that have no natural one. They lie far beyond any use, and well within float32 and int64.
LARGEST = 1e6
MOST = 10**9


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config.get("extra") == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    raise unknown("key", str(key), cls.model_fields)
        return values


def parse_fraction(value: Any) -> Any:
    """Read "8/255" or "0.031" as a float. Anything but text passes unchanged."""
    if not isinstance(value, str):
        return value
    try:
        top, slash, bottom = value.partition("/")
        return float(Fraction(float(top)) / Fraction(float(bottom) if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"Expected a number such as 0.031 or 8/255, found {value!r}.") from None


Number = Annotated[float, BeforeValidator(parse_fraction)]
Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], values: Any, where: str) -> Schema:
    """Build `schema` from `values`, or raise an InputError that names each fault and `where` it is."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{where}: " + " ".join(_explain(fault) for fault in error.errors()[:5])) from None


def _explain(fault: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return f"{key} is missing."
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
        return f"{key}: {cause}" if key else cause
    return f"{key or 'the value'} is {fault['input']!r:.80}. {fault['msg']}."


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, table by table. A dotted key such as "stod.patch" reaches into its table."""
    result: dict[str, Any] = {}
    for layer in layers:
        for dotted, value in layer.items():
            key, dot, rest = dotted.partition(".")
            value = {rest: value} if dot else value
            if isinstance(value, Mapping):
                below = result.get(key)
                value = merged(below if isinstance(below, Mapping) else {}, value)
            result[key] = value
    return result


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
