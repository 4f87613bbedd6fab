"""Running a graph: as a function, and as a module whose spikes have a swappable gradient."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.graph.layers import Delay, Fire, Graph, Integrate, NeuronLayer, Readout, Total
from spikeproof.nn import rates
from spikeproof.nn.gradients import BPTR, HART, RGA, SpikingLayer
from spikeproof.nn.step import NeuronState, beside, driven
from spikeproof.nn.surrogates import spike


class Neurons(SpikingLayer):
    """Runs a `Fire` layer with the spike gradient in force.

    The gradient sees the distance to the threshold as a share of the way from the reset to the threshold, so
    that a width means the same whether a network counts in volts or in integers.
    """

    def __init__(self) -> None:
        super().__init__("triangle:1")
        self.detach_reset = False

    def forward(self, x: Tensor, layer: Fire, state: NeuronState | None = None) -> tuple[Tensor, NeuronState]:
        if not torch.is_grad_enabled():
            return layer.advance(x, state=state)
        neuron, rule, run = layer.neuron, self.gradient.rule, self.gradient_run()
        span = beside(neuron.threshold - (neuron.reset if neuron.hard_reset else 0.0), x).abs()
        span = span.where(span > 0, 1.0)

        def fire(distance: Tensor) -> Tensor:
            shares = distance / span
            return spike(shares, run.surrogate(self, shares, sample_axis=0))

        if not rule.rate_based:
            return layer.advance(x, state=state, fire=fire, detach_reset=self.detach_reset)
        # These rules have no path through the membrane, so they begin at what each step adds to it.
        with torch.no_grad():
            spikes, after = layer.advance(x, state=state)
        if neuron.synapse:
            x, _ = Integrate(neuron.synapse, len(x)).advance(x, state=state.synapse if state else None)
        added = driven(neuron, x)
        if rule is HART:
            with torch.no_grad():
                membranes, _ = Integrate(neuron._replace(synapse=None), len(x)).advance(x, state=state)
            distances = rates.with_gradient_of(membranes - neuron.threshold, added.mean(0))
            return rates.with_gradient_of(spikes, torch.stack([fire(step) for step in distances])), after
        assert rule in (BPTR, RGA)
        shares = added / span
        gain = (
            rates.bptr_gain(spikes).clamp(max=1) if rule is BPTR else rates.rga_gain(shares, neuron.leak, 1.0)
        )
        return rates.with_gradient_of(spikes, shares * gain), after


def run(graph: Graph, x: Tensor, neurons: Mapping[int, Neurons] | None = None) -> list[Tensor]:
    """What each node puts out, [T, N, ...], for a batch in the model's own layout.

    `neurons` gives the spikes of the nodes with these numbers a gradient.
    """
    execution = _Execution(graph, neurons or {}, {0: graph.nodes[0].layer(x)})
    for numbers, cyclic in stages(graph):
        if not cyclic:
            execution.at_once(numbers)
        elif execution.sees_rates(numbers):
            execution.by_rates(numbers)
        else:
            execution.step_by_step(numbers)
    return [execution.values[number] for number in range(len(graph.nodes))]


def stages(graph: Graph) -> Iterator[tuple[range, bool]]:
    """The nodes after the input, one at a time or as a cycle, with whether they are a cycle."""
    first = 1
    while first < len(graph.nodes):
        number, last = first, max(graph.nodes[first].inputs)
        while number < last:
            number += 1
            last = max(last, *graph.nodes[number].inputs)
        yield range(first, number + 1), last >= first
        first = number + 1


class _Execution:
    def __init__(self, graph: Graph, neurons: Mapping[int, Neurons], values: dict[int, Tensor]) -> None:
        self.nodes, self.neurons, self.values = graph.nodes, neurons, values

    def at_once(self, numbers: range) -> None:
        for number in numbers:
            node = self.nodes[number]
            inputs = [self.values[source] for source in node.inputs]
            if isinstance(node.layer, NeuronLayer | Delay) and len(inputs[0]) == 1:
                inputs = [inputs[0].expand(node.steps, *inputs[0].shape[1:])]
            self.values[number], _ = self._advance(number, inputs, None)

    def step_by_step(self, numbers: range) -> None:
        sources = {source for number in numbers for source in self.nodes[number].inputs}
        fed = {source: self.values[source].split(1) for source in sources if source < numbers.start}
        steps = max(self.nodes[numbers.start].steps, *map(len, fed.values()))
        like, states = self.values[max(fed)], dict.fromkeys(numbers)
        history: list[dict[int, Tensor]] = []
        for step in range(steps):
            now = {source: parts[min(step, len(parts) - 1)] for source, parts in fed.items()}
            for number in numbers:
                node = self.nodes[number]
                if node.inputs[0] < number:
                    inputs = [now[source] for source in node.inputs]
                    now[number], states[number] = self._advance(number, inputs, states[number])
                    continue
                delay = node.layer
                assert isinstance(delay, Delay)
                start = like.new_zeros(1, like.shape[1], *node.shape) + delay.initial
                # Reading the step before is one step of the delay.
                now[number], states[number] = replace(delay, steps=delay.steps - 1).advance(
                    history[-1][node.inputs[0]] if step else start, state=states[number]
                )
            history.append(now)
        self.values |= {number: torch.cat([now[number] for now in history]) for number in numbers}

    def sees_rates(self, numbers: range) -> bool:
        inside = (self.neurons[number] for number in numbers if number in self.neurons)
        return torch.is_grad_enabled() and any(neurons.gradient.rate_based for neurons in inside)

    def by_rates(self, numbers: range) -> None:
        """A rule that sees rates has no path through time, so what the cycle feeds back is a constant to it."""
        with torch.no_grad():
            self.step_by_step(numbers)
        for number in numbers:
            exact = self.values[number]
            self.at_once(range(number, number + 1))
            self.values[number] = rates.with_gradient_of(exact, self.values[number])

    def _advance(self, number: int, inputs: list[Tensor], state: Any) -> tuple[Tensor, Any]:
        layer = self.nodes[number].layer
        if number in self.neurons:
            return self.neurons[number](inputs[0], layer, state)
        return layer.advance(*inputs, state=state)


class GraphNetwork(nn.Module):
    """A graph as a classifier. It holds the graph's tensors as buffers, and `walk` asks it for its graph.

    A graph of whole numbers computes in float64, where every sum of them is exact in any order.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.nodes, self.numbers = graph.nodes, nn.Module()
        for node in graph.nodes:
            for tensor in node.layer.tensors():
                self.numbers.register_buffer(str(len(self.numbers._buffers)), tensor.detach())
        fires = [number for number, node in enumerate(graph.nodes) if isinstance(node.layer, Fire)]
        self.neurons = nn.ModuleDict({str(number): Neurons() for number in fires})

    def graph(self, x: Tensor | None = None) -> Graph:
        """The graph with the present buffers. A subclass may fit it to batches like `x`."""
        stored = iter(self.numbers._buffers.values())
        nodes = (replace(n, layer=n.layer.map(lambda _: next(stored), every=True)) for n in self.nodes)  # type: ignore[arg-type,return-value]
        return Graph(tuple(nodes))

    def values(self, x: Tensor) -> list[Tensor]:
        """What each node of `graph(x)` puts out, [T, N, ...]."""
        return self._run(self.graph(x), x)

    def forward(self, x: Tensor) -> Tensor:
        return _beside(self.values(x)[-1][0], x)

    def step_logits(self, x: Tensor) -> Tensor:
        """What the last readout reads at each step, [T, N, classes], through the layers that follow it.

        After a sum or a mean, the mean of these is the logits.
        """
        graph = self.graph(x)
        place = max(n for n, node in enumerate(graph.nodes) if isinstance(node.layer, Readout))
        readout = graph.nodes[place].layer
        assert isinstance(readout, Readout)
        logits = self._run(graph, x)[graph.nodes[place].inputs[0]]
        logits = readout.each_step(logits)
        logits = logits * len(logits) if isinstance(readout, Total) and not readout.mean else logits
        for node in graph.nodes[place + 1 :]:
            logits = node.layer.map(lambda tensor: tensor.to(logits))(logits)  # noqa: B023
        return _beside(logits.flatten(2), x)

    def _run(self, graph: Graph, x: Tensor) -> list[Tensor]:
        if graph.whole_numbers:
            x = x.cpu() if x.device.type == "mps" else x  # It has no float64.
            graph = graph.map(lambda tensor: tensor.to(x.device), every=True).map(Tensor.double)
        return run(graph, x, {int(number): neurons for number, neurons in self.neurons.items()})  # type: ignore[misc]

    def extra_repr(self) -> str:
        return "\n".join(f"{node.inputs}: {node.layer.outline()}" for node in self.nodes)


def _beside(logits: Tensor, x: Tensor) -> Tensor:
    return logits if logits.device == x.device else logits.float().to(x.device)
