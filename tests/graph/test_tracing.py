import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spikeproof
from spikeproof.graph import NotUnderstood, walk
from spikeproof.nn import LIF
from tests.training.cases import ON_IMAGES

SHALLOW = sorted(set(ON_IMAGES) - {"vit-s", "resnet32", "resnet44", "resnet56"})


def images(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def kinds(graph):
    return " ".join(type(node.layer).__name__ for node in graph.nodes)


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.branch = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding="same")
        self.lif, self.head, self.own = LIF(None, 0.3), nn.Linear(32, 3), forward

    def forward(self, x):
        return self.own(self, x)


def folded(m, x):
    spikes = m.lif(m.conv(x).expand(3, -1, -1, -1, -1))
    currents = m.branch(spikes.flatten(0, 1)).view(spikes.shape)
    currents += spikes
    return m.head(m.lif(currents).flatten(2)).mean(0)


def looped(m, x):
    spikes = m.lif(torch.stack([m.conv(x) for _ in range(3)]))
    currents = torch.stack([m.branch(spikes[t]) + spikes[t] for t in range(3)])
    return m.head(m.lif(currents).flatten(2)).mean(0)


def batch_first(m, x):
    spikes = m.lif(m.conv(x.repeat_interleave(3, 0)).view(-1, 3, 2, 4, 4).transpose(0, 1)).transpose(0, 1)
    currents = m.branch(spikes.reshape(-1, 2, 4, 4)).view(-1, 3, 2, 4, 4) + spikes
    return m.head(m.lif(currents.transpose(0, 1)).flatten(2)).permute(1, 0, 2).mean(dim=1)


@pytest.mark.parametrize("forward", [folded, looped, batch_first])
def test_every_layout_of_time_gives_one_graph(forward):
    model, x = Own(forward), images(5, 1, 4, 4)
    graph = walk(model, x[:1])
    assert kinds(graph) == "Input Conv Fire Conv Add Fire Reshape Linear Total"
    assert [node.steps for node in graph.nodes] == [1, 1, 3, 3, 3, 3, 3, 3, 1]
    assert (graph.nodes[3].name, graph.nodes[4].inputs) == ("branch", (3, 2))
    torch.testing.assert_close(graph(x), model(x))


@pytest.mark.parametrize("name", SHALLOW)
def test_built_in_models_are_replayed(name):
    side = 32 if "vgg" in name else 8
    model = spikeproof.build(name, shape=(2, side, side), classes=3, width=0.03, steps=2).double().eval()
    x = images(4, 2, side, side).double()
    torch.testing.assert_close(walk(model, x)(x), model(x))


def test_frames_are_told_from_images():
    model = Own(lambda m, x: m.lif(m.head(x).transpose(0, 1)).sum(0))
    graph = walk(model, images(2, 5, 32))
    assert (graph.nodes[0].steps, kinds(graph)) == (5, "Input Linear Fire Total")


def test_current_graph_follows_computed_weights():
    model, x = Own(lambda m, x: F.linear(x, m.head.weight.tanh()) / m.head.bias.exp()), images(2, 32)
    graph = walk(model, x)
    with torch.no_grad():
        model.head.weight.add_(1)
    found, expected = (
        torch.autograd.grad(f(x).sum(), [*model.head.parameters()]) for f in (graph.current(), model)
    )
    torch.testing.assert_close(found, expected)


def test_a_constant_may_take_the_inputs_type():
    model, x = Own(lambda m, x: m.head(x - m.head.weight[0].type_as(x)) * m.head.bias.to(x)), images(2, 32)
    torch.testing.assert_close(walk(model, x)(x), model(x))


def swapping(m, x):
    real = m.head.weight.data
    m.head.weight.data = real.sign()
    logits = m.head(x)
    m.head.weight.data = real
    return logits


def test_a_weight_is_taken_as_it_was_when_it_was_used():
    model, x = Own(swapping), images(2, 32)
    graph = walk(model, x)
    torch.testing.assert_close(graph(x), model(x))
    with pytest.raises(NotUnderstood, match="changes a weight in place"):
        graph.current()


def aliased(m, x):
    kept = x.view(-1, 32)
    x.mul_(2)
    return m.head(kept)


def written_through_a_view(m, x):
    record = torch.zeros(2, len(x), 32)
    record[0].add_(x)
    return m.head(x + record.sum(0))


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.head(x) * m.calls


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.head(x.sin()), "sin has no rule"),
        (lambda m, x: m.head(x if x[0, 0] else -x), "bool has no rule"),
        (lambda m, x: m.head(torch.from_numpy(x.numpy())), "numpy has no rule"),
        (lambda m, x: m.head(x * x), "depends on the input"),
        (lambda m, x: m.head(x - x.mean(0)), "mean mixes the entries of different samples"),
        (lambda m, x: m.head(x + x[:1]), "adds different samples"),
        (lambda m, x: m.head(torch.add(x, x, alpha=2)), "arguments that its rule does not cover"),
        (lambda m, x: m.head(x + torch.randn(32)), "random"),
        (lambda m, x: m.head(F.dropout(x)), "random"),
        (lambda m, x: m.head(-x if random.random() < 1e-6 else x), "random"),
        (lambda m, x: m.head(-x if np.random.rand() < 1e-6 else x), "random"),
        (lambda m, x: m.head(x if len(x) == 2 else -x), "another batch size"),
        (lambda m, x: m.head(x if len(x) > 1 else -x), "another batch size"),
        (lambda m, x: m.head((x > 0.5).float()), "looks like a hand-made neuron. There are bounds for"),
        (lambda m, x: m.head(x.softmax(0)), "softmax runs over another axis"),
        (written_through_a_view, "changed in place"),
        (lambda m, x: m.head(x.to(torch.bfloat16).float()), "bfloat16"),
        (lambda m, x: m.head(m.lif(x)), r"lif \(LIF\): its input is not laid out"),
        (lambda m, x: m.head(m.lif(x.expand(3, -1, -1))[0]), "output is not logits"),
        (aliased, "changed in place"),
        (counting, "from call to call"),
    ],
)
def test_what_has_no_rule_gives_a_reason(forward, reason):
    model = Own(forward)
    drawn = torch.get_rng_state()
    with pytest.raises(NotUnderstood, match=reason):
        walk(model, images(2, 32))
    assert model.training and torch.equal(drawn, torch.get_rng_state())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.conv.register_forward_hook(lambda *_: None), r"conv \(Conv2d\) has a hook"),
        (lambda m: setattr(m, "lif", type("Mine", (LIF,), {})()), "dynamics of its own"),
        (lambda m: setattr(m.lif, "emit", torch.neg), "methods replaced"),
        (lambda m: setattr(m.lif, "threshold", torch.ones(1)), "has a tensor"),
        (lambda m: m.add_module("rate", spikeproof.nn.RateEncoder(2)), "random at inference"),
    ],
)
def test_changed_modules_give_a_reason(change, reason):
    model = Own(folded)
    change(model)
    with pytest.raises(NotUnderstood, match=reason):
        walk(model, images(2, 1, 4, 4))
