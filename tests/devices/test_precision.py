"""However the caller asked for TF32 or bfloat16, an audit computes in float32, and the choice comes back."""

import pytest
import torch

from spikeproof.devices import repeatable_convolutions

backends = torch.backends
EVERY = [
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.cuda.matmul,
    backends.mkldnn.conv,
    backends.mkldnn.matmul,
]


def precisions():
    return [backend.fp32_precision for backend in EVERY]


@pytest.mark.parametrize(
    ("owner", "precision"),
    [
        (backends, "tf32"),
        (backends.cudnn, "tf32"),
        (backends.cudnn.conv, "tf32"),
        (backends.mkldnn.conv, "bf16"),
    ],
    ids=["all", "cudnn", "convolutions", "onednn"],
)
def test_no_switch_reaches_a_product(owner, precision):
    at_first, before = precisions(), owner.fp32_precision
    owner.fp32_precision = precision
    try:
        chosen = precisions()
        with repeatable_convolutions(full_precision=True):
            assert set(precisions()) == {"ieee"}
        assert precisions() == chosen
    finally:
        owner.fp32_precision = before
    assert precisions()[2:] == at_first[2:]
