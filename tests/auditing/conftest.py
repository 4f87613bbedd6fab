import pytest


@pytest.fixture
def no_certificates(monkeypatch):
    """For tests of attacks and checks, which never see a certified sample."""
    monkeypatch.setattr("spikeproof.auditing.cascade.certificates._obstacle", lambda _: "Not in this test.")
