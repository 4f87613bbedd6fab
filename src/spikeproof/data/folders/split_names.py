"""Which files are for training and which for testing, going by their names."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from spikeproof.errors import InputError

Part = TypeVar("Part")

WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "t10k": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "eval": "validation",
    "dev": "validation",
}
# These say nothing of a split, and are often joined to its name.
FILLER = "(?:set|data|split|images|imgs|files|samples)"


def role_of(name: str) -> str | None:
    """The one role that is a word of `name`, as in seg_test, valSet or traindata: train, test or validation."""
    words = re.findall(r"t10k|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    roles = {WORDS.get(re.sub(f"^{FILLER}+|{FILLER}+$", "", word)) for word in words} - {None}
    return roles.pop() if len(roles) == 1 else None


def is_only_a_role(name: str) -> bool:
    """Whether `name` says nothing else, as Test and test_set do and my-test-photos does not."""
    return re.sub(rf"[\W_]|{FILLER}", "", name.lower()) in WORDS


def by_role(files: Iterable[tuple[str, Path]]) -> dict[str, list[Path]]:
    """Each (name, path) under the role in the last part of its name that has one."""
    found: dict[str, list[Path]] = {}
    for name, path in files:
        found.setdefault(next(filter(None, map(role_of, reversed(name.split("/")))), "all"), []).append(path)
    if "all" in found and len(found) > 1:
        raise InputError(
            f"{found['all'][0]} names no split, though others do. Put train or test in its name."
        )
    return found


def settle_roles(parts: Mapping[str, Part], notes: list[str]) -> dict[str, Part]:
    """`parts` with training first, and with the validation set as the test set where there is no other."""
    settled = {role: parts[role] for role in ("all", "train", "test") if role in parts}
    if "validation" in parts and "test" in parts:
        notes.append("The validation set is not used: training holds out its own, and there is a test set.")
    elif "validation" in parts:
        settled["test"] = parts["validation"]
    return settled
