import threading

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.foreign import intercept as watcher
from spikeproof.errors import InputError
from spikeproof.nn.gradients import GradientRun
from tests.adapters import hand_made
from tests.adapters.hand_made import (
    SPIKES,
    AllAtOnce,
    Applying,
    OneStep,
    Sequence,
    Stateful,
    WholeNeuron,
)
from tests.adapters.kit import (
    STEPS,
    Layers,
    Unrolled,
    WithOurNeurons,
    adapted,
    assert_same_gradient,
    counts,
    gradient_of,
    images,
    need_torchscript,
    through,
)

X = images(5, seed=2)
EXPECTED = gradient_of(Unrolled(), X)[1]


@pytest.mark.parametrize("name", SPIKES)
def test_every_spelling_of_a_spike_is_found_and_swapped(name):
    model = Unrolled(SPIKES[name])
    with torch.no_grad():
        deployed = model(X)
    with adapted(model) as adapter:
        logits, gradient = through(adapter, X, "arctan:3")
        assert counts(adapter) == (2, 2, 0)
        assert torch.equal(through(adapter, X, "arctan:3", straight=True)[1], gradient)
    assert torch.equal(logits, deployed)
    assert_same_gradient(gradient, EXPECTED)


@pytest.mark.parametrize("name", ["bound at import", "idiom"])
def test_without_a_swap_the_gradient_is_the_models_own(name):
    model = Unrolled(SPIKES[name])
    with adapted(model) as adapter:
        assert torch.equal(through(adapter, X)[1], gradient_of(model, X)[1])


@pytest.mark.parametrize("name", ["comparison", "no backward"])
def test_a_spike_without_a_gradient_gets_one(name):
    with adapted(Unrolled(SPIKES[name])) as adapter:
        assert_same_gradient(through(adapter, X)[1], through(adapter, X, "arctan")[1])


def test_a_detached_reset_stays_detached_under_straight_through():
    with adapted(Unrolled(SPIKES["idiom"], detach_reset=True)) as adapter:
        gradient = through(adapter, X, "arctan:3", straight=True)[1]
    assert_same_gradient(gradient, gradient_of(Unrolled(detach_reset=True), X)[1])


def test_a_threshold_that_follows_the_input_is_read_from_its_argument():
    def threshold(membrane):
        return 0.8 + membrane.detach().flatten(1).std(1).view(-1, *[1] * (membrane.ndim - 1)) / 4

    model = Unrolled(lambda membrane: hand_made.WithArguments.apply(membrane, threshold(membrane), 1.0))
    reference = Unrolled(lambda membrane: Unrolled().fire(membrane - threshold(membrane) + 1))
    with adapted(model) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], gradient_of(reference, X)[1])


@pytest.mark.parametrize("rule", ["assg", "pdsg"])
def test_adaptive_rules_agree_with_our_own_neurons_as_the_batch_changes(rule):
    def last_gradient(model):
        run = GradientRun(rule)
        with adapted(model) as adapter:
            through(adapter, X[:3], run)
            run.keep(torch.tensor([2, 0]))
            return through(adapter, X[[2, 0]], run)[1]

    assert_same_gradient(last_gradient(Unrolled(SPIKES["idiom"])), last_gradient(WithOurNeurons()))


@pytest.mark.parametrize("rule", ["assg", "pdsg"])
@pytest.mark.parametrize("layout", ["T,N,...", "N,T,...", "T*N,...", "N*T,..."])
def test_the_sample_axis_is_found_although_t_equals_n(layout, rule):
    def last_gradient(model):
        run = GradientRun(rule)
        with adapted(model) as adapter:
            assert counts(adapter) == (2, 2, 0)
            through(adapter, X[:STEPS], run)
            run.keep(torch.tensor([2, 0, 1]))
            run.restart(torch.tensor([1]))
            return through(adapter, X[[2, 4, 1]], run)[1]

    assert_same_gradient(last_gradient(AllAtOnce(layout)), last_gradient(AllAtOnce("N,...")))


def test_state_without_a_reset_method_starts_afresh_and_is_reported():
    model = OneStep(Stateful)
    with adapted(model, loop="audit", steps=STEPS) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)
        assert adapter.carried == ["one.membrane", "two.membrane"]
    assert model.one.membrane == 0.0


