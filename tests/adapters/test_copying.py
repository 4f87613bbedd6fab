"""The faster copy: what it computes, what it saves, and when there is none."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof import seeds
from spikeproof.adapters.foreign.adapter import COPIED
from spikeproof.adapters.foreign.copying.running import Copy
from spikeproof.adapters.foreign.copying.scheduling import LayerCall
from spikeproof.nn.faster import FasterForms
from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.kernels.processor import multiplies_bfloat16
from tests.adapters.hand_made import bound_at_import as fire
from tests.adapters.kit import Unrolled, adapted, assert_copied, assert_same_gradient, images, through

X = images(7, seed=4)


class Dense(nn.Module):
    """`between` gets the hidden spikes and the step. The hidden layer is wider than a kernel's block."""

    def __init__(self, steps=5, between=lambda spikes, step: spikes):
        super().__init__()
        with seeds.global_seed(3):
            self.hidden, self.head = nn.Linear(36, 600), nn.Linear(600, 4)
        self.steps, self.between, self.leak = steps, between, torch.linspace(0.3, 0.9, 600)

    def inputs(self, x):
        return [(x.flatten(1) - 0.2) / 0.3 for _ in range(self.steps)]

    def forward(self, x):
        membrane, outputs = torch.zeros(x.shape[-4], 600), []
        for step, current in enumerate(self.inputs(x)):
            membrane *= self.leak
            membrane += self.hidden(current)
            spikes = fire(membrane)
            membrane = membrane - spikes
            outputs.append(self.head(self.between(spikes, step)))
        return torch.stack(outputs, 1)


class Encoded(Dense):
    def inputs(self, x):
        return 3 * x.flatten(2)


class Rows(Dense):
    """Each row of the image is a step, and is joined to a stretch of the row before."""

    def inputs(self, x):
        rows = [torch.zeros(len(x), 6), *(x[:, 0, step] for step in range(6))]
        return [torch.cat([rows[step + 1].repeat(1, 5), rows[step].flip(1)], 1) * 2 for step in range(6)]


def pooled(spikes, step):
    """Images whose channels have weights of their own, and that meet a tensor that never was an image."""
    pooled = nn.functional.max_pool2d(spikes.view(-1, 6, 10, 10), 3, 1, 1)
    return (pooled * torch.arange(6).view(6, 1, 1) / 6).flatten(1).sigmoid() + spikes


def tokens(spikes, step):
    """For operands that are not contiguous, PyTorch repeats the weights and calls `bmm`."""
    return (spikes.view(-1, 20, 30).transpose(1, 2) @ torch.eye(20).roll(1, 0)).flatten(1)


def only_copy(adapter):
    (copy,) = adapter.with_copies(X)._copies.values()
    return copy


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Dense(), {}),
        (Rows(), {}),
        (Dense(2, pooled), {}),
        (Dense(2, tokens), {}),
        (Encoded(), {"encoder": "poisson", "layout": "TN", "steps": 4}),
        (Dense(between=lambda spikes, step: (spikes.sum(), (spikes - 0.1 * step).tanh())[1]), {}),
    ],
    ids=["still", "rows", "pooled", "tokens", "poisson", "an unused sum of the batch"],
)
def test_a_copy_computes_what_the_model_does(model, options):
    with adapted(model, **options) as adapter:
        assert_copied(adapter, X, [None, "arctan:7", "assg", "triangle", "pdsg"])


def test_adaptive_statistics_follow_their_samples_and_move_once_for_each_pass():
    def gradients(adapter):
        run = GradientRun("assg")
        through(adapter, X, run)
        run.keep(torch.tensor([5]))
        x = X[5:6].clone().requires_grad_()
        with adapter.swapped(run):
            run.begin_pass()
            logits = adapter.forward(x)
        return torch.cat([torch.autograd.grad(logit, x, retain_graph=True)[0] for logit in logits[0]])

    with adapted(Dense()) as adapter:
        assert_same_gradient(gradients(adapter.with_copies(X)), gradients(adapter))


