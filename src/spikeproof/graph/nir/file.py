"""Reading and writing a NIR file, which is HDF5 and may come from anywhere."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from spikeproof.errors import InputError, needed

MAX_NODES = 2_000
MAX_ENTRIES = 20 * MAX_NODES  # the groups and arrays of the file
MAX_BYTES = 1 << 30  # once unpacked
MAX_CHUNKS = 1 << 17  # in which the arrays are stored. HDF5 needs memory for each
MAX_DEPTH = 32
MAX_AXES = 8
# The arrays of a node that hold one number for each axis.
_PER_AXIS = ("shape", "input_shape", "input_type", "stride", "padding", "dilation", "kernel_size", "groups")

NODE_TYPES = (
    *("Input", "Output", "Affine", "Linear", "Scale", "Conv1d", "Conv2d", "SumPool2d", "AvgPool2d"),
    *("Flatten", "Delay", "Threshold", "I", "LI", "CubaLI", "IF", "LIF", "CubaLIF"),
)

Edge = tuple[str, str]


@dataclass
class FlatGraph:
    """A NIR graph without nesting. The nodes are those of the `nir` package, and `a.b` lay inside `a`."""

    nodes: dict[str, Any] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    entered: list[str] = field(default_factory=list)  # the nodes that an edge names from outside their graph


def nir_package() -> Any:
    return needed("nir", "nir", "This is a NIR file")


def kind(node: Any) -> str:
    """The node's type as the format names it."""
    return type(node).__name__


def read_graph(source: Path | io.BytesIO) -> FlatGraph:
    """The graph in a file.

    `nir.read` is not used, because it unpacks arrays of any size, follows links into other files, and
    refuses shapes that libraries do write.
    """
    nir_package()
    import h5py

    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"There is no file {source}.")
    try:
        with h5py.File(source, "r") as file:
            _check_size(file)
            if "node" not in file:
                raise InputError("it is HDF5, but has no group named node")
            return _flattened(nir_package().serialization.hdf2dict(file["node"]))
    except InputError as error:
        raise InputError(f"{source} cannot be run: {error}.") from None
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{source} is damaged, or is no NIR file ({error}). Export it again.") from None


def graph_bytes(graph: FlatGraph) -> bytes:
    """The file's content. The `nir` package checks that the shapes of the nodes agree."""
    nir, content = nir_package(), io.BytesIO()
    try:
        nir.write(content, nir.NIRGraph(dict(graph.nodes), list(graph.edges), graph.metadata))
    except ValueError as error:
        raise InputError(f"The nir package does not accept this network's graph ({error}).") from None
    return content.getvalue()


def _check_size(file: Any) -> None:
    """Go by what the file declares, before any array is unpacked."""
    import h5py

    groups, entries, size, chunks = [(file, 0)], 0, 0, 0
    while groups:
        group, depth = groups.pop()
        entries += len(group)
        if entries > MAX_ENTRIES or (group.name.endswith("/nodes") and len(group) > MAX_NODES):
            raise InputError(f"it is larger than the limit of {MAX_NODES:,} nodes")
        if depth > MAX_DEPTH:
            raise InputError(f"its groups are nested more than {MAX_DEPTH} deep")
        for name in group:
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                raise InputError(f"{group.name}/{name} is a link, and a NIR file holds its own data")
            item = group[name]
            if isinstance(item, h5py.Group):
                groups.append((item, depth + 1))
            elif item.is_virtual or item.external:
                raise InputError(f"{item.name} lies in another file, and a NIR file holds its own data")
            elif item.dtype.hasobject and math.prod(item.shape or ()) > 2 * MAX_ENTRIES:
                raise InputError(f"{item.name} has more names than the limit of {MAX_ENTRIES:,} edges allows")
            elif item.ndim > MAX_AXES or (name in _PER_AXIS and math.prod(item.shape or ()) > MAX_AXES):
                raise InputError(f"{item.name} has more axes than the limit of {MAX_AXES}")
            else:
                # A chunk is unpacked whole, also where it reaches past the array.
                chunk = item.chunks or item.shape or ()
                count = (
                    math.prod(-(-a // b) for a, b in zip(item.shape, chunk, strict=True))
                    if item.chunks
                    else 1
                )
                size += count * math.prod(chunk) * max(item.dtype.itemsize, 4)
                chunks += count
        if size > MAX_BYTES:
            raise InputError(f"its arrays unpack to more than the limit of {MAX_BYTES >> 20:,} MiB")
        if chunks > MAX_CHUNKS:
            raise InputError(f"its arrays are stored in more than the limit of {MAX_CHUNKS:,} chunks")


def _flattened(stored: dict[str, Any], prefix: str = "") -> FlatGraph:
    if stored.get("type") != "NIRGraph":
        raise InputError(f"it holds a lone {stored.get('type')} node, and not a graph")
    graph, nested = FlatGraph(metadata=dict(stored.get("metadata", {}))), {}
    for key, entry in stored["nodes"].items():
        name = prefix + key
        if entry.get("type") == "NIRGraph":
            nested[name] = _flattened(entry, f"{name}.")
            added = nested[name].nodes
            graph.edges += nested[name].edges
            graph.entered += nested[name].entered
        else:
            added = {name: _node(name, entry)}
            graph.inputs += [name] * (entry["type"] == "Input")
            graph.outputs += [name] * (entry["type"] == "Output")
        if twice := added.keys() & graph.nodes.keys():
            raise InputError(f"two nodes are named {min(twice)!r}")
        graph.nodes |= added
        if len(graph.nodes) > MAX_NODES:
            raise InputError(f"it is larger than the limit of {MAX_NODES:,} nodes")

    def end(key: bytes, side: str) -> str:
        name = prefix + key.decode()
        if name in graph.nodes:
            graph.entered += [name] * (key.decode() not in stored["nodes"])
            return name
        if name not in nested:
            raise InputError(f"an edge names the node {name!r}, which the graph lacks")
        if len(ports := getattr(nested[name], side)) != 1:
            raise InputError(f"an edge names the graph {name!r}, which has {len(ports)} {side} and not one")
        return ports[0]

    if len(stored["edges"]) > MAX_ENTRIES:
        raise InputError(f"it has more than the limit of {MAX_ENTRIES:,} edges")
    graph.edges += [(end(source, "outputs"), end(target, "inputs")) for source, target in stored["edges"]]
    if len(set(graph.edges)) < len(graph.edges):
        raise InputError("it lists an edge twice, which the format does not allow")
    return graph


def _node(name: str, entry: dict[str, Any]) -> Any:
    if entry.get("type") not in NODE_TYPES:
        raise InputError(
            f"the node {name!r} has the unknown type {entry.get('type')!r}. Known are {', '.join(NODE_TYPES)}"
        )
    for key, value in entry.items():
        if isinstance(value, np.ndarray | np.number) and value.dtype.kind not in "biuf":
            raise InputError(
                f"{key} of the node {name!r} holds {value.dtype} values, which are no real numbers"
            )
        if isinstance(value, np.ndarray | np.floating) and np.isnan(value).any():
            raise InputError(f"{key} of the node {name!r} holds values that are not finite")
    try:
        return nir_package().dict2NIRNode(entry)
    except (AssertionError, ArithmeticError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"the {entry['type']} node {name!r} is malformed ({error})") from None
