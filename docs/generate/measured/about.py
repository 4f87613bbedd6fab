"""Which version of spikeproof a table describes."""

from benchmarks import results


def version(*records: str) -> str:
    return f"Measured with version {' and '.join(sorted(set(map(results.version, records))))}."
