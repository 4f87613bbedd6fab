import pytest


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """The manual's examples write into the working directory."""
    monkeypatch.chdir(tmp_path)
