"""The rule for each PyTorch function that a walk understands.

A rule takes the function's own arguments, with a `View` in place of each tensor that depends on the input.
An argument that it does not name is refused.
"""

from spikeproof.graph.tracing.calls import modules, moves  # noqa: F401 (they add their rules)
from spikeproof.graph.tracing.calls.sums import per_sample
from spikeproof.graph.tracing.calls.table import BORROWING_LAYOUT, LIKE, QUERIES, RULES, unknown_function

__all__ = ["BORROWING_LAYOUT", "LIKE", "QUERIES", "RULES", "per_sample", "unknown_function"]
