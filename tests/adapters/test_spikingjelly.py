"""Runs on the installed SpikingJelly, and once more, in a process of its own, on 0.0.0.0.14."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from spikeproof.adapters.foreign.loading import load_model
from spikeproof.errors import InputError
from tests.adapters.hand_made import OneStep, Sequence
from tests.adapters.kit import (
    STEPS,
    Unrolled,
    adapted,
    assert_same_gradient,
    counts,
    gradient_of,
    through,
)
from tests.adapters.laws import BY_STEP, WHOLE, Case, Laws, X
from tests.forks import python

neuron = pytest.importorskip("spikingjelly.activation_based.neuron")
from spikingjelly.activation_based import encoding, functional, surrogate  # noqa: E402

OLD_RELEASE = Path(sys.prefix) / "spikingjelly-14"
IS_OLD = hasattr(neuron.LIFNode(), "backend")
lif = partial(neuron.LIFNode, tau=2.0, decay_input=False)


class TestLaws(Laws):
    @pytest.fixture(params=["single-step", "multi-step"])
    def case(self, request):
        if request.param == "single-step":
            return Case(lambda: OneStep(lif), BY_STEP, rate_rules=("bptr", "rga"))
        return Case(lambda: Sequence(partial(lif, step_mode="m")), WHOLE, rate_rules=("bptr", "rga", "hart"))


class Residual(OneStep):
    def forward(self, x):
        currents = self.first(x)
        return self.head(self.two(self.second(self.one(currents) + currents)) + self.second(currents))


@pytest.mark.parametrize("network", [OneStep, Residual])
@pytest.mark.parametrize("node", [lif, neuron.IFNode, neuron.ParametricLIFNode, partial(lif, tau=1.7)])
def test_eval_mode_has_the_gradient_of_training_neurons_with_frozen_batch_norm(network, node):
    def unrolled(model, x):
        functional.reset_net(model)
        return torch.stack([model(x) for _ in range(STEPS)]).mean(0)

    model, training = network(node), network(node)
    training.one.train(), training.two.train()
    with adapted(model, **BY_STEP) as adapter:
        logits, gradient = through(adapter, X)
    assert_same_gradient(gradient, gradient_of(partial(unrolled, training), X)[1])
    deployed, as_it_is = gradient_of(partial(unrolled, model), X)
    assert torch.equal(logits, deployed) and model.norm.num_batches_tracked == 0
    if IS_OLD and node is not neuron.ParametricLIFNode:
        assert not torch.allclose(as_it_is, gradient) and as_it_is.any() == (network is Residual)


def test_membranes_are_those_of_eval_mode_to_the_last_bit():
    class Membranes(OneStep):
        def forward(self, x):
            self.one(self.first(x))
            return self.one.v.flatten(1)

    with adapted(Membranes(partial(lif, tau=1.7)), **BY_STEP) as adapter:
        swapped = through(adapter, X, "assg")[0]
        with torch.no_grad():
            assert torch.equal(swapped, adapter.forward(X))


def test_a_smooth_forward_pass_is_reported_and_scored_as_it_is():
    model = OneStep(partial(lif, surrogate_function=surrogate.Sigmoid(spiking=False)))
    with adapted(model, **BY_STEP) as adapter:
        logits = through(adapter, X, "assg")[0]
        with torch.no_grad():
            assert torch.equal(logits, adapter.forward(X))
        if IS_OLD:  # In eval mode it spikes whatever its surrogate says, so training mode is another model.
            assert counts(adapter) == (2, 0, 2)
        else:
            assert any("other values than spikes" in note for note in adapter.notes)


@pytest.mark.skipif(IS_OLD, reason="0.0.0.0.14 has no DSR neuron")
def test_a_whole_neuron_in_one_function_is_out_of_reach_even_while_it_is_silent():
    model = Sequence(partial(neuron.DSRLIFNode, T=STEPS, v_threshold=20.0))
    assert not model.one(model.first(X).expand(STEPS, -1, -1, -1, -1)).any()
    with adapted(model, **WHOLE) as adapter:
        assert counts(adapter) == (2, 0, 2)
        assert adapter.spiking_layers().unreached[0].startswith("one (DSRLIFFunction): it is flat")


@pytest.mark.skipif(IS_OLD, reason="0.0.0.0.14 has none of these neurons")
@pytest.mark.parametrize("name", ["ILIFNode", "TernaryLIFNode", "PSN"])
def test_the_newer_neurons_are_reached(name):
    settings = {"T": STEPS} if name == "PSN" else {"step_mode": "m"}
    with adapted(Sequence(partial(getattr(neuron, name), **settings)), **WHOLE) as adapter:
        assert counts(adapter) == (2, 2, 0)
        (logits, blunt), (_, sharp) = through(adapter, X, "arctan:1"), through(adapter, X, "arctan:9")
        with torch.no_grad():
            torch.testing.assert_close(logits, adapter.forward(X))
    assert not torch.allclose(blunt, sharp)


@pytest.mark.skipif(IS_OLD, reason="0.0.0.0.14 has no integer neuron")
def test_a_neuron_that_stays_inside_its_kernel_is_out_of_reach(monkeypatch):
    monkeypatch.setattr("spikeproof.adapters.foreign.backends._step_by_step", lambda *_: None)
    with adapted(Sequence(partial(neuron.ILIFNode, step_mode="m")), **WHOLE) as adapter:
        assert counts(adapter) == (2, 0, 2)


@pytest.mark.skipif(not IS_OLD, reason="SpikingJelly 2 has no backends")
@pytest.mark.parametrize(
    "node",
    [
        "activation_based.neuron.LIFNode(2.0, False, step_mode='m', backend='cupy')",
        "clock_driven.neuron.MultiStepLIFNode(2.0, False, backend='cupy')",
    ],
)
def test_cupy_neurons_run_on_the_pytorch_backend_and_a_note_says_so(node, tmp_path):
    (tmp_path / "net.py").write_text(
        f"import spikingjelly.{node.partition('.')[0]}.neuron\nfrom {Sequence.__module__} import Sequence\n"
        f"def build():\n    return Sequence(lambda: spikingjelly.{node})\n"
    )
    model = load_model(f"{tmp_path / 'net.py'}:build").model
    with adapted(model, **WHOLE) as adapter:
        assert "The 2 neurons with backend='cupy' ran on SpikingJelly's PyTorch" in adapter.notes[0]
        assert_same_gradient(through(adapter, X, "arctan:3")[1], gradient_of(Unrolled(), X)[1])
    assert model.one.backend == "cupy"


def test_the_poisson_encoder_passes_a_gradient_straight_through():
    with adapted(torch.nn.Sequential(encoding.PoissonEncoder(), OneStep(lif)), **BY_STEP) as adapter:
        assert counts(adapter) == (2, 2, 0)
        assert not through(adapter, X, "assg")[1].any()
        assert through(adapter, X, "assg", straight=True)[1].any()


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [("s", {}, "--loop audit"), ("m", {}, "--layout TN"), ("m", BY_STEP, "--layout TN")],
)
def test_a_missing_time_axis_is_refused_although_the_library_would_run(mode, options, message):
    with pytest.raises(InputError, match=message), adapted(OneStep(partial(lif, step_mode=mode)), **options):
        pass


@pytest.mark.skipif(IS_OLD or not OLD_RELEASE.is_dir(), reason="needs SpikingJelly 0.0.0.0.14 beside 2.0")
def test_all_this_holds_for_the_old_release(tmp_path):
    here = Path(__file__).parent
    files = [__file__, here / "test_same_weights.py", here.parent / "docs" / "test_own_model_examples.py"]
    done = python(
        tmp_path, "pytest", "-p", "no:cacheprovider", "-rs", "-k", "spikingjelly", *files, path=[OLD_RELEASE]
    )
    assert done.returncode == 0 and "0.0.0.0.14 has no DSR neuron" in done.stdout, done.stdout[-4000:]
