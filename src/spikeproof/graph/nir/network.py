"""A NIR graph as a differentiable classifier."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.errors import InputError, look_up
from spikeproof.graph import NotUnderstood
from spikeproof.graph.integer.layers import GraphNetwork, Round
from spikeproof.graph.nir.file import FlatGraph, kind, read_graph
from spikeproof.graph.nir.neurons import Neurons
from spikeproof.graph.nir.nodes import Instant, delay_steps, layer_for
from spikeproof.graph.nir.readings import NEURONS, READINGS
from spikeproof.graph.nir.wiring import Component, reached, targets_of, wire
from spikeproof.nn.rates import with_gradient_of
from spikeproof.records.settings import Settings, validate

MAX_VALUES = 1 << 26  # that all nodes together put out for one sample in one step
METADATA_KEY = "spikeproof"
REDUCTIONS = {
    "mean": lambda steps: steps.mean(0),
    "sum": lambda steps: steps.sum(0),
    "last": lambda steps: steps[-1],
    "max": lambda steps: steps.amax(0),
}
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Usage(Settings):
    """What the format cannot say about how a graph is used. An exported file has it in its metadata."""

    dt: Positive | None = None
    steps: int | None = Field(None, ge=1, le=4096)  # for which an image is shown
    frames: int | None = Field(None, ge=1)  # of each sample that the network was trained on
    input_scale: int | None = Field(None, ge=1)  # the input is multiplied by it, and rounded to whole numbers
    output_scale: Positive = 1.0


class NirNetwork(GraphNetwork):
    """Samples [N, ...] or sequences [N, T, ...] in, logits [N, classes] out, and no state between calls.

    `reduce` turns the steps of the output node into logits. `output` names that node where there are several.
    """

    def __init__(
        self,
        graph: FlatGraph,
        reading: str = "nir",
        dt: float | None = None,
        steps: int | None = None,
        reduce: str = "mean",
        output: str | None = None,
    ) -> None:
        super().__init__()
        chosen = look_up("reading", reading, READINGS)
        look_up("way to reduce a NIR graph's steps", reduce, REDUCTIONS)
        stored = validate(Usage, graph.metadata.get(METADATA_KEY, {}), "The file's metadata").model_dump()
        given = {key: value for key, value in {"dt": dt, "steps": steps}.items() if value is not None}
        self.usage, self.reading, self.reduce = validate(Usage, stored | given, "Options"), reading, reduce
        if chosen.fixed_dt and dt not in (None, chosen.dt):
            raise InputError(f"The reading {reading} has no choice of dt. Leave --dt out.")
        self.dt = chosen.dt if chosen.fixed_dt else self.usage.dt or chosen.dt
        delays = set()
        for name, node in graph.nodes.items():
            with _blaming(graph, name, reading):
                if kind(node) == "Delay" and delay_steps(node, self.dt).min() > 0:
                    delays.add(name)
        self.input, self.output, self.sources, self.components = wire(graph, output, delays, reading)
        self.kinds = {
            name: kind(graph.nodes[name]) for component in self.components for name in component.names
        }
        self.places = {name: place for place, name in enumerate(self.kinds)}
        cut = {name for component in self.components if component.late for name in component.names} & delays
        self.layers = nn.ModuleList()
        for name in self.kinds:
            with _blaming(graph, name, reading):
                self.layers.append(layer_for(graph.nodes[name], chosen, self.dt, name in cut))
        self.shapes = self._infer_shapes(graph)
        self.classes = math.prod(self.shapes[self.output])

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.run(self.sequence(x)))

    def step_logits(self, x: Tensor) -> Tensor:
        """What the output node puts out at each step, [T, N, classes]."""
        return self.run(self.sequence(x))[self.output].flatten(2) * self.usage.output_scale

    def logits(self, values: dict[str, Tensor]) -> Tensor:
        """The logits in what `run` gave. The scale comes last, so that equal sums of whole numbers stay equal."""
        return REDUCTIONS[self.reduce](values[self.output].flatten(2)) * self.usage.output_scale

    def sequence(self, x: Tensor) -> Tensor:
        """A batch as the input node takes it, [T, N, ...]. A sample without a time axis is repeated."""
        shape, found = self.shapes[self.input], list(x.shape[1:])
        if scale := self.usage.input_scale:
            x = with_gradient_of(Round(scale).per_step(x).to(x.dtype), x * scale)
        if _fits(found, shape) and self.usage.steps:
            return x.reshape(len(x), *shape).expand(self.usage.steps, len(x), *shape)
        if _fits(found, shape):
            raise InputError(
                f"The samples, of {found}, have no time axis, and a NIR file does not say for how long one is "
                "shown. Give --steps."
            )
        if not _fits(found[1:], shape):
            raise InputError(
                f"The graph takes {list(shape)} at each step, and the data has samples of {found}. "
                "Give data with that shape, or with a time axis before it."
            )
        if (frames := self.usage.frames) not in (None, found[0]):
            raise InputError(
                f"The network was trained on {frames} frames a sample, and the data has {found[0]}. Give "
                f"--set dataset.frames={frames}, and the run's other dataset keys, such as its binning."
            )
        if self.usage.steps not in (None, found[0]):
            raise InputError(f"The samples have {found[0]} steps of their own. Leave --steps out.")
        return x.reshape(*x.shape[:2], *shape).transpose(0, 1)

    def run(self, sequence: Tensor) -> dict[str, Tensor]:
        """What each node puts out, [T, N, ...], by its name."""
        values = {self.input: sequence}
        for component in self.components[1:]:
            if not component.late:
                (name,) = component.names
                values[name], _ = self.layer(name)(_total([values[source] for source in self.sources[name]]))
            elif any(self._rate_based(name) for name in component.names) and torch.is_grad_enabled():
                self._cycle_by_rates(component, values)
            else:
                self._cycle(component, values)
        return values

    def graph(self) -> NoReturn:
        raise NotUnderstood("There are no bounds for a NIR file. If it is an export, certify its run.")

    def layer(self, name: str) -> nn.Module:
        return self.layers[self.places[name]]

    def spiking_nodes(self) -> list[str]:
        return [name for name in self.places if isinstance(self.layer(name), Neurons)]

    def description(self) -> str:
        """A sentence on the choices that the file leaves open."""
        late = [
            f"{source} → {target}"
            for component in self.components
            for source, target in sorted(component.late)
        ]
        cycles = f" The cycles are cut at {', '.join(late[:4])}{', ...' * (len(late) > 4)}." if late else ""
        return f"The NIR graph is read as {self.reading}, with dt = {self.dt:g}. Another reading may differ.{cycles}"

    def extra_repr(self) -> str:
        return f"{self.reading}, dt={self.dt}, {self.usage}, {self.reduce}, sources={self.sources}"

    def _cycle(self, component: Component, values: dict[str, Tensor]) -> None:
        outside = {s for name in component.names for s in self.sources[name]} - set(component.names)
        fed = {name: values[name].split(1) for name in outside}
        history = [self._before_start(component, values[self.input])]
        states: dict[str, Any] = dict.fromkeys(component.names)
        for step in range(len(values[self.input])):
            now = {name: steps[step] for name, steps in fed.items()}
            for name in component.names:
                parts = [(history[-1] if (s, name) in component.late else now)[s] for s in self.sources[name]]
                now[name], states[name] = self.layer(name)(_total(parts), states[name])
            history.append(now)
        values |= {name: torch.cat([now[name] for now in history[1:]]) for name in component.names}

    def _cycle_by_rates(self, component: Component, values: dict[str, Tensor]) -> None:
        """A rule that sees rates has no path through time, so what the cycle feeds back is a constant to it."""
        with torch.no_grad():
            self._cycle(component, values)
            before = self._before_start(component, values[self.input])
        late = {name: torch.cat([before[name], values[name][:-1]]) for name, _ in component.late}
        for name in component.names:
            parts = [
                (late if (source, name) in component.late else values)[source]
                for source in self.sources[name]
            ]
            values[name] = with_gradient_of(values[name], self.layer(name)(_total(parts))[0])

    def _before_start(self, component: Component, like: Tensor) -> dict[str, Tensor]:
        """What a cycle's nodes put out before the first step: nothing but the biases, or nothing at all."""
        names = {source for name in component.names for source in self.sources[name]}
        before = {name: like.new_zeros(1, like.shape[1], *self.shapes[name]) for name in names}
        if READINGS[self.reading].cycles == "resting":
            delayed = {source for source, target in component.late if self.kinds[target] == "Delay"}
            for name in component.names:
                if isinstance(self.layer(name), Instant) and name not in delayed:
                    before[name], _ = self.layer(name)(
                        _total([before[source] for source in self.sources[name]])
                    )
        return before

    def _rate_based(self, name: str) -> bool:
        layer = self.layer(name)
        return isinstance(layer, Neurons) and layer.gradient.rate_based

    @torch.no_grad()
    def _infer_shapes(self, graph: FlatGraph) -> dict[str, tuple[int, ...]]:
        """Each node's output for one sample and step. A batch of no samples shows it without using memory."""
        with _blaming(graph, self.input, self.reading):
            shapes = {self.input: tuple(int(size) for size in graph.nodes[self.input].input_type["input"])}
            if min(shapes[self.input], default=0) < 1:
                raise InputError(f"it has the shape {list(shapes[self.input])}")
        total, taken = math.prod(shapes[self.input]), {}
        for name in reached([self.input], targets_of(graph.edges), graph.nodes.keys() - self.kinds)[1:]:
            if total > MAX_VALUES:
                break
            taken[name] = next(shapes[source] for source in self.sources[name] if source in shapes)
            with _blaming(graph, name, self.reading):
                if self.kinds[name] in (*NEURONS, "Delay", "Scale"):
                    _require_fit(tuple(graph.nodes[name].input_type["input"]), taken[name])
                shapes[name] = tuple(self.layer(name)(torch.zeros(1, 0, *taken[name]))[0].shape[2:])
            total += math.prod(shapes[name])
        if total > MAX_VALUES:
            raise InputError(
                f"The graph's nodes put out more than the limit of {MAX_VALUES:,} values a step."
            )
        for name, shape in taken.items():
            with _blaming(graph, name, self.reading):
                for source in self.sources[name]:
                    if shapes[source] != shape:
                        raise InputError(
                            f"it gets {list(shapes[source])} from {source!r}, beside {list(shape)}"
                        )
        return shapes


def load_nir(path: str | Path, **options: Any) -> NirNetwork:
    """The network in a NIR file. `options` are those of `NirNetwork`."""
    return NirNetwork(read_graph(Path(path)), **options).eval()


@contextmanager
def _blaming(graph: FlatGraph, name: str, reading: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise InputError(
            f"The {kind(graph.nodes[name])} node {name!r} cannot run in the reading {reading}: {reason}."
        ) from None


def _fits(found: list[int], shape: tuple[int, ...]) -> bool:
    """Whether the two agree but for axes of length one, or `shape` is `found` flattened."""
    long, wanted = ([size for size in sizes if size != 1] for sizes in (found, shape))
    return long == wanted or [math.prod(found)] == wanted


def _require_fit(parameters: tuple[int, ...], shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(parameters), reversed(shape), strict=False)
    if len(parameters) > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise InputError(
            f"its parameters have the shape {[int(n) for n in parameters]}, and it gets {list(shape)}"
        )


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
