"""The two compiled kernels of a copy. They are the same for every model, so numba compiles them only once.

Threads take blocks of neurons from a shared counter. A block goes through all of a sweep's instructions, and so
through all time steps, while it is in the cache. Every operation rounds as it does in PyTorch.
"""

import math
from typing import Any

import numpy as np

from spikeproof.nn.adaptive import DEVIATIONS, FLOOR, UPDATE_RATE
from spikeproof.nn.kernels.memory import array_at, take_ticket
from spikeproof.nn.kernels.sweeps import inlined

BLOCK = 512
# An operand is (buffer, elements before it for each sample of the batch, further elements, width of a row).
# Two buffers are special: registers are a thread's own, and scalars are repeated to fill a block.
REGISTERS, SCALARS, OPERAND = -1, 0, 4
INSTRUCTION = 1 + 3 * OPERAND  # A `Kind`, the result, and two operands.
_SHARED = ("next_chunk", "samples", "width")
SWEEP = np.dtype(
    [(name, np.int64) for name in (*_SHARED, "code", "length", "registers", "buffers")]
    + [("element", np.float32)]
)
SLOPES = np.dtype(
    [(name, np.int64) for name in (*_SHARED, "distances", "slopes", "means", "deviations", "updating")]
    + [("element", np.float32)]  # The sharpness, or under ASSG its scale.
)


@inlined
def _operand(job: Any, at: int, block: tuple) -> Any:
    code, buffers = array_at(job.width, job.code), array_at(job.width, job.buffers)
    registers, sample, first = block
    address = registers if code[at] == REGISTERS else buffers[code[at]]
    offset = code[at + 1] * job.samples + code[at + 2] + sample * code[at + 3] + first * (code[at] > SCALARS)
    return array_at(job.element, address + 4 * offset)


def interpret(job: Any) -> None:
    """Run a sweep's instructions, whose numbers are those of `Kind`."""
    code = array_at(job.width, job.code)
    registers, blocks = np.empty(job.registers * BLOCK + 16, np.float32), -(-job.width // BLOCK)
    aligned = (np.int64(registers.ctypes.data) + 63) // 64 * 64
    ticket = take_ticket(job.next_chunk)
    while ticket < job.samples * blocks:
        sample, first = ticket // blocks, ticket % blocks * BLOCK
        count = min(BLOCK, job.width - first)
        block = aligned, sample, first
        for at in range(0, job.length * INSTRUCTION, INSTRUCTION):
            kind, out = code[at], _operand(job, at + 1, block)
            a, b = _operand(job, at + 1 + OPERAND, block), _operand(job, at + 1 + 2 * OPERAND, block)
            if kind == 0:
                for i in range(count):
                    out[i] = a[i] + b[i]
            elif kind == 1:
                for i in range(count):
                    out[i] = a[i] - b[i]
            elif kind == 2:
                for i in range(count):
                    out[i] = a[i] * b[i]
            elif kind == 3:
                for i in range(count):
                    out[i] = a[i] / b[i]
            elif kind == 4:
                for i in range(count):
                    out[i] = a[i] > b[i]
            elif kind == 5:
                for i in range(count):
                    out[i] = a[i] >= b[i]
            else:
                for i in range(count):
                    out[i] = a[i]
        ticket = take_ticket(job.next_chunk)
    registers[0] = 0  # Numba frees an array after its last use by name.


def slopes(job: Any) -> None:
    """The arctan's slope in one pass over `samples` rows. With `means`, its sharpness is ASSG's."""
    rate, deviations, floor = np.float32(UPDATE_RATE), np.float32(DEVIATIONS), np.float32(FLOOR)
    half, one, quarter_turn = np.float32(0.5), np.float32(1), np.float32(math.pi / 2)
    setting, width = job.element, job.width
    row = take_ticket(job.next_chunk)
    while row < job.samples:
        at = 4 * row * width
        distance, out = array_at(setting, job.distances + at), array_at(setting, job.slopes + at)
        mean, deviation = array_at(setting, job.means + at), array_at(setting, job.deviations + at)
        if job.updating:
            for i in range(width):
                size = abs(distance[i])
                mean[i] = moved = mean[i] + rate * (size - mean[i])
                deviation[i] += rate * (abs(size - moved) - deviation[i])
        if job.means:
            for i in range(width):
                out[i] = setting / (mean[i] + deviations * deviation[i] + floor)
        else:
            for i in range(width):
                out[i] = setting
        for i in range(width):
            angle = quarter_turn * out[i] * distance[i]
            out[i] = half * out[i] / (one + angle * angle)
        row = take_ticket(job.next_chunk)