def test_a_reset_method_clears_what_an_earlier_call_left():
    class Resettable(Stateful):
        def reset_state(self):
            self.membrane = 0.0

    model = OneStep(Resettable)
    model(images(7))
    left = model.one.membrane
    with adapted(model, loop="audit", steps=STEPS) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)
        assert not adapter.carried
    assert model.one.membrane is left
    with pytest.raises(InputError, match="--loop audit"), adapted(model):
        pass


def test_state_that_the_model_clears_or_only_records_is_not_carried():
    class Clearing(OneStep):
        def forward(self, x):
            self.one.membrane = self.two.membrane = 0.0
            self.record = [OneStep.forward(self, x) for _ in range(STEPS)]
            return self.record

    with adapted(Clearing(Stateful)) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)
        assert not adapter.carried


def test_a_reset_method_that_draws_new_weights_does_no_harm():
    class Redrawing(Unrolled):
        def reset(self):
            self.head.reset_parameters()

    with adapted(Redrawing(SPIKES["idiom"])) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)


def test_spikes_out_of_reach_are_reported_by_name():
    with adapted(Sequence(lambda: Applying(WholeNeuron.apply)), layout="TN", steps=STEPS) as adapter:
        assert counts(adapter) == (2, 0, 2)
        assert adapter.spiking_layers().unreached[0].startswith("one (WholeNeuron)")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_step_is_out_of_reach_until_it_is_named():
    def scripted_step(membrane):
        return (membrane >= 1).float()

    need_torchscript()
    model = Unrolled(torch.jit.script(scripted_step))
    with adapted(model) as adapter:
        assert counts(adapter) == (2, 0, 2)
    with adapted(model, spike="scripted_step") as adapter:
        assert counts(adapter) == (2, 2, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_model_is_doubted_only_if_it_may_spike():
    need_torchscript()
    with adapted(torch.jit.trace(Unrolled(SPIKES["idiom"]), X)) as adapter:
        assert "TorchScript" in adapter.spiking_layers().unreached[0]
    with adapted(torch.jit.script(nn.Sequential(Layers().conv, Layers().norm, nn.Flatten()))) as adapter:
        assert counts(adapter) == (0, 0, 0) and through(adapter, X)[1].any()


def test_spikes_written_over_a_tensors_data_are_seen():
    def overwritten(membrane):
        soft = (membrane - 1).sigmoid().clone()
        soft.data.copy_(membrane >= 1)
        return soft

    with adapted(Unrolled(overwritten)) as adapter:
        assert counts(adapter) == (2, 0, 2)
    with adapted(Unrolled(overwritten), spike="fire") as adapter:
        assert counts(adapter) == (2, 2, 0)
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)


@pytest.mark.parametrize("name", ["fire", "Applying", "in_numpy"])
def test_a_missed_step_can_be_named(name):
    model = Unrolled(Applying(hand_made.in_numpy))
    with adapted(model) as adapter:
        assert counts(adapter) == (2, 0, 2)
    with adapted(model, spike=name) as adapter:
        logits, gradient = through(adapter, X, "arctan:3")
        assert counts(adapter) == (2, 2, 0)
    assert torch.equal(logits, model(X))
    assert_same_gradient(gradient, EXPECTED)
    assert "forward" not in vars(model.fire)


def test_a_named_step_may_be_noisy():
    model = Unrolled(lambda membrane: torch.bernoulli(torch.sigmoid(200 * (membrane - 1))))
    with adapted(model, images(3, seed=4), spike="fire") as adapter:
        gradient = through(adapter, X, "arctan:3")[1]
    assert torch.cosine_similarity(gradient.flatten(), EXPECTED.flatten(), dim=0) > 0.9


@pytest.mark.parametrize(
    ("name", "message"), [("fier", "Did you mean 'fire'"), ("head", "never called with")]
)
def test_a_name_that_is_no_step_is_refused(name, message):
    with pytest.raises(InputError, match=message), adapted(Unrolled(SPIKES["idiom"]), spike=name):
        pass


