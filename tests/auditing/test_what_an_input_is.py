"""The model gets the input that the user gave, in the audit and in the proof. The truth is worked out by hand."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spikeproof
from spikeproof import InputError
from spikeproof.adapters.driving import drive
from spikeproof.cli import options, own_model
from spikeproof.records.flags import ABOUT_THE_DATA, Driving, Flags
from spikeproof.records.input import InputSpec

pytestmark = pytest.mark.filterwarnings("ignore:Clean accuracy")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear(x, classes=2):
    """A model that splits x in half, and its answers."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), classes))
    model[1].bias.data -= model(x).detach().mean(0)
    return model, model(x).argmax(1)


def gains(model, x, y):
    """What each entry adds to its sample's margin, and that margin."""
    weight, logits = model[1].weight.data.view(2, *x.shape[1:]), model(x).detach()
    return weight[y] - weight[1 - y], (logits[:, 1] - logits[:, 0]).abs()


def holds_under_linf(model, x, y, eps):
    gain, margin = gains(model, x, y)
    return margin > eps * gain.abs().flatten(1).sum(1)


class Permuting(nn.Module):
    def __init__(self, model, *order):
        super().__init__()
        self.model, self.order = model, order

    def forward(self, x):
        return self.model(x.permute(*self.order))


def test_channels_that_come_last_are_moved_only_where_nothing_else_runs_or_a_flag_says_so():
    x = 0.2 + 0.6 * torch.rand(24, 5, 6, 3)
    model, y = linear(x)
    holds = holds_under_linf(model, x, y, 0.01)
    assert 4 < holds.sum() < 20 and torch.equal(spikeproof.certify(model, x, y, 0.01), holds)
    with pytest.raises(InputError, match=r"--axes HWC if.*--axes HWC:CHW if"):
        spikeproof.audit(model, x, y, 0.01)
    result = spikeproof.audit(model, x, y, 0.01, axes="NHWC", attacks="pgd")
    assert torch.equal(model(torch.from_numpy(result.adversarial.x)).argmax(1) == y, holds)
    assert torch.equal(
        spikeproof.certify(model, x.view(24, 3, 5, 6).movedim(1, 3), y, 0.01, axes="HWC:CHW"), holds
    )

    convolution = nn.Sequential(nn.Conv2d(3, 2, (5, 6)), nn.Flatten())
    y = convolution(x.movedim(3, 1)).argmax(1)
    for model, taken in ((convolution, "CHW"), (Permuting(convolution, 0, 3, 1, 2), "HWC")):
        result = spikeproof.audit(model, x, y, 0.01, attacks="fgsm")
        assert (result.clean.accuracy, result.record.subject.input.taken) == (1, taken)


def test_certify_takes_whole_numbers_for_pixels_only_as_the_audit_does():
    counts = torch.poisson(torch.full((40, 1, 6, 6), 0.5))
    model, y = linear(counts)
    with pytest.raises(InputError, match="do not look like 8-bit pictures"):
        spikeproof.certify(model, counts.long(), y, 0.001)
    assert spikeproof.certify(model, counts.long(), y, 0, range=(0, math.inf)).all()
    grey = torch.randint(256, (40, 1, 6, 6), dtype=torch.uint8)
    model, y = linear(grey.float())
    with pytest.raises(InputError, match="divided by 255"):
        spikeproof.certify(model, grey, y, 0.001)
    assert spikeproof.certify(model, grey, y, 0, std=1 / 255).all()


@pytest.mark.parametrize(("shape", "axes"), [((6, 8), "FT"), ((2, 5, 5, 8), "CHWT"), ((2, 2, 3, 4), "CHWT")])
def test_shift_asks_for_the_axis_of_time_and_then_finds_the_exact_figure(shape, axes, tmp_path):
    x = torch.poisson(torch.full((16, *shape), 3 / math.prod(shape)))
    model, y = linear(x)
    model[1].weight.data += 0.1 * torch.randn(2, *shape[:-1], 1).expand(2, *shape).flatten(1)
    y = model(x).argmax(1)
    gain, margin = gains(model, x, y)
    least = -F.max_pool1d(-gain.flatten(0, -2)[:, None], 3, 1, 1).view_as(gain)
    holds = margin + ((least - gain) * x).flatten(1).sum(1) > 0
    threat = {"eps": 1, "norm": "shift"}
    for function in (spikeproof.audit, spikeproof.certify):
        with pytest.raises(InputError, match=f"--axes {axes} if it comes last"):
            function(model, x, y, **threat, range=(0, math.inf))
    for _ in range(2):  # The second reads it back.
        result = spikeproof.audit(model, x, y, **threat, axes=axes, attacks="retime", out=tmp_path)
    found = torch.from_numpy(result.adversarial.x)
    assert torch.equal(found.sum(-1), x.sum(-1)) and torch.equal(model(found).argmax(1) == y, holds)
    assert not holds.all()


