import torch

from spikeproof.nn.encoders import DirectEncoder, FrameEncoder, RateEncoder
from tests.defenses.garments import accuracy_after_training


def test_direct_coding_repeats_the_image_without_a_copy():
    x = torch.rand(2, 3)
    coded = DirectEncoder(5)(x)
    assert torch.equal(coded, torch.stack([x] * 5)) and coded.data_ptr() == x.data_ptr()


def test_frames_become_steps_in_order():
    assert FrameEncoder()(torch.tensor([[1, 2, 3], [4, 5, 6]])).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_rate_coding_fires_independently_at_each_pixels_rate():
    spikes = RateEncoder(20_000)(torch.tensor([[0.0, 0.2, 0.5, 0.5, 1.0]]))[:, 0]
    assert spikes.unique().tolist() == [0, 1] and not spikes[:, 0].any() and spikes[:, 4].all()
    together = [spikes[:, 1], spikes[:, 2] * spikes[:, 3], spikes[1:, 2] * spikes[:-1, 2]]
    rates = torch.stack([series.mean() for series in together])
    torch.testing.assert_close(rates, torch.tensor([0.2, 0.25, 0.25]), atol=0.01, rtol=0)


def test_rate_coding_has_the_gradient_of_the_expected_count():
    x = torch.rand(2, 3, requires_grad=True)
    RateEncoder(7)(x).sum().backward()
    assert (x.grad == 7).all()


def test_rate_coding_draws_afresh_and_repeats_under_its_seed():
    x, encoder = torch.full((4, 50), 0.5), RateEncoder(3, seed=1)
    first, second = encoder(x), encoder(x)
    assert not torch.equal(first, second) and torch.equal(first, RateEncoder(3, seed=1)(x))


def test_a_rate_coded_network_learns_real_images(tmp_path):
    assert accuracy_after_training(tmp_path, encoder="rate", steps=8) > 0.3
