"""The stress test: accuracy against the strength of the conditions in `spikeproof.conditions`.

- `api` opens the model, and `plan` reads which conditions and requirements the user asks for.
- `chips` finds how faults reach this model. `measure` runs the sweeps, and `result` saves them.
"""
