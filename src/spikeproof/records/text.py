"""Reading text files however an editor saved them."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from spikeproof.errors import InputError
from spikeproof.records.settings import Schema, validate

MAX_TOML_BYTES, MAX_TOML_DEPTH = 1 << 20, 32
# The parser's memory grows with the square of the number of a key's parts.
LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_TOML_DEPTH}}}"""
)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ending."""
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_TOML_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a TOML file. Is it the right file?")
    text = read_text(path)
    try:
        return _parse_toml(text, path)
    except tomllib.TOMLDecodeError as error:
        # In ASCII, so that a no-break space or a curly quote shows.
        place, lines = re.search(r"line (\d+)", str(error)), text.split("\n")
        line = f" The line is {lines[int(place[1]) - 1][:120]!a}." if place else ""
        raise InputError(
            f"{path} is not valid TOML: {error}.{line} Use plain spaces, and straight quotes around text "
            'and fractions, as in eps = "8/255".'
        ) from None


def _parse_toml(text: str, where: object) -> dict[str, Any]:
    too_deep = InputError(f"{where} nests keys or lists more than {MAX_TOML_DEPTH} deep, which is the limit.")
    too_long = InputError(f"{where} has a whole number of more than 64 bits, which is the limit.")
    if LONG_KEY.search(text):
        raise too_deep
    try:
        level: list[Any] = [table := tomllib.loads(text)]
    except tomllib.TOMLDecodeError:
        raise
    except (RecursionError, ValueError) as error:
        raise (too_long if isinstance(error, ValueError) else too_deep) from None
    for _ in range(MAX_TOML_DEPTH):
        nested = (
            part.values() if isinstance(part, dict) else part
            for part in level
            if isinstance(part, dict | list)
        )
        level = [value for part in nested for value in part]
        if any(isinstance(value, int) and value.bit_length() > 64 for value in level):
            raise too_long
    if level:
        raise too_deep
    return table


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` flags. A value is TOML where it parses as TOML, and plain text otherwise."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE, found {assignment!r}.")
        try:
            values[key] = _parse_toml(f"value = {text}", f"The value of {key[:60]}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def check_format(found: object, newest: int, path: Path) -> None:
    """Refuse a record that this release cannot read."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(
            f"{path} has format {found!r}, and this spikeproof reads formats up to {newest}. "
            "If a newer release wrote it, upgrade spikeproof."
        )


def parse_record(text: str, newest: int, path: Path) -> dict[str, Any]:
    """One JSON object with a format number that this release reads."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy, or make it again.") from None
    check_format(record.get("format") if isinstance(record, dict) else None, newest, path)
    return record


def read_record(schema: type[Schema], path: Path, text: str | None = None) -> Schema:
    """The record in `path`, or in that line of it. The default of its `format` is the newest there is."""
    newest = schema.model_fields["format"].default
    return validate(schema, parse_record(read_text(path) if text is None else text, newest, path), str(path))
