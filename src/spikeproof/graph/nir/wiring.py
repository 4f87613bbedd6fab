"""The order in which a graph's nodes run, and the edges that carry the value of the step before."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from spikeproof.errors import InputError, unknown
from spikeproof.graph.nir.file import Edge, FlatGraph, kind
from spikeproof.graph.nir.readings import NEURONS, READINGS


class Component(NamedTuple):
    """One node that takes all steps at once, or the nodes of a cycle, which take one step at a time."""

    names: tuple[str, ...]
    late: frozenset[Edge] = frozenset()


class Wiring(NamedTuple):
    """The part of a graph that leads to one output."""

    input: str
    output: str
    sources: dict[str, list[str]]
    components: list[Component]


def wire(graph: FlatGraph, output: str | None, delays: set[str], reading: str) -> Wiring:
    """`delays` names the nodes that hold all of their input back for a step or more."""
    start, output = _ends(graph, output)
    used = set(reached([output], sources_of(graph.edges), set()))
    edges = [edge for edge in graph.edges if edge[1] in used]
    sources, components = sources_of(edges), _components(start, edges, delays)
    if start in sources:
        raise InputError(f"An edge leads into the graph's input {start!r}, which takes only the data.")
    if unfed := used - set(reached([start], targets_of(edges), set())):
        raise InputError(f"No path leads from the graph's input to the node {min(unfed)!r}. Connect it.")
    importer, advice = f"The importer of {reading}", "Use another --reading."
    for names, late in components:
        if late and not any(name in delays or kind(graph.nodes[name]) in NEURONS for name in names):
            raise InputError(
                f"The cycle through {names[0]!r} has no neuron or delay, so it cannot be stepped."
            )
        if late and READINGS[reading].cycles == "refused":
            raise InputError(f"{importer} cannot run the cycle through {names[0]!r}. {advice}")
        for name in names:
            forward = [source for source in sources.get(name, ()) if (source, name) not in late]
            if len(forward) > 1 and not READINGS[reading].joins:
                raise InputError(f"{importer} may delay one of the branches that meet at {name!r}. {advice}")
    return Wiring(start, output, sources, components)


def sources_of(edges: Iterable[Edge]) -> dict[str, list[str]]:
    """Each node's sources, by name, so that the order of the file's edges changes no sum."""
    sources: dict[str, list[str]] = {}
    for source, target in sorted(edges):
        sources.setdefault(target, []).append(source)
    return sources


def targets_of(edges: Iterable[Edge]) -> dict[str, list[str]]:
    return sources_of((target, source) for source, target in edges)


def reached(starts: Sequence[str], following: Mapping[str, list[str]], seen: set[str]) -> list[str]:
    """What a depth-first search finds beyond `seen`. A node comes before those after it, cycles aside."""
    finished, path = [], [("", iter(starts))]
    while path:
        name = next((name for name in path[-1][1] if name not in seen), None)
        if name is None:
            finished.append(path.pop()[0])
        else:
            seen.add(name)
            path.append((name, iter(following.get(name, ()))))
    return finished[-2::-1]


def _components(start: str, edges: Sequence[Edge], delays: set[str]) -> list[Component]:
    """The components in running order, by Kosaraju's search for cycles.

    A cycle is cut before a node of `delays`, which counts the lost step as one of its own. Any other cycle
    is cut at the edge that closes it, as seen from the input.
    """
    sources, seen = sources_of(edges), set[str]()
    found = []
    for entry in reached([start], targets_of(edges), set()):
        if members := reached([entry], sources, seen):
            inside = set(members)
            within = {(a, b) for b in members for a in sources.get(b, ()) if a in inside}
            uncut = targets_of(edge for edge in within if edge[1] not in delays)
            order = reached([entry, *sorted(members)], uncut, set())
            place = {name: index for index, name in enumerate(order)}
            late = {(a, b) for a, b in within if place[a] >= place[b]}
            late |= {(a, b) for b in inside & delays for a in sources[b] if within}
            found.append(Component(tuple(order), frozenset(late)))
    return found


def _ends(graph: FlatGraph, output: str | None) -> tuple[str, str]:
    if len(graph.inputs) != 1 or not graph.outputs:
        raise InputError(
            f"The graph has {len(graph.inputs)} Input and {len(graph.outputs)} Output nodes. "
            "A classifier has one input and at least one output."
        )
    if output is None and len(graph.outputs) > 1:
        raise InputError(
            f"The graph has the outputs {', '.join(graph.outputs)}. Name the logits with --output."
        )
    if output is not None and output not in graph.outputs:
        raise unknown("output", output, graph.outputs)
    return graph.inputs[0], output or graph.outputs[0]
