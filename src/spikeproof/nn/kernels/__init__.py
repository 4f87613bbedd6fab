"""The fused code behind the neurons. Each kernel is tested against the step in `nn/step.py`.

A call goes from `planning` (what to compute) through `fused` (autograd) and `operators` (dispatch by
device) to `cpu`, which runs the numba code of `sweeps`, or to `gpu`, which runs the Triton code of `tiles`.
`affine` is batch norm as they take it.
`selfcheck` tries a GPU's kernel before its first use. `counts`, `count_sweeps` and `count_tiles` are the
neuron of the bounds, for training with `ibp`. `compiling` and `threads` run numba's code, which builds on `lanes`
and `memory`.

The layers between the neurons have faster forms on a CPU: `winograd`, `direct` and `dense`. `processor` says
which library should get their products, `panels` takes those that none does well, and `packing` keeps rearranged
weights. On a GPU, an attack's convolutions have `tensor_cores`.
"""
