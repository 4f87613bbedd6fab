"""The batch files of CIFAR-10 and CIFAR-100, binary or pickled."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from spikeproof.data.formats.limits import GIB, check_limit, damaged, reading
from spikeproof.errors import InputError
from spikeproof.records.text import read_text

SHAPE = (3, 32, 32)
IMAGE_BYTES = 3 * 32 * 32


def read_batch(path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images [N, 3, 32, 32] and their labels [N]; for CIFAR-100, the fine ones."""
    with reading(path):
        if path.suffix == ".bin":
            images, labels = _binary_batch(path, label_bytes=1 if classes == 10 else 2)
        else:
            batch = _unpickle(path)
            images, labels = batch["data"].array(), batch["labels" if classes == 10 else "fine_labels"]
            labels = labels.array() if isinstance(labels, _Array) else np.fromiter(labels, np.int64)
        if images.dtype != np.uint8 or images.shape != (labels.size, IMAGE_BYTES) or not labels.size:
            raise damaged(path, f"it has images of shape {list(images.shape)} for {labels.size} labels")
        if labels.min() < 0 or labels.max() >= classes:
            raise damaged(path, f"it has labels outside 0 to {classes - 1}")
        return images.reshape(-1, *SHAPE), labels.ravel()


def read_class_names(path: Path) -> list[str]:
    if path.suffix == ".txt":
        return read_text(path).split()
    with reading(path):
        meta = _unpickle(path)
        return [_text(name) for name in meta.get("fine_label_names") or meta["label_names"]]


def _content(path: Path) -> bytes:
    check_limit(path.stat().st_size, GIB, "bytes", path)
    return path.read_bytes()


def _binary_batch(path: Path, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    content, record = _content(path), label_bytes + IMAGE_BYTES
    if len(content) % record:
        raise damaged(path, f"its {len(content):,} bytes are no whole number of {record:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, record)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _unpickle(path: Path) -> dict[str, Any]:
    content = _content(path)
    # The unpickler would allocate whatever a length or a memo index asks for; this pass allocates nothing.
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") or opcode.name == "FRAME":
            check_limit(argument or 0, len(content), "entries", path)
    return {_text(key): value for key, value in _ArraysOnly(content, path).load().items()}


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin1")


class _Array:
    """Notes what a pickle asks of NumPy without doing it: NumPy's own hooks can forge object pointers."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        if hasattr(self, "state"):
            _, shape, dtype, is_fortran, content = self.state
        else:
            content, dtype, shape, order = self.arguments
            is_fortran = order == "F"
        integers = np.dtype(_text(dtype.state[1]) + _text(dtype.arguments[0]))
        if integers.kind not in "iu":
            raise ValueError(f"it has an array of {integers}")
        content = content.encode("latin1") if isinstance(content, str) else content
        return np.frombuffer(content, integers).reshape(shape, order="F" if is_fortran else "C")


class _ArraysOnly(pickle.Unpickler):
    def __init__(self, content: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")
        self.path = path

    def find_class(self, module: str, name: str) -> Any:
        # Each class is made anew, because a pickle can also set attributes on the classes that it is given.
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return type(name, (_Array,), {})
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, _: text
        raise InputError(
            f"{self.path} is a pickle that asks to run {module}.{name}, and only arrays are admitted. "
            "It is not a CIFAR file: use the official archive."
        )
