"""Driving a model that was built with plain PyTorch, a spiking library or hand-made neurons.

`adapter.ForeignAdapter` joins the parts, in this order:

1. `loading` builds the model from the user's factory and weights, and `options` holds their flags.
2. `calling/` finds out how to call it.
3. `probe` finds its spikes with `detection/`, and tests how far a gradient gets.
4. `passes` then runs it: untouched for a score, or through `backward/` for an attack.
5. `copying/` may give the attacks a faster copy of that pass.

`intercept` shows those parts each operation of a pass. `libraries` and `backends` hold what is known about
particular libraries. `swapping` is for a model that the user calls.
`recording` reads off the firing for `spikeproof diagnose`.
"""
