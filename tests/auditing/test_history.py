"""State that outlasts a call shows wherever it is kept, and code that was added to a stock model is watched."""

from collections import deque
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters import adapter_for
from tests.auditing.toys import Tricked, blobs, check, trained

X, Y = blobs(8, 1)


def audited(before):
    return spikeproof.audit(Tricked(trained(), before), X, Y, 0.01, attacks="fgsm", draws=1)


def delayed():
    line = deque(maxlen=3)
    return lambda x: line.append(x.detach().mean(0)) or 0.9 * x + 0.1 * line[0]


def counting(rate):
    calls = count()
    return lambda x: x + rate * next(calls)


def noisy_trace():
    kept, noise = SimpleNamespace(trace=0.0), np.random.default_rng(0)

    def add(x):
        kept.trace = 0.9 * kept.trace + 0.1 * (x.detach().mean(0) - 0.5)
        return x + kept.trace + 0.005 * torch.tensor(noise.normal(size=x.shape)).float()

    return add


@pytest.mark.filterwarnings("ignore:Clean accuracy")
@pytest.mark.parametrize(
    "make",
    [delayed, lambda: counting(1e-3), lambda: counting(1e-5), noisy_trace],
    ids=["a delay line", "a drift", "a slow drift", "a trace under noise"],
)
def test_state_outside_the_modules_is_not_taken_for_noise_or_missed(make):
    assert check(audited(make()), "state").in_doubt


@pytest.mark.parametrize("values", [2, 1000])
def test_noise_from_a_generator_of_the_models_own_is_no_state(values):
    noise = np.random.default_rng(0)
    result = audited(lambda x: x + 0.02 * noise.integers(values) / values)
    assert result.randomized and check(result, "state").passed


def test_a_delay_line_that_the_model_resets_starts_empty_in_every_call():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.line = deque(maxlen=3)

        def reset(self):
            self.line.clear()

        def forward(self, x):
            self.line.append(x)
            return self.line[0]

    result = audited(delay := Delay())
    assert result.clean == audited(None).clean and check(result, "state").passed
    assert not result.randomized and not delay.line


def hooked(model, layer):
    layer.register_forward_hook(lambda _, __, output: (output > 0).float())


def patched(model, layer):
    layer.forward = lambda x: (nn.Conv2d.forward(layer, x) > 0).float()


def quantized(model, layer):
    observer = torch.ao.quantization.FixedQParamsObserver.with_args(scale=0.01, zero_point=0, quant_max=255)
    model.layers.stem[0].activation = torch.ao.quantization.FixedQParamsFakeQuantize(observer)


@pytest.mark.parametrize("change", [hooked, patched, quantized])
def test_a_step_that_the_user_added_to_a_stock_model_is_found(change):
    model = spikeproof.build("convnet", shape=(1, 8, 8), classes=4, width=0.125)
    assert not adapter_for(model).foreign
    change(model, next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d)))
    with (adapter := adapter_for(model)).prepared(nn.functional.pad(X, [1] * 4)):
        assert adapter.spiking_layers().found == 1


@pytest.mark.filterwarnings("ignore:Clean accuracy")
def test_a_hook_that_only_records_changes_no_result():
    model = spikeproof.build("spiking-convnet", shape=(1, 8, 8), classes=4, width=0.125)
    x, attacks = nn.functional.pad(X, [1] * 4), "fgsm(gradient=rga),fgsm(source=twin)"
    plain = spikeproof.audit(model, x, Y, 0.1, attacks=attacks)
    model.layers.register_forward_hook(lambda *_: None)
    watched = spikeproof.audit(model, x, Y, 0.1, attacks=attacks)
    assert (watched.spiking_layers, watched.robust) == (plain.spiking_layers, plain.robust)
