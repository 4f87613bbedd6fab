"""Small NIR graphs, and the loops that run a graph in each library."""

import io
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch

from spikeproof.graph.nir.file import read_graph
from spikeproof.graph.nir.network import NirNetwork

nir = pytest.importorskip("nir")


def full(value, *shape):
    return np.full(shape or (1,), value, dtype=np.float32)


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def chain(shape, *nodes, more=None, edges=()):
    """input -> n0 -> n1 ... -> output, with `more` nodes and further `edges`."""
    named = {"input": nir.Input(np.array(shape)), **{f"n{i}": node for i, node in enumerate(nodes)}}
    named["output"] = nir.Output(nodes[-1].output_type["output"] if nodes else np.array(shape))
    return nir.NIRGraph(named | (more or {}), [*edges, *pairwise(named)], type_check=False)


def stored(graph):
    content = io.BytesIO()
    nir.write(content, graph)
    return content


def ours(graph, **options):
    return NirNetwork(read_graph(stored(graph)), **options)


def response(graph, inputs, **options):
    """The output of a graph with one input and one output, step by step."""
    x = torch.tensor(inputs, dtype=torch.float32).view(1, -1, 1)
    return ours(graph, **options).step_logits(x).flatten().tolist()


def as_fed(network, x):
    """The sequence [T, N, ...] that a library gives an exported file's input."""
    sequence = network.values(x)[2 if network.usage.input_scale else 1].float()
    return sequence.expand(network.usage.steps or network.usage.frames, *sequence.shape[1:])


def integrate_and_fire(*shape, r=1.0, threshold=1.0, reset=0.0):
    return nir.IF(full(r, *shape), full(threshold, *shape), full(reset, *shape))


def leaky(*shape, tau, r=1.0, rest=0.0, threshold=1.0, reset=0.0):
    return nir.LIF(*(full(value, *shape) for value in (tau, r, rest, threshold, reset)))


def current_based(*shape, dt, synapse=2.0, membrane=4.0, rest=0.0, reset=0.0):
    """With time constants in steps, and gains that pass the whole input on."""
    values = (synapse * dt, membrane * dt, membrane, rest, 1.0, reset, synapse)
    return nir.CubaLIF(*(full(value, *shape) for value in values))


@torch.no_grad()
def in_library(library, source, x, dt=1e-4):
    """The output [T, N, ...] that the library's own importer gives for a file and a sequence [T, N, ...]."""
    pytest.importorskip(library)
    graph = nir.read(source)
    with warnings.catch_warnings(action="ignore"):
        if library == "sinabs":
            from sinabs.nir import from_nir

            for node in graph.nodes.values():  # Its importer was written for graphs that hold tensors.
                for key in {"v_threshold", "tau"} & vars(node).keys():
                    setattr(node, key, torch.as_tensor(getattr(node, key)))
            outputs, _ = from_nir(graph, batch_size=x.shape[1])(x.transpose(0, 1).flatten(0, 1))
            return outputs.unflatten(0, (x.shape[1], len(x))).transpose(0, 1)
        if library == "snntorch":
            from snntorch.import_nir import import_from_nir

            model = import_from_nir(graph)
        elif library == "spikingjelly":
            from spikingjelly.activation_based.nir_exchange import import_from_nir

            model = import_from_nir(graph, dt=dt)
        else:
            from norse.torch import from_nir

            model = from_nir(graph, ignore_warnings=True, dt=dt)
    state, outputs = None, []
    for step in x:
        output, state = model(step, state)
        outputs.append(output)
    return torch.stack(outputs)
