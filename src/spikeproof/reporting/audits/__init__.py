"""The report on one or several audits. Start at `page.write_report`.

`entries` finds the audits, and `verdicts` says in sentences what they found. `comparison` and `integers` set
audits side by side. `details` shows one audit, with the help of `classes`, `curves` and `examples`.
"""