class Maskless(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * (x > 0)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (ctx.saved_tensors[0] > 0)


def zeroed(x):
    x = x.clone()
    x[x < 0] = 0
    return x


NOT_SPIKES = {
    "relu": torch.relu,
    "clipped": lambda x: x.clamp(0, 1),
    "mask": lambda x: x * (x > 0).float(),
    "leaky mask": lambda x: x * ((x > 0).float() + 0.1 * (x <= 0).float()),
    "where": lambda x: torch.where(x > 0, x, 0.1 * x),
    "assignment": zeroed,
    "masked fill": lambda x: x.masked_fill(x < 0, 0),
    "function": Maskless.apply,
    "dropout": lambda x: nn.functional.dropout(x.relu(), 0.3, training=True),
    "hand-made dropout": lambda x: x.relu() * (torch.rand_like(x) > 0.3).float(),
    "binary weights": lambda x: x * hand_made.Rectangle.apply(torch.linspace(0, 3, x.shape[-1])),
    "global maximum": lambda x: x - x.amax(-1, keepdim=True) + x.max(1, keepdim=True).values,
    "sorted": lambda x: x.gather(-1, x.argsort(-1)),
    "layer norm": lambda x: nn.functional.gelu(nn.functional.layer_norm(x, x.shape[-1:])),
    "attention": lambda x: (x[..., None] * x[..., None, :]).softmax(-1).matmul(x[..., None])[..., 0],
    "narrow ramp": lambda x: nn.functional.hardtanh(x, 0.2, 0.4),
    "statistic": lambda x: x.relu() + 0 * float((x > 0).float().mean()),
}


class Ordinary(Layers):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return self.head(self.activation(self.second(self.activation(self.first(x)))))


@pytest.mark.parametrize("binary_input", [False, True])
@pytest.mark.parametrize("name", NOT_SPIKES)
def test_an_ordinary_network_raises_no_alarm_and_keeps_its_gradient(name, binary_input):
    model, x = Ordinary(NOT_SPIKES[name]), X.round() if binary_input else X
    with adapted(model, x) as adapter:
        assert counts(adapter) == (0, 0, 0)
        with adapter.draw(3):
            found = through(adapter, x, "assg", straight=True)[1]
        with adapter.draw(3):
            assert torch.equal(found, gradient_of(model, x)[1])


def test_a_compiled_part_is_looked_into():
    with adapted(Unrolled(torch.compile(hand_made.idiom, backend="eager"))) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)


def test_an_audit_with_spikes_out_of_reach_is_not_trusted_until_they_are_named():
    model = Unrolled(hand_made.in_numpy)
    for name in ([], ["fire"]):
        result = spikeproof.audit(model, X, model(X).argmax(1), 0.1, attacks="fgsm", spike=name)
        check = next(check for check in result.checks if check.name == "spiking-layers")
        assert check.passed == bool(name) and (name or not result.trusted)


def test_a_torch_that_defeats_the_interception_is_named(monkeypatch):
    assert watcher.interception_fault() is None
    monkeypatch.setattr(watcher, "_put_back", lambda histories: None)
    with adapted(Unrolled(SPIKES["bound at import"])) as adapter:
        assert f"bound to a name in torch {torch.__version__}" in adapter.spiking_layers().unreached[0]


def test_spikes_of_a_function_bound_at_import_may_be_changed_in_place():
    with adapted(Unrolled(lambda membrane: hand_made.bound_at_import(membrane).mul_(2).div_(2))) as adapter:
        assert_same_gradient(through(adapter, X, "arctan:3")[1], EXPECTED)


def test_everything_is_undone_after_an_exception():
    model = Unrolled(SPIKES["bound at import"])
    own, attributes = gradient_of(model, X)[1], dict(vars(model))
    with pytest.raises(RuntimeError, match="channels"), adapted(model, spike="fire") as adapter:
        through(adapter, X.repeat(1, 2, 1, 1), "sigmoid", straight=True)
    assert vars(model) == attributes
    assert "__getattribute__" not in vars(type(torch.autograd.Function))
    assert torch.equal(gradient_of(model, X)[1], own)


def test_another_model_with_the_same_function_is_left_alone_even_during_a_pass():
    other = Unrolled(SPIKES["bound at import"])
    own, seen = gradient_of(other, X)[1], []

    def visit(*_):
        thread = threading.Thread(target=lambda: seen.append(gradient_of(other, X)[1]))
        thread.start()
        thread.join()

    model = Unrolled(SPIKES["bound at import"])
    with (
        adapted(model) as adapter,
        adapter.swapped(GradientRun("sigmoid")),
        model.head.register_forward_hook(visit),
    ):
        gradient_of(adapter.forward, X)
        seen.append(gradient_of(other, X)[1])
    assert len(seen) == STEPS + 1
    assert all(torch.equal(gradient, own) for gradient in seen)


def test_spikes_as_high_as_the_mean_of_their_membranes_are_no_mask():
    with adapted(Unrolled(lambda v: (v > 1) * v.abs().mean(1, keepdim=True))) as adapter:
        assert counts(adapter) == (2, 2, 0)
