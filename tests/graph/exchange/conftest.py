import pytest

from spikeproof.nn.backend import reference_kernels


@pytest.fixture(autouse=True)
def _no_kernels():
    """These networks are too small to repay compiling one."""
    with reference_kernels():
        yield
