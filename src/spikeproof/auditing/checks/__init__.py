"""The audit's checks of its own result. One that fails, and is not resolved, makes the audit untrusted.

`convergence` asks whether the attacks had gradients and enough steps, and `masking` looks for the five signs
of gradients that mislead. `fallback` answers a failure with attacks that need no backward pass.
"""
