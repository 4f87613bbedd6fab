"""A narrow layer's three products by themselves, on blocks in a thread's cache, as its kernel takes them."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.speed.steps import Step
from spikeproof.nn.kernels.compiling import launch
from spikeproof.nn.kernels.lanes import HAS_BFLOAT
from spikeproof.nn.kernels.memory import take_ticket
from spikeproof.nn.kernels.panels import LINE_BYTES, multiply
from spikeproof.nn.kernels.winograd import launching
from spikeproof.nn.kernels.winograd.blocks import POSITIONS

_FIELDS = ("out", "a", "b", "rows", "columns", "depth", "adding", "blocks", "next_thread", "next_block")
_JOB = np.dtype([(name, np.int64) for name in _FIELDS])


@functools.cache
def _sweep(size: int) -> Callable:
    def sweep(job) -> None:
        depth, room = job.depth * size // 4, 4 * job.rows * job.columns + LINE_BYTES
        own = job.out + take_ticket(job.next_thread) * POSITIONS * room
        while take_ticket(job.next_block) < job.blocks:
            for place in range(POSITIONS):
                out = own + place * room, 4 * job.columns, LINE_BYTES
                a = job.a + place * 4 * job.rows * depth, 4 * depth, 4
                b = job.b + place * 4 * job.columns * depth, LINE_BYTES, LINE_BYTES * depth
                multiply(size, out, a, b, (job.rows, job.columns, depth), job.adding > 0)

    sweep.__name__ = f"products{size}"
    return sweep


def block_products(tiles: int, inputs: int, outputs: int, dtype: torch.dtype) -> Step:
    block, threads, jobs = launching._block(inputs, outputs), torch.get_num_threads(), []
    dtype = dtype if HAS_BFLOAT else torch.float32
    for rows, columns, depth, adding in (
        (block, outputs, inputs, False),
        (block, inputs, outputs, False),
        (outputs, inputs, block, True),
    ):
        a, b = (torch.randn(POSITIONS, side, depth).to(dtype) for side in (rows, columns))
        out = torch.zeros(threads, POSITIONS, rows * columns + LINE_BYTES)
        jobs.append(
            dict(zip(_FIELDS, (out, a, b, rows, columns, depth, adding, tiles // block), strict=False))
        )
    return lambda: [launch(_sweep(dtype.itemsize), _JOB, job, threads) for job in jobs]
