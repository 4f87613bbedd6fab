"""The report on one or several audits. Start at `page.write_report`.

`finding` finds the `entries`, `methods` groups them into seeds, and `verdicts` says in sentences what they found.
`comparison`, `figure` and `integers` set them side by side. `details` shows one audit, with the help of `classes`,
`curves` and `examples`.
"""
