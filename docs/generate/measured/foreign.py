"""Audits of public models."""

from benchmarks import results
from docs.generate.markdown import codes, paragraphs, table
from docs.generate.measured.about import version

RECORD = "foreign/public-models"


def public_models() -> str:
    rows = (
        [
            row["title"],
            "briefly trained" if row["updates"] else "published",
            f"{row['layers_reached']}/{row['layers_found']}",
            "trusted" if row["trusted"] else f"fails {codes(row['doubts'])}",
        ]
        for row in results.read(RECORD).values()
    )
    return paragraphs(table(["Model", "Weights", "Spiking layers reached", "Verdict"], rows), version(RECORD))
