"""Certificates: proofs that no allowed input changes a sample's class.

An interval that holds every allowed input is pushed through the model's graph (`models.graph`). A sample is
certified if its class leads every other at the worst end of the last interval.

- `proof` is the entry. It checks that the model and its arithmetic are covered, and gives a bool per sample.
- `inputs` turns a threat into the first `Interval` (`interval`), and `sparse` spends an l0 budget.
- `margins` runs the graph with the rule for each layer from `rules`. `neurons` has the two arguments for
  spikes: cumulative counts where nothing leaks, and membrane intervals otherwise.
- `integer` has the rules for integer networks, whose sums are exact and whose membranes saturate.
- `arithmetic` says how far float32 rounding can move a sum, and which settings of PyTorch keep to that.
- `training` gives the same bounds, fast and differentiable, to the defense `ibp`, and `proportional` keeps them
  narrow there.
"""
