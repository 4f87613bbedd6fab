"""`--asynchronous`, on networks whose answer under every order is known."""

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from tests.training import tiny

sinabs = pytest.importorskip("sinabs")

DRIVEN = {"layout": "N*T", "axes": "TF"}


def race(**neurons):
    """Class 0 counts input 0. Class 1 counts input 1, and input 2 inhibits it."""
    weights = nn.Linear(3, 2, bias=False)
    weights.weight.data = torch.tensor([[1.0, 0, 0], [0, 1, -1]])
    return nn.Sequential(weights, sinabs.layers.IAFSqueeze(num_timesteps=3, **{"min_v_mem": -64.0} | neurons))


def recordings():
    """Each has 15 events of class 0, and as many that inhibit class 1 as excite it."""
    x = torch.zeros(4, 3, 3)
    x[:, 0, 0] = 15
    x[0, 1, 1:] = 14  # Too few to win in any order.
    x[1, 1, 1:] = 16  # They win if all the excitation comes first.
    x[2, 0, 2] = x[2, 1, 1] = 16  # Inhibited in time, unless events move by a frame.
    x[3, 1, 1:] = 15  # At worst a tie, which the lower class wins.
    return x, torch.zeros(4, dtype=torch.long)


@pytest.mark.parametrize(
    ("eps", "standing", "proved"), [(0, [1, 0, 1, 1], [1, 0, 1, 0]), (1, [1, 0, 0], [1, 0, 0])]
)
def test_the_audit_finds_the_orders_that_stepped_time_cannot_see(eps, standing, proved):
    x, y = (part[: len(standing)] for part in recordings())
    result = spikeproof.audit(race(), x, y, eps, asynchronous=True, level="quick", classes=2, **DRIVEN)
    assert (result.clean.accuracy, result.correct, result.trusted) == (1, standing, True)
    assert result.adversarial.certified.tolist() == proved and result.threat.asynchronous
    assert spikeproof.certify(race(), x, y, eps, asynchronous=True, **DRIVEN).tolist() == proved
    assert "no chip has run it" in " ".join(result.notes)
    # The first sample's 43 events reach two neurons each, and the third has 47.
    assert result.activity.synaptic_operations == 2 * (43 if eps else 47)


def test_a_finished_audit_in_which_an_order_broke_a_sample_is_read_back(tmp_path):
    options = {"asynchronous": True, "level": "quick", "classes": 2, "out": tmp_path, **DRIVEN}
    first, again = (spikeproof.audit(race(), *recordings(), **options) for _ in range(2))
    assert again.correct == [1, 0, 1, 1] and again.seconds == first.seconds


def test_a_model_in_train_mode_is_only_ever_called_in_eval_mode(monkeypatch):
    def spy(adapter, x):
        modes.add(adapter.model.training)
        return deployed(adapter, x)

    network, modes, deployed = race(), set(), ForeignAdapter.deployed
    monkeypatch.setattr(ForeignAdapter, "deployed", spy)
    proved = spikeproof.certify(network, *recordings(), 0, asynchronous=True, **DRIVEN)
    assert proved.tolist() == [1, 0, 1, 0] and modes == {False} and network.training


def test_in_stepped_time_all_of_them_are_safe():
    assert spikeproof.certify(race(), *recordings(), 0, norm="shift", **DRIVEN).all()


def test_frames_that_are_no_whole_counts_are_not_certified():
    x, y = recordings()
    network = nn.Sequential(nn.Flatten(), *race())
    with pytest.raises(spikeproof.InputError, match="whole counts"):
        spikeproof.certify(
            network, x.view(4, 3, 3, 1, 1) / 20, y, 0, asynchronous=True, layout="N*T", axes="TCHW"
        )


def test_neurons_that_reset_to_zero_are_attacked_but_not_certified():
    network = race(reset_fn=sinabs.activation.MembraneReset())
    result = spikeproof.audit(network, *recordings(), asynchronous=True, level="quick", classes=2, **DRIVEN)
    assert (
        result.certified is None
        and "resets to zero" in " ".join(result.notes)
        and result.correct == [1, 0, 1, 1]
    )


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (race, {"norm": "l0", "eps": 1}, "goes with shift"),
        (lambda: race()[:1], {}, "puts out only spikes"),
        (lambda: nn.Sequential(nn.Linear(3, 2), race()[1]), {}, "has a bias"),
        (
            lambda: nn.Sequential(race()[0], sinabs.layers.LIFSqueeze(num_timesteps=3, tau_mem=5.0)),
            {},
            "leak",
        ),
    ],
)
def test_what_a_chip_cannot_run_is_refused(network, options, message):
    with pytest.raises(spikeproof.InputError, match=message):
        spikeproof.audit(network(), *recordings(), asynchronous=True, classes=2, **options, **DRIVEN)


def test_a_network_that_is_too_large_for_the_chip_is_refused_before_training(tmp_path):
    with pytest.raises(
        spikeproof.InputError, match=r"does not fit on Speck\. layers\.stem.* 131,072 weights"
    ):
        spikeproof.train(tmp_path, "speck", data=tiny.frames(16), width=8, validation=0.25)
    assert not (tmp_path / "model.safetensors").exists()