class Stepping(nn.Linear):
    """Its neurons step along the axis after the batch."""

    def forward(self, x):
        membrane = spikes = 0
        for step in x.unbind(1):
            membrane = membrane + super().forward(step)
            spikes = spikes + (membrane > 0.5).float()
        return spikes + membrane


def test_neurons_that_step_along_the_first_axis_show_it_to_be_time():
    x, y = torch.poisson(torch.ones(8, 5, 7)), torch.arange(8) % 2
    flags = {"eps": 1, "norm": "shift", "range": "0,inf", "attacks": "retime"}
    assert spikeproof.audit(Stepping(7, 2), x, y, **flags).record.subject.input.axes == "TF"
    with pytest.raises(InputError, match="--axes FT"):
        spikeproof.audit(Permuting(Stepping(5, 2), 0, 2, 1), x, y, **flags)


def test_time_that_is_stored_last_reaches_a_model_that_takes_one_step_per_call():
    x, model = torch.poisson(torch.ones(4, 3, 6)), nn.Linear(3, 2)
    driven = drive(model, x, axes="FT", loop="audit", reduce="last", mean=[1, 2, 3])
    inputs = driven.inputs(x)
    torch.testing.assert_close(driven.module()(inputs), model(x[..., -1] - torch.tensor([1, 2, 3])))
    assert (driven.spec.kind, driven.spec.shape) == ("spikes", (6, 3)) and driven.as_given(inputs).equal(x)
    assert InputSpec.model_validate_json(driven.spec.model_dump_json()) == driven.spec


def test_what_is_proved_is_the_model_with_its_normalization():
    x, mean, std = 0.1 + 0.8 * torch.rand(24, 3, 4, 4), [0.4, 0.5, 0.6], [0.1, 0.3, 0.9]
    scale = torch.tensor(std).view(3, 1, 1)
    normalized = (x - torch.tensor(mean).view(3, 1, 1)) / scale
    model, y = linear(normalized)
    gain, margin = gains(model, normalized, y)
    holds = margin > 0.02 * (gain / scale).abs().flatten(1).sum(1)
    result = spikeproof.audit(model, x, y, 0.02, mean=mean, std=std, level="quick")
    assert 4 < holds.sum() < 20 and result.adversarial.certified.tolist() == holds.tolist()
    assert torch.equal(spikeproof.certify(model, x, y, 0.02, mean=mean, std=std), holds)


def test_a_population_that_the_data_could_fit_in_two_ways_needs_its_classes():
    model, y = nn.Linear(3, 12, bias=False), torch.arange(60) % 3
    model.weight.data = torch.eye(3).repeat_interleave(4, 0)
    x = 0.8 * F.one_hot(y) + 0.1
    flags = {"eps": 0.1, "population": True, "attacks": "fgsm"}
    assert spikeproof.audit(model, x, y, **flags).clean.accuracy == 1
    with pytest.raises(InputError, match=r"2 classes of 6, or 3 of 4.*--classes"):
        spikeproof.audit(model, x[y < 2], y[y < 2], **flags)
    result = spikeproof.audit(model, x[y < 2], y[y < 2], classes=3, **flags)
    assert any("3 classes of 4" in note for note in result.notes)


def test_arguments_are_pythons_values():
    texts = [
        "a=False",
        "b=None",
        "c=(3, 3)",
        "d=1e-3",
        "e=relu",
        "f='1'",
        "g=true",
        "h=[1, (2,)]",
        "i=a=b",
        "j=01",
    ]
    values = [False, None, (3, 3), 0.001, "relu", "1", True, [1, (2,)], "a=b", "01"]
    assert repr(list(options._keywords(texts).values())) == repr(values)


class Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane):
        ctx.save_for_backward(membrane)
        return (membrane > 0.3).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ((ctx.saved_tensors[0] - 0.3).abs() < 1e-3)


class NarrowNetwork(nn.Sequential):
    def forward(self, x):
        return self[1](Narrow.apply(self[0](x)))


def test_a_narrow_surrogate_is_the_models_own_gradient():
    x, model = torch.rand(8, 6), NarrowNetwork(nn.Linear(6, 8), nn.Linear(8, 2))
    assert (model[0](x) - 0.3).abs().min() > 1e-3
    driven = drive(model, x)
    with driven.prepared():
        (gradient,) = torch.autograd.grad(driven.adapter.forward(x.requires_grad_()).sum(), x)
        assert not gradient.any() and not any(
            "no gradient of their own" in note for note in driven.adapter.notes
        )


@pytest.mark.parametrize(
    ("x", "flags", "cause"),
    [
        (torch.rand(4, 6), {"norm": "l2"}, "meant for linf"),
        (torch.ones(4, 1, 2, 1, 3), {}, "count events"),
        (torch.ones(4, 2, 3), {"axes": "TF", "range": "0,1"}, "count events"),
        (torch.ones(4, 2, 3), {"layout": "NT", "range": "0,1"}, "count events"),
        (torch.rand(4, 6), {"axes": "TF"}, "names 2 axes"),
        (torch.rand(4, 6), {"axes": "XY"}, "its own letter"),
        (torch.rand(4, 2, 3), {"axes": "TF:CL"}, "and then the model's"),
        (
            torch.rand(4, 6),
            {"range": "-1,1", "eps": 0.1, "encoder": "poisson", "layout": "TN", "steps": 2},
            "-1 to 1",
        ),
        (torch.rand(4, 6), {"std": 0.5, "encoder": "latency", "loop": "audit", "steps": 2}, "0 to 2"),
        (torch.rand(4, 6), {"layuot": "TN"}, "layout"),
    ],
)
def test_what_is_left_open_or_cannot_hold_is_refused(x, flags, cause):
    with pytest.raises(InputError, match=cause):
        spikeproof.audit(nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), x, torch.arange(4) % 2, **flags)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("train", lambda self, loader: None),
        ("train", lambda self, epochs=10: None),
        ("eval", lambda self, loader=None: None),
        ("parameters", lambda self: {"tau": 2.0}),
        ("modules", ["first", "second"]),
        ("to", None),
    ],
)
def test_a_module_that_gives_a_methods_name_another_meaning_is_refused(name, method):
    model = type("Mine", (nn.Linear,), {name: method})(6, 2)
    with pytest.raises(InputError, match=f"Mine.{name} is not the method"):
        spikeproof.audit(model, torch.rand(4, 6), torch.arange(4) % 2)


class Remembering(nn.Linear):
    trace = 0.0

    def forward(self, x):
        self.trace = self.trace + x.mean().item()
        return super().forward(x) + torch.tensor([0.0, self.trace])


def test_certify_refuses_state_that_nothing_resets_and_missing_labels():
    x, y = torch.rand(4, 6), torch.arange(4) % 2
    with pytest.raises(InputError, match="earlier calls"):
        spikeproof.certify(Remembering(6, 2), x, y, 0.01)
    with pytest.raises(InputError, match="needs the labels"):
        spikeproof.certify(nn.Linear(6, 2), x, None, 0.01)


def test_flags_about_data_that_has_been_read_are_not_ignored():
    data = spikeproof.load_data((torch.rand(8, 6), torch.arange(8) % 2))
    with pytest.raises(InputError, match="Give range to load_data"):
        spikeproof.audit(nn.Linear(6, 2), data, eps=0.1, range=(-1, 1))


def test_the_flags_are_one_set_in_python_and_on_the_command_line():
    building = {"arguments", "weights_key"}
    assert Flags.__annotations__.keys() == (Driving.model_fields.keys() - building) | {*ABOUT_THE_DATA}
    assert {flag.name for flag in own_model.MODEL_FLAGS} == {*Flags.__annotations__, *building, "weights"}
    assert {"norm", "level", "samples", "minutes"} <= inspect.signature(spikeproof.audit).parameters.keys()
