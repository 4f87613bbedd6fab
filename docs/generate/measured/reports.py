"""How often the paired test errs, and how often it finds a real lead."""

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table


def error_rate() -> str:
    record = results.read("reports/error-rate")
    rows = (
        [name, case["samples"], percent(case["errors"]), percent(case["detected"])]
        for name, case in record["cases"].items()
    )
    return paragraphs(
        f"`python -m benchmarks.reports.error_rate` simulates {record['trials']:,} comparisons of equal methods, "
        "and a quarter as many with a lead of about 15 points.",
        table(["Case", "Samples", "False findings, %", "Lead found, %"], rows),
    )
