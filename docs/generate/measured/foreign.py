"""Audits of models from other libraries."""

from benchmarks import results
from docs.generate.markdown import percent, table

HAND_MADE = {"function": "An `autograd.Function` of one's own", "idiom": "The detach idiom"}


def same_weights() -> str:
    rows = (
        [
            HAND_MADE.get(row["model"], row["model"]),
            f"{row['layers_swapped']} of {row['layers_found']}",
            *(percent(row[key]) for key in ("clean", "pgd7", "audited")),
        ]
        for row in results.read("foreign/same-weights")["models"]
    )
    return table(["Neurons", "Layers reached", "Clean", "PGD-7", "Audited"], rows)
