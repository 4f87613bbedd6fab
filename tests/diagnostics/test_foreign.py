"""Firing and operations of models that spikeproof did not build, against counts made by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from spikeproof.diagnostics.operations import count_operations

MODEL = """
import torch
from torch import nn

class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.head = kind, nn.Linear(4, 4), nn.Linear(4, 2)
        self.first.weight.data.zero_()
        self.first.bias.data = torch.tensor([2.2, 0.6, 0.0, -1.2])
        self.reset()

    def reset(self):
        self.membrane = 0

    def forward(self, x):
        membrane = self.membrane + self.first(x.flatten(1))
        if self.kind == "binary":
            spikes = (membrane >= 1).float()
        else:
            spikes = membrane.clamp(-1, 1).trunc()
            spikes = membrane + (spikes - membrane).detach()
        self.membrane = membrane - spikes
        return self.head(spikes)
"""


@pytest.mark.parametrize(("kind", "fired", "dead"), [("binary", [1, 2, 1], 2), ("ternary", [2, 3, 2], 1)])
def test_the_command_counts_the_spikes_of_each_step(kind, fired, dead, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODEL)
    np.savez(
        "data.npz", x=np.random.default_rng(0).random((18, 1, 2, 2), np.float32) - 0.5, y=np.arange(18) % 2
    )
    flags = "--data", "data.npz", "--arg", f"kind={kind}", "--loop", "audit", "--steps", 3
    record = cli("diagnose", "net.py:Network", *flags, "--range", "-1,1", "--json").json
    (layer,) = record["firing"]
    assert layer["rates"] == [count / 4 for count in fired] and layer["dead"] == dead / 4
    assert record["operations"]["macs"] == 3 * 16
    assert record["operations"]["acs"] == pytest.approx(2 * sum(fired))
    assert record["operations"]["picojoules"] == pytest.approx(48 * 4.6 + 2 * sum(fired) * 0.9)
    assert "Firing rate per step" in (tmp_path / "diagnosis" / "diagnosis.html").read_text(encoding="utf-8")


def test_products_are_counted_whichever_operand_is_the_weight_and_others_are_named():
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.recurrent = nn.Parameter(torch.rand(5, 2)), nn.GRU(5, 2)

        def forward(self, x):
            return self.recurrent(torch.addmm(torch.zeros(1), self.weight, x.T).T)[0]

    found = count_operations(Mixing(), [(torch.tensor([[1.0, 0.0], [1.0, 1.0]]), None)])
    assert (found.acs, found.macs, found.uncounted) == (5 * 3 / 2, 0, ["gru"])
