"""The user's own model and defenses. A recipe only names them: they run when the user hands them over."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from spikeproof import usercode
from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.models.factory import call_factory


@dataclass
class UserCode:
    model: Any = None  # a module, or a callable that returns one
    defenses: dict[str, type[Defense]] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)  # the user's own modules that the sources import

    @classmethod
    def gather(cls, pieces: Any) -> "UserCode":
        """From `file.py:name` references, modules, factories, and defense classes or instances."""
        code = cls()
        for piece in pieces if isinstance(pieces, list | tuple) else [pieces] if pieces else []:
            code.add(piece)
        return code

    def add(self, piece: Any) -> str:
        """Keep `piece`, and return the name that a recipe knows it by."""
        found = usercode.resolve(piece) if isinstance(piece, str) else piece
        found = type(found) if isinstance(found, Defense) else found
        if not callable(found):
            raise InputError(f"{piece!r} is not a module, a function that returns one, or a Defense.")
        own_name = getattr(found, "__name__", type(found).__name__).strip("<>")
        name = piece if isinstance(piece, str) else f"python:{own_name}"
        if isinstance(found, type) and issubclass(found, Defense):
            self.defenses[name.rpartition(":")[2]] = found
        else:
            self.model = found
        self.sources.append(_source(piece if isinstance(piece, str) else found))
        if isinstance(piece, str):
            self.imported += usercode.imported_sources(piece)
        return name

    @property
    def pieces(self) -> list[Any]:
        """The model and the defenses, in the form that `gather` takes."""
        return [piece for piece in (self.model, *self.defenses.values()) if piece is not None]

    @property
    def hash(self) -> str | None:
        """Changes when the code does, and not with its comments or layout. None without code."""
        sources = digest(self.sources) if self.sources else None
        if not isinstance(self.model, nn.Module):
            return sources
        # A module may be put together from stock layers, so its source alone does not tell it from another.
        return digest(sources, [(name, type(layer).__name__) for name, layer in self.model.named_modules()])

    @property
    def imports_hash(self) -> str | None:
        """A hash of the user's own modules that the code imports, or None if it imports none."""
        return digest(self.imported) if self.imported else None

    def build_model(
        self, name: str, shape: Iterable[int], classes: int, arguments: dict[str, Any]
    ) -> nn.Module:
        """The factory gets `arguments`, and `shape` and `classes` if it has parameters of those names."""
        if self.model is None:
            raise missing_code(name, "model")
        if isinstance(self.model, nn.Module):
            return self.model
        offered = {"shape": tuple(shape), "classes": classes}
        wanted = inspect.signature(self.model).parameters
        advice = "It may take `shape` and `classes`; give any other as --arg KEY=VALUE."
        given = {key: offered[key] for key in offered if key in wanted} | arguments
        return call_factory(self.model, name, given, advice)


def _source(piece: Any) -> str:
    """The whole file of a reference, or an object's own definition. Empty where there is none to read."""
    try:
        if isinstance(piece, str):
            return usercode.plain_source(usercode.file_of(piece))
        defined: Any = type(piece) if isinstance(piece, nn.Module) else piece
        if defined.__module__.startswith(("torch.", "spikeproof.")) or defined.__name__ == "<lambda>":
            return ""
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(defined))))
    except (OSError, TypeError, AttributeError, SyntaxError, ValueError):
        return ""


def missing_code(name: str, kind: str) -> InputError:
    reference = name.replace("python:", "your_file.py:", 1)
    return InputError(
        f"The recipe names {name!r} as its {kind}, and spikeproof never runs code that a run folder names. "
        f"If you trust it, pass it again: --code {reference} (`train` takes --{kind}; in Python, code=[...]). "
        "A defense must be a subclass of spikeproof.Defense."
    )
