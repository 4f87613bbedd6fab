"""Certificates: proofs that no allowed input changes a sample's class.

An interval that holds every allowed input is pushed through the model's graph. A sample is certified if its
class leads every other at the worst end of the last interval.

- `proof` is the entry, and gives a bool per sample. `checking` compares its graph with the untouched model.
- `inputs` turns a threat into the first `Interval` (`interval`), and `sparse` spends an l0 budget.
- `margins` runs the graph with the rule for each layer from `rules`. `neurons` has the arguments for spikes,
  and `head` those for the last layers.
- `arithmetic` says how far float32 rounding can move a sum, and which settings of PyTorch keep to that.
- `training` gives the bounds fast and differentiable, with the neurons of `firing`. `steady` lets one step stand
  in for all, `sharpening` makes that come true, and `rescaling` brings the currents to where they have a gradient.
  Both change the parameters that `sources` finds. `proportional` keeps the bounds narrow.
"""
