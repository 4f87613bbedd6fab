import copy
import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from spikeproof.nn import LIF, backend, swap_gradient
from spikeproof.nn.kernels.operators import ops
from tests.nn.comparing import noise, spikes_and_gradient
from tests.nn.test_blocks import block, sequence
from tests.nn.test_neuron import Homeostatic


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_declarations_match_the_kernels():
    x, channel, statistics = noise(2, 3, 4, 5, 6), noise(6), torch.ones(2, 2, 3, 4, 5, 6)
    dynamics = LIF(surrogate="assg").plan(x, x.clone().requires_grad_()).dynamics
    upstream = noise(2, 3, 2, 2, 6)
    for operator, *arguments in [
        (ops.fire, x, None, None, None, None, None, 2, False, *dynamics),
        (ops.fire_and_track, x, channel, channel, x[0], *map(torch.clone, statistics), 2, True, *dynamics),
        (ops.fire_backward, upstream, x, channel, channel, x[0], channel, *statistics, True, *dynamics),
        (ops.fire_backward, x, x, None, None, None, None, *statistics, False, *dynamics),
        (ops.batch_statistics, x, channel, channel, noise(6), noise(6), torch.tensor(0), 0.1, 1e-5),
        (ops.through_statistics, x.clone(), x, noise(2, 6), channel, channel.abs(), channel, 1e-5),
    ]:
        torch.library.opcheck(operator, tuple(arguments), test_utils=("test_schema", "test_faketensor"))


def test_compiled_equals_eager_in_one_graph_as_the_batch_shrinks():
    eager = nn.Sequential(block(), LIF(threshold=0.3))
    model, counter = copy.deepcopy(eager), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for samples in (8, 8, 3, 5):
        x = sequence(samples=samples)
        torch.testing.assert_close(spikes_and_gradient(compiled, x), spikes_and_gradient(eager, x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert counter.frame_count <= 2


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_takes_the_operators():
    layer, x = LIF(), noise(3, 2, 4) + 1
    torch.testing.assert_close(
        spikes_and_gradient(torch.compile(layer, fullgraph=True), x), spikes_and_gradient(layer, x)
    )


@pytest.mark.parametrize("variant", [LIF, Homeostatic])
def test_swap_reaches_a_compiled_model(variant):
    layer, x = variant(), noise(2, 2, 4) + 1
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rule in ("triangle", "arctan:10"):
        with swap_gradient(layer, rule):
            torch.testing.assert_close(spikes_and_gradient(compiled, x), spikes_and_gradient(layer, x))


def test_assg_keeps_its_statistics_in_a_compiled_model():
    def passes(wrap):
        layer = LIF()
        model = wrap(layer)
        with swap_gradient(model, "assg"):
            return [spikes_and_gradient(model, noise(2, 2, 4, seed=seed)) for seed in range(3)]

    torch.testing.assert_close(
        passes(lambda layer: torch.compile(layer, backend="aot_eager")), passes(nn.Sequential)
    )


def test_first_use_check_does_not_break_the_graph(monkeypatch):
    monkeypatch.setattr(backend, "_verdicts", {})
    checked = torch.compile(
        lambda x: x + backend._passes_check(str(x.device)), backend="eager", fullgraph=True
    )
    assert checked(torch.zeros(1)) == 1
