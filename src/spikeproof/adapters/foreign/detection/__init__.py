"""Finding the spikes of a user's model by watching it run.

A *step* is any activation that is flat almost everywhere, so that its true gradient is zero. The audit must reach
every step, or withhold its trust. Nothing here goes by the names in the user's code.

1. `survey` watches one pass. `lineage` follows what each tensor was made from, which tells a spike from a mask,
   and `tape` records each call.
2. Binary spikes are recognized as they happen: comparisons, `autograd.Function`s whose threshold `thresholds` finds
   by bisection, the spelling of `detach_idiom`, and the steps that the user has `named`.
3. Afterwards `flats` cuts the code around every nonlinear call out of the tape, and `staircases` runs it on other
   values. That finds spikes of many values, silent ones, and flat code that cannot be swapped.
4. `layers` joins the surveys of two batch sizes into a `SpikeMap`, which is all that `backward` needs.

`time_loop` uses the same surveys to refuse neurons that are not driven through time as they expect.
"""
