"""The audit's checks of its own result. One that fails, and is not resolved, makes the audit untrusted.

Before any attack, `state` looks for state, `batches` for samples that affect each other, and `predictions` for
signs of other classes or another scale than the model's.
`convergence` asks whether the attacks had gradients and enough steps, and `masking` looks for the five signs
of gradients that mislead. `fallback` answers a failure with attacks that need no backward pass.
"""
