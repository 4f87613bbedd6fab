import pytest
import torch
from torch import nn

import spikeproof


class Bright(nn.Module):
    """Class 1 from a mean of 0.5 up, so a sample's distance from 0.5 is the ε that breaks it."""

    def forward(self, x):
        above = x.flatten(1).mean(1) - 0.5
        return torch.stack([-above, above], 1)


def test_each_sample_keeps_the_smallest_eps_that_broke_it():
    x = torch.tensor([0.4, 0.55, 0.65, 0.75, 0.95]).view(5, 1, 1, 1).expand(5, 1, 4, 4)
    result = spikeproof.audit(Bright(), x, torch.ones(5).long(), eps=[0.1, 0.2, 0.3], attacks="fgsm")
    assert dict(zip(result.sample_ids, result.breaking_eps, strict=True)) == {
        0: 0,
        1: 0.1,
        2: 0.2,
        3: 0.3,
        4: None,
    }
    assert (result.median_breaking_eps, sum(result.correct)) == (0.2, 1)


class Noisy(Bright):
    def forward(self, x):
        return super().forward(x) + 0.05 * torch.randn(len(x), 2)


def test_a_randomized_models_samples_add_up_to_its_figure():
    x = torch.linspace(0.5, 0.9, 8).view(8, 1, 1, 1).expand(8, 1, 2, 2)
    result = spikeproof.audit(Noisy(), x, torch.ones(8).long(), eps=[0.1, 0.2], attacks="fgsm", draws=2)
    assert any(0 < share < 1 for share in result.correct)
    assert sum(result.correct) / 8 == pytest.approx(result.robust.accuracy)
