"""Writes the generated parts of the manual: the reference from the code, and the figures from results/.

A page asks for a part by naming a function of this package, with any words that it takes:

    <!-- generated: measured.studies.study stod-table1 small -->
    <!-- end -->

`make docs` puts the function's Markdown between the two marks, and a test fails while any part is stale.
`python -m docs.generate PAGE...` fills only those pages.
"""
