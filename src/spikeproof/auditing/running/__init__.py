"""Carrying out one attack on many samples. Nothing here decides which attack that is.

The `runner` cuts the samples into pieces and shares them among the ranks. A `worker` does one piece, and
judges the proposed inputs by `scoring`. Their results go into the `worst_case`, and into the journal of
`resume`, from which a killed audit goes on. `pace` ends the attacks when the time is up. On a GPU,
`captured` replays the attacks' passes.
"""
