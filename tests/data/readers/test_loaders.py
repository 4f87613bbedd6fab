"""A loader gives the audit what it gives its user's own loop."""

from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import spikeproof
from spikeproof import InputError
from spikeproof.data.readers import loaders
from spikeproof.data.sources import load

X, Y = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0)) / 2, torch.arange(6) % 2
DATA = TensorDataset(X, Y)


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


class Endless(DataLoader):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class Stream(IterableDataset):
    def __init__(self, label):
        self.label = label

    def __iter__(self):
        return ((X[n % 6], self.label(n)) for n in count())


def by_batch(items):
    x, y = default_collate(items)
    return x / x.max(), y


def samples(loader):
    test = load(loader, purpose="test").test
    return test.take(slice(None)), test.labels


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (Doubling(DATA, 4), 2 * X),
        (Doubling(DATA, None), 2 * X),
        (Endless(DATA, 4), X),
        (DataLoader(DATA, None, collate_fn=lambda item: (2 * item[0], item[1])), 2 * X),
        (DataLoader(DATA, 3, collate_fn=by_batch), torch.cat([part / part.max() for part in X.split(3)])),
        (DataLoader(DATA, 2, collate_fn=list), X),
        (DataLoader(DATA, 2, collate_fn=lambda items: tuple(map(list, zip(*items, strict=True)))), X),
        (
            DataLoader(
                DATA, 4, collate_fn=lambda items: dict(zip("xy", default_collate(items), strict=True))
            ),
            X,
        ),
        (DataLoader(DATA, None, sampler=BatchSampler(SequentialSampler(DATA), 4, False)), X),
        (DataLoader(DATA, 4, sampler=RandomSampler(DATA, True, 10**12)), X),
        (DataLoader(DATA, 4, sampler=WeightedRandomSampler([1] * 6, 600)), X),
        (Subset(DATA, [*range(6)] * 3), X),
        (DataLoader(ConcatDataset([DATA, Subset(DATA, [1, 2])]), 4), X),
        (Doubling(DATA, 4, sampler=[*range(6)] * 100), 2 * X),
    ],
)
def test_each_sample_comes_once_and_as_the_loop_would_get_it(loader, expected):
    x, y = samples(loader)
    assert torch.equal(x, expected) and torch.equal(y, Y)


def test_a_batch_that_could_be_read_in_two_ways_is_refused():
    with pytest.raises(InputError, match="another batch size"):
        samples(Doubling(DATA, 3))


def padded(items):
    frames, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(list(frames)), torch.tensor(labels)


class Summing(nn.Linear):
    def forward(self, frames):  # [T, N, 2, 3, 3]
        return super().forward(frames.flatten(2)).mean(0)


@pytest.mark.parametrize("bias", [False, True])
def test_batches_of_differing_lengths_are_filled_up_only_where_that_changes_no_answer(bias):
    torch.manual_seed(0)
    model = Summing(18, 3, bias=bias)
    recordings = [torch.poisson(torch.full((3 + number, 2, 3, 3), 0.3)) for number in range(12)]
    loader = DataLoader([(x, int(model(x[:, None]).argmax())) for x in recordings], 4, collate_fn=padded)
    if bias:
        with pytest.raises(InputError, match="from 6 to 14 steps"):
            spikeproof.audit(model, loader, eps=0.1, layout="TN", attacks="fgsm")
    else:
        assert spikeproof.audit(model, loader, eps=0.1, layout="TN", attacks="fgsm").clean.accuracy == 1


def test_an_endless_stream_gives_the_samples_that_are_wanted_or_a_refusal(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    with pytest.warns(UserWarning, match="chance"):
        result = spikeproof.audit(
            model, DataLoader(Stream(lambda n: n // 6 % 2), 4), samples=20, attacks="fgsm"
        )
    assert result.record.samples == 20
    monkeypatch.setattr(loaders, "MOST_STREAMED", 300)
    with pytest.raises(InputError, match="has not ended after 300"):
        spikeproof.audit(model, Stream(lambda n: n // 60), samples=2)
