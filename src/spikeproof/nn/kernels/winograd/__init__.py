"""A padded 3×3 convolution on the CPU, with a quarter of its multiplications.

`forms` has the mathematics, and says which shapes gain. `convolution` joins it to autograd. Through `launching`
it calls the numba code: `sweeps` transforms tiles and weights, and `blocks` is a whole narrow layer.
"""
