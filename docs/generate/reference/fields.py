"""Tables of a pydantic model's or a named tuple's fields. A field's meaning is the docstring below it."""

import ast
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from docs.generate.markdown import codes, paragraphs, prose, source_link, table


def meaning(owner: type, name: str) -> str:
    """The nearest description of the field, in the class or in one that it inherits from."""
    ours = [base for base in owner.__mro__ if base.__module__.startswith("spikeproof")]
    found = (docstrings[name] for docstrings in map(_docstrings, ours) if name in docstrings)
    field = getattr(owner, "model_fields", {}).get(name)
    return prose(next(found, field and field.description))


def meanings(schema: type[BaseModel]) -> dict[str, str]:
    return {path: text for path, _, text in _walk(schema, "")}


def settings_table(schema: type[BaseModel], shown: Callable[[str], bool] = lambda _: True) -> str:
    """What a user may write. Keys of inner tables are spelled `outer.inner`, and equal keys share a row."""
    keys = defaultdict(list)
    for path, field, text in _walk(schema, ""):
        if shown(path):
            keys[text + " Required." * field.is_required()].append(path + _default(field))
    return table(["Key and default", "Meaning"], ([codes(names), text] for text, names in keys.items()))


# Their names say enough.
HOW_IT_RAN = {
    "format",
    "samples",
    "level",
    "seed",
    "version",
    "kernel",
    "device",
    "batch_size",
    "ranks",
    "seconds",
}
HOW_IT_RAN |= {"precision", "gradient_precision", "products", "fingerprint"}


def record_table(schema: type[BaseModel]) -> str:
    """The top level of a record. Its inner fields are described in the source."""
    fields = {path: text for path, _, text in _walk(schema, "") if text and "." not in path}
    rows = ([f"`{path}`", text] for path, text in fields.items() if path not in HOW_IT_RAN)
    others = f"{codes(path for path in fields if path in HOW_IT_RAN)} say how it was made."
    return paragraphs(
        table(["Field", "Meaning"], rows), f"{others} {source_link('Every field, with its type', schema)}"
    )


def arrays_table(arrays: Any) -> str:
    return table(
        ["Array", "Holds"], ([f"`{name}`", meaning(arrays, name)] for name in get_type_hints(arrays))
    )


def value(given: Any) -> str:
    """As it is written in TOML, with a budget in 255ths."""
    if isinstance(given, float):
        in_levels = abs(given * 255 - round(given * 255)) < 1e-9 and given != round(given, 4)
        return f"{round(given * 255)}/255" if in_levels else f"{given:.4g}"
    return given if isinstance(given, str) else json.dumps(given, default=lambda part: part.model_dump())


def _walk(schema: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo, str]]:
    """Each field by its dotted path, with its meaning."""
    for name, field in schema.model_fields.items():
        path, text = prefix + name, meaning(schema, name)
        if len(choices := _choices(field.annotation)) > 1 and not all(f"`{c}`" in text for c in choices):
            text += f" One of {codes(choices)}."
        yield path, field, text.strip()
        if inner := _inner(field.annotation):
            yield from _walk(inner, path + ("[]." if get_origin(field.annotation) is list else "."))


def _inner(annotation: Any) -> type[BaseModel] | None:
    if inspect.isclass(annotation) and not get_origin(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_inner, get_args(annotation))), None)


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _default(field: FieldInfo) -> str:
    if field.is_required() or _inner(field.annotation):
        return ""
    default = field.get_default(call_default_factory=True)
    return "" if default in (None, "", [], {}, ()) else f"={value(default)}"


@cache
def _docstrings(owner: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(inspect.getsource(owner)).body
    except OSError:  # It was made by `create_model`, and its fields have descriptions.
        return {}
    return {
        field.target.id: below.value.value
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