def test_two_threads_share_a_sweep():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with adapted(Dense(steps=16)) as adapter:
            assert_copied(adapter, X, ["assg"])
    finally:
        torch.set_num_threads(threads)


def test_a_constant_input_passes_its_layer_once_and_other_steps_share_a_call():
    with adapted(Dense(steps=9)) as adapter:
        copy = only_copy(adapter)
    forward, backward = (
        [(stage.results[0].steps, stage.results[0].width) for stage in stages if isinstance(stage, LayerCall)]
        for stages in (copy.forward, copy.backward)
    )
    assert forward == [(1, 600), (9, 4)] and backward == [(9, 600), (1, 36)]


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda spikes, _: spikes * (torch.rand_like(spikes) > 0.1), "draws random numbers"),
        (lambda spikes, _: spikes * (random.random() < 0.999), "draws random numbers"),
        (lambda spikes, _: spikes * (np.random.rand() < 0.999), "draws random numbers"),
        (lambda spikes, _: spikes if spikes.any() else spikes + 1, "looks at the values"),
        (lambda spikes, _: spikes - spikes.mean(0), "mixes samples"),
        (lambda spikes, _: spikes * torch.arange(len(spikes))[:, None], "each place in a batch"),
        (lambda spikes, _: spikes.double().float(), "another type"),
        (lambda spikes, _: spikes * (1 + spikes.detach().numpy().mean()), "other outputs or gradients"),
        (lambda spikes, _: spikes * (1 + (len(spikes) > 3)), "other outputs or gradients"),
    ],
)
def test_what_cannot_be_copied_runs_as_it_is_and_the_record_says_why(between, reason):
    with adapted(Dense(2, between)) as adapter:
        assert adapter.with_copies(X) is adapter
        assert reason in adapter.notes[-1] and "on the model itself" in adapter.notes[-1]


def test_a_copy_that_begins_to_lie_changes_no_score(monkeypatch):
    model, honest = Unrolled(fire), Copy.outputs
    y = model(X).argmax(1)

    def lying(self, x, *arguments):
        outputs, memory = honest(self, x, *arguments)
        return outputs if len(x) == 5 else -outputs, memory  # The check is made on five samples.

    monkeypatch.setattr(Copy, "outputs", lying)
    result = spikeproof.audit(model, X, y, 1e-6, attacks="pgd7")
    assert COPIED in result.notes and result.clean.accuracy == result.robust.accuracy == 1


class Convolutional(nn.Module):
    """A first layer, one in Winograd's form and a wide dense one."""

    def __init__(self):
        super().__init__()
        with seeds.global_seed(3):
            self.layers = nn.ModuleList([nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)])
            self.hidden, self.head = nn.Linear(64 * 36, 128), nn.Linear(128, 4)

    def forward(self, x):
        membranes, outputs = [0.0, 0.0], []
        for _ in range(3):
            spikes = x
            for number, layer in enumerate(self.layers):
                membranes[number] = 0.5 * membranes[number] + 3 * layer(spikes)
                spikes = fire(membranes[number])
            outputs.append(self.head(self.hidden(spikes.flatten(1))))
        return torch.stack(outputs).mean(0)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="The faster forms need MKL.")
def test_a_copy_takes_the_faster_forms_and_a_coarse_gradient_only_when_asked():
    with adapted(Convolutional()) as adapter:
        copy, x = only_copy(adapter), images(16, seed=5).requires_grad_()

    def outcome(coarse):
        with FasterForms(coarse).allowed():
            outputs = copy(x, GradientRun("arctan"))
        return outputs, torch.autograd.grad(outputs.square().sum(), x)[0]

    (outputs, fine), (same, coarse) = outcome(False), outcome(True)
    assert {"weight_panels", "_turned"} <= {key[0].__name__ for key in copy._forms[False].products.kept}
    gap = (coarse - fine).norm() / fine.norm()
    assert torch.equal(outputs, same) and (1e-3 < gap < 0.03 if multiplies_bfloat16() else gap == 0)
