import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.errors import InputError
from spikeproof.training.muon import Muon, convolution_weights, orthogonalized
from tests.training import tiny


@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
def test_orthogonalizing_sets_every_singular_value_to_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    for scale in (1e-12, 1.0, 1e6):
        torch.testing.assert_close(orthogonalized(scale * matrix), left @ right, atol=1e-4, rtol=0)


def stepped(gradient):
    weight = nn.Parameter(torch.tensor([[0.0, 3.0], [4.0, 0.0]]).view(2, 2, 1, 1))
    weight.grad = torch.tensor(gradient).view(2, 2, 1, 1)
    Muon([weight], lr=0.75).step()
    return weight.detach().view(2, 2)


def test_a_step_goes_equally_far_along_each_direction_and_keeps_the_norm():
    # A step of 3.75 at a right angle to a weight of norm 5 gives the norm 6.25, which shrinks by 0.8.
    along = -0.8 * 3.75 / 2**0.5
    expected = torch.tensor([[along, 2.4], [3.2, along]])
    torch.testing.assert_close(stepped([[5.0, 0.0], [0.0, 1.0]]), expected, atol=1e-3, rtol=0)


def test_no_gradient_means_no_move_and_a_broken_one_shows_in_the_weights():
    assert stepped([[0.0, 0.0], [0.0, 0.0]]).tolist() == [[0.0, 3.0], [4.0, 0.0]]
    assert stepped([[float("nan"), 0.0], [0.0, 1.0]]).isnan().all()


def test_only_convolutions_with_a_norm_are_taken():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 1), nn.Linear(2, 2))
    nn.init.zeros_(model[2].weight)
    assert convolution_weights(model) == {id(model[0].weight)}


def test_a_run_moves_its_convolutions_at_their_norms_and_resumes_bit_for_bit(tmp_path):
    start = spikeproof.load(tiny.train(tmp_path / "start", epochs=0))
    whole = tiny.train(tmp_path / "whole", muon_rate=0.03)
    taken, trained = convolution_weights(start), spikeproof.load(whole)
    pairs = [(a, b) for a, b in zip(start.parameters(), trained.parameters(), strict=True) if id(a) in taken]
    assert len(pairs) == 3
    for before, after in pairs:
        torch.testing.assert_close(after.norm(), before.norm())
        assert (after - before).norm() > 0.02 * before.norm()
    with tiny.killed_at(5):
        tiny.train(tmp_path / "killed", muon_rate=0.03)
    assert tiny.weights(tiny.train(tmp_path / "killed", muon_rate=0.03)) == tiny.weights(whole)


def test_a_model_without_convolutions_is_refused(tmp_path):
    (tmp_path / "flat.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))\n"
    )
    with pytest.raises(InputError, match="has none to train"):
        spikeproof.train(
            tmp_path / "run", data=tiny.images(), model=f"{tmp_path}/flat.py:build", muon_rate=0.03
        )


@pytest.mark.parametrize("setting", [{"decay": 0.1}, {"proportional": True}])
def test_a_defense_that_takes_the_convolutions_is_named_as_the_cause(setting, tmp_path):
    with pytest.raises(InputError, match="a defense trains them itself"):
        tiny.train(tmp_path, model="convnet", defense="at", at=setting, muon_rate=0.03)
