"""Reading weights as people save them, without executing any pickle."""

import pickletools
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from spikeproof.errors import InputError, unknown
from spikeproof.records.outputs import write_output

WRAPPER_KEYS = ("state_dict", "model_state_dict", "net", "model")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
# What training scripts keep beside the weights, and a pickle would rebuild by a call. None of it is rebuilt.
BYSTANDERS = re.compile(
    r"numpy\.(_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer)|dtype|random\..*)"
    r"|(pathlib|datetime)\..*|types\.SimpleNamespace|(builtins\.)?(range|slice|frozenset)"
)
TABLES = re.compile(r"collections\.defaultdict|.*\.(EasyDict|CfgNode|AttributeDict|AttrDict|Munch)")
MAX_DEPTH = 6
ADVICE = "Save the weights alone, with torch.save(model.state_dict(), path)."


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or PyTorch file, out of its wrappers."""
    return Checkpoint(path).weights()[1]


@contextmanager
def guarding(path: Path | None) -> Iterator[None]:
    """Around running a user's code: a script that trains when it is imported may save over the weights at `path`."""
    if path is None or not path.is_file():
        yield
        return
    path, content = path.resolve(), path.read_bytes()
    try:
        yield
    finally:
        if not path.is_file() or path.read_bytes() != content:
            write_output(path, content)
            raise InputError(
                f"Importing the model's code wrote over {path.name}, which has been put back. Keep the script's "
                "training under `if __name__ == '__main__':`."
            )


class Checkpoint:
    """A safetensors or PyTorch file. A key such as `state.model_ema` names a place in it."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"{path} is neither a run folder nor a file of weights. Check the path.")
        self.path = path
        try:
            self.stored: object = load_file(path)
        except SafetensorError:
            self.stored = _tensors_only(path)

    def weights(self, key: str | None = None) -> tuple[str, dict[str, Tensor]]:
        """The state dict under `key`, or else in the usual place; and the key of that place."""
        stored, place = self.stored, key.split(".") if key else []
        for part in place:
            if part not in (entries := _entries(stored)):
                raise unknown(f"key in {self.path}:", part, entries)
            stored = entries[part]
        while not _is_state_dict(stored):
            place.append(self._usual_key(stored))
            stored = _entries(stored)[place[-1]]
        return ".".join(place), _unprefixed(stored)

    def sets_for(self, shapes: list[tuple[int, ...]]) -> list[str]:
        """The keys of the places that hold a tensor for each of `shapes`, whatever they are called."""
        return _holders(self.stored, Counter(shapes), []) if shapes else []

    def _usual_key(self, stored: object) -> str:
        """A usual key, or else that of the only state dict there is."""
        entries = _entries(stored)
        usual = [key for key in WRAPPER_KEYS if isinstance(entries.get(key), Mapping)][:1]
        if len(found := usual or [key for key, entry in entries.items() if _is_state_dict(entry)]) == 1:
            return found[0]
        if isinstance(stored, _Skipped):
            raise InputError(
                f"{self.path} holds a whole pickled {type(stored).__name__}, and spikeproof runs no pickled "
                f"code. {ADVICE}"
            )
        held = f"the keys {list(stored)[:8]}" if isinstance(stored, Mapping) else f"a {type(stored).__name__}"
        raise InputError(
            f"{self.path} holds {held}. Expected one state dict, alone or under one of {WRAPPER_KEYS}. {ADVICE}"
        )


class _Skipped:
    """Takes the place of an object in the file, whose class is never imported and whose state is dropped."""

    def __init__(self, *_: object) -> None:
        if not BYSTANDERS.fullmatch(type(self).__name__):
            raise InputError(f"asks to run {type(self).__name__}")

    def __setstate__(self, state: object) -> None:
        pass


class _Table:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _tensors_only(path: Path) -> object:
    """PyTorch's restricted reader stops at any class that it does not know, so it is given a blank for each."""
    try:
        # From an open file, since PyTorch would choose its reader by the suffix.
        with path.open("rb") as file:
            names = _classes_in(file)
            blanks: list[Any] = [
                (_Table if TABLES.fullmatch(name) else type(name, (_Skipped,), {}), name) for name in names
            ]
            file.seek(0)
            with torch.serialization.safe_globals(blanks):
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{path} has PyTorch's format from before 1.6, which torch {torch.__version__} reads only by "
                "running pickled code. If you trust the file, load it yourself and save it again."
            ) from None
        damage = f"is damaged, or holds more than tensors ({type(error).__name__})"
        fault = error if isinstance(error, InputError) else damage
        raise InputError(f"{path} {fault}, and spikeproof runs no pickled code. {ADVICE}") from None


def _classes_in(file: BinaryIO) -> Iterable[str]:
    """PyTorch lists them only for its zip format. In the older one, the data are the fourth pickle."""
    zipped = file.read(2) == b"PK"
    file.seek(0)
    if zipped:
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)
    named = {
        str(name) for _ in range(4) for code, name, _ in pickletools.genops(file) if code.name == "GLOBAL"
    }
    return {re.sub(r"^__builtin__ x?", "builtins.", name).replace(" ", ".") for name in named}


def _entries(stored: object) -> dict[str, Any]:
    """What lies one step down. In a state dict, that step is the first part of the tensors' names."""
    if _is_state_dict(stored):
        entries = defaultdict[str, dict[str, Tensor]](dict)
        for name, tensor in stored.items():
            first, _, rest = name.partition(".")
            entries[first].update({rest: tensor} if rest else {})
        return {key: entry for key, entry in entries.items() if entry}
    if isinstance(stored, list | tuple):
        stored = dict(enumerate(stored))
    return {str(key): entry for key, entry in stored.items()} if isinstance(stored, Mapping) else {}


def _holders(stored: object, shapes: Counter[tuple[int, ...]], place: list[str]) -> list[str]:
    """The innermost places with all of `shapes`. An optimizer has those shapes too, but no weights."""
    entries = _entries(stored)
    if "param_groups" in entries or len(place) > MAX_DEPTH:
        return []
    inner = [key for name, entry in entries.items() for key in _holders(entry, shapes, [*place, name])]
    values = stored.values() if isinstance(stored, Mapping) else entries.values()
    holds = shapes <= Counter(tuple(value.shape) for value in values if isinstance(value, Tensor))
    return inner or ([".".join(place)] if holds and place else [])


def _unprefixed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for prefix in WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in weights):
            return _unprefixed({key.removeprefix(prefix): tensor for key, tensor in weights.items()})
    return dict(weights)


def _is_state_dict(stored: object) -> TypeGuard[Mapping[str, Tensor]]:
    if not (isinstance(stored, Mapping) and stored):
        return False
    return all(isinstance(key, str) and isinstance(value, Tensor) for key, value in stored.items())
