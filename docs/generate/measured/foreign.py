"""Audits of public models."""

from benchmarks import results
from docs.generate.markdown import codes, paragraphs, table
from docs.generate.measured.about import version

RECORD = "foreign/public-models"


def public_models() -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for row in results.read(RECORD).values():
        weights = "briefly trained" if row["updates"] else "published"
        verdict = "trusted" if row["trusted"] else f"fails {codes(row['doubts'])}"
        layers = f"{row['layers_reached']}/{row['layers_found']}"
        groups.setdefault((weights, verdict), []).append(f"{row['title']} ({layers})")
    rows = (["; ".join(models), *group] for group, models in groups.items())
    return paragraphs(table(["Models (spiking layers reached)", "Weights", "Verdict"], rows), version(RECORD))
