import pytest
import torch

from spikeproof.data.augment import augment
from spikeproof.data.sampling import balanced_indices, holdout

LABELS = torch.tensor([0] * 50 + [1] * 30 + [3] * 3 + [4])


def test_a_balanced_choice_is_as_even_as_the_classes_allow():
    chosen = balanced_indices(LABELS, 24, seed=1)
    assert LABELS[chosen].bincount().tolist() == [10, 10, 0, 3, 1]
    assert set(balanced_indices(LABELS, 9, seed=1).tolist()) < set(chosen.tolist())
    assert not torch.equal(chosen, balanced_indices(LABELS, 24, seed=2))
    assert balanced_indices(LABELS, 999, seed=1).tolist() == list(range(84))


def test_a_holdout_is_stratified_and_leaves_each_class_a_training_sample():
    kept, held = holdout(LABELS, 0.1, seed=0)
    assert LABELS[held].bincount(minlength=5).tolist() == [5, 3, 0, 1, 0]
    assert sorted([*kept.tolist(), *held.tolist()]) == list(range(84))
    assert len(holdout(LABELS, 0, seed=0)[1]) == 0


def seeded():
    return torch.Generator().manual_seed(0)


def test_a_crop_reaches_every_shift_and_no_other():
    x = torch.zeros(300, 1, 7, 9)
    x[:, 0, 3, 4] = 1
    places = augment(x, seeded(), crop=1).nonzero()[:, 2:]
    assert set(map(tuple, places.tolist())) == {(row, column) for row in (2, 3, 4) for column in (3, 4, 5)}


def test_a_flip_mirrors_about_half():
    x = torch.tensor([0.0, 1.0]).expand(400, 1, 1, 2)
    flipped = augment(x, seeded(), flip=True)
    assert flipped.sum((1, 2, 3)).unique().tolist() == [1]
    assert flipped[..., 0].mean() == pytest.approx(0.5, abs=0.08)


def test_cutout_removes_a_square_that_the_border_may_cut():
    removed = (1 - augment(torch.ones(500, 1, 8, 8), seeded(), cutout=3)).sum((1, 2, 3))
    assert removed.unique().tolist() == [4, 6, 9]


def test_all_frames_of_a_sample_get_the_same_change():
    images = torch.rand(16, 2, 8, 8, generator=seeded())
    change = {"crop": 2, "flip": True, "cutout": 3}
    frames = augment(images[:, None].expand(-1, 3, -1, -1, -1), seeded(), **change)
    assert torch.equal(frames, augment(images, seeded(), **change)[:, None].expand_as(frames))


def test_a_warp_moves_all_frames_of_a_sample_alike_and_keeps_counts_whole():
    x = torch.zeros(64, 3, 1, 21, 21)
    x[..., 9:12, 17:20] = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1, 1)
    warped = augment(x, torch.Generator().manual_seed(0), warp=0.2)
    assert warped.unique().tolist() == [0, 1, 2, 3] and warped[:, 2].equal(3 * warped[:, 0])
    # A square 8 pixels from the centre turns by up to 0.2 radians, and bending moves it by about a third of a pixel.
    rows = (warped[:, 0, 0].sum(2) * torch.arange(21)).sum(1) / warped[:, 0].sum((1, 2, 3))
    assert 1 < (rows - 10).abs().max() < 3.5
