"""What goes on inside a trained network. Each measurement takes a model, and leaves it as it was.

`measure.measure_all` runs them all on a `subset` of the test set, for `spikeproof diagnose`:

- `collinearity`, `layer_collinearity` and `step_views`: how alike the time steps' gradients are (GTC).
  Training logs the first of these after each epoch.
- `curvature`, through `hessians` and `eigenvalues`: the loss's curvature beside the STOD paper's bounds.
- `orthogonality`: STOD's matrices. `randomness`: how far two draws of a randomized model differ.
- `firing` and `operations`: firing rates, arithmetic and energy.
"""
