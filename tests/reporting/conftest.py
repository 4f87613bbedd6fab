import pytest

from spikeproof.reporting.audits.page import write_report


@pytest.fixture
def report(tmp_path):
    def written(*folders, suffix=".md", **options):
        write_report(folders, tmp_path / f"out{suffix}", **options)
        return (tmp_path / f"out{suffix}").read_text(encoding="utf-8")

    return written
