"""Carrying out a schedule on a batch of any size."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spikeproof.adapters.foreign.copying import sweeps
from spikeproof.adapters.foreign.copying.computation import CopyNode, Kind
from spikeproof.adapters.foreign.copying.scheduling import Buffer, LayerCall, Place, Schedule, Sweep
from spikeproof.adapters.foreign.copying.sweeps import BLOCK, REGISTERS, SCALARS
from spikeproof.adapters.foreign.copying.tracing import TracedPass
from spikeproof.nn.adaptive import assg_scale
from spikeproof.nn.faster import FasterForms, is_coarse
from spikeproof.nn.gradients import ARCTAN, ASSG, GradientRun
from spikeproof.nn.kernels.compiling import launch
from spikeproof.nn.kernels.cpu import CHUNK

ROWS = 1  # The buffer with the constants that differ from neuron to neuron.
Memory = dict[Buffer, Tensor]


class _Code(NamedTuple):
    """A sweep for `sweeps.interpret`, whose buffers from number 2 on are `buffers`."""

    instructions: np.ndarray
    width: int
    registers: int
    buffers: list[Buffer]


class Copy:
    """`copy(x, run)` gives the traced outputs. `run` gives the spikes' slopes, if the trace left them open."""

    def __init__(self, trace: TracedPass) -> None:
        self._x, self._outputs = trace.x.shape, trace.outputs.shape
        self.output_steps, schedule = len(trace.outputs.nodes), Schedule(trace)
        self._ends = schedule.x, schedule.outputs, schedule.upstream, schedule.gradient
        phases = schedule.forward, schedule.slopes, schedule.backward
        assembler = _Assembler(schedule.homes, [stage for phase in phases for stage in phase])
        self.forward, self.slopes, self.backward = (list(map(assembler.assembled, each)) for each in phases)
        self._constants = assembler.constants()
        self._forms = {coarse: FasterForms(coarse) for coarse in (False, True)}
        last_use = {}
        for stage in (*self.forward, *self.slopes, *self.backward):
            used = stage.buffers if isinstance(stage, _Code) else _buffers_of(stage)
            last_use.update(dict.fromkeys(used, id(stage)))
        self._spent = defaultdict[int, list[Buffer]](list)
        for buffer in last_use.keys() - {schedule.outputs.buffer, schedule.gradient.buffer}:
            self._spent[last_use[buffer]].append(buffer)

    def __call__(self, x: Tensor, run: GradientRun | None) -> Tensor:
        return _Pass.apply(x, self, run, torch.is_grad_enabled() and x.requires_grad)

    def outputs(self, x: Tensor, run: GradientRun | None, with_slopes: bool) -> tuple[Tensor, Memory]:
        """The outputs, and what the backward pass needs."""
        memory = _holding(self._ends[0], x)
        with self._forms[False].allowed():
            self._run(self.forward + self.slopes if with_slopes else self.forward, memory, run)
        return _at(memory, self._ends[1]).view(self._outputs).clone(), memory

    def gradient(self, upstream: Tensor, kept: Memory, coarse: bool) -> Tensor:
        memory = kept | _holding(self._ends[2], upstream)
        with self._forms[coarse].allowed():
            self._run(self.backward, memory, None)
        return _at(memory, self._ends[3]).view(self._x)

    def _run(self, stages: list[_Code | LayerCall], memory: Memory, run: GradientRun | None) -> None:
        samples = next(iter(memory.values())).shape[1]
        for stage in stages:
            if isinstance(stage, _Code):
                self._sweep(stage, memory, samples)
            elif stage.layer.is_slope:
                assert run is not None
                memory[stage.results[0]] = _slopes(run, stage.results[0], _at(memory, stage.operands[0]))
            else:
                results = stage.layer.function(
                    *(_at(memory, place).flatten(0, 1) for place in stage.operands)
                )
                for buffer, result in zip(stage.results, results, strict=True):
                    memory[buffer] = result.float().contiguous().view(buffer.steps, samples, buffer.width)
            for buffer in self._spent.get(id(stage), ()):
                del memory[buffer]

    def _sweep(self, code: _Code, memory: Memory, samples: int) -> None:
        for buffer in code.buffers:
            if buffer not in memory:
                memory[buffer] = torch.empty(buffer.steps, samples, buffer.width, dtype=torch.float32)
        tensors = (*self._constants, *map(memory.__getitem__, code.buffers))
        addresses = (ctypes.c_int64 * len(tensors))(*map(Tensor.data_ptr, tensors))
        length = len(code.instructions)
        fields = code.instructions.ctypes.data, length, code.registers, ctypes.addressof(addresses)
        _launch(sweeps.interpret, sweeps.SWEEP, samples, code.width, length, *fields)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, copy: Copy, run: GradientRun | None, with_slopes: bool) -> Tensor:
        outputs, ctx.memory = copy.outputs(x, run, with_slopes)
        ctx.copy, ctx.coarse = copy, is_coarse()
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.copy.gradient(upstream, ctx.memory, ctx.coarse), None, None, None


class _Assembler:
    """Turns sweeps into instructions. A node gets memory only if something beyond its own sweep needs it."""

    def __init__(self, homes: dict[CopyNode, Place], stages: list[Sweep | LayerCall]) -> None:
        self._homes, self._shared = homes, set[CopyNode]()
        self._offsets: dict[Any, int] = {}
        self._constants: tuple[list[np.ndarray], ...] = ([], [])
        self._sizes = [0, 0]
        for sweep in (stage for stage in stages if not isinstance(stage, LayerCall)):
            self._shared |= {parent for node in sweep for parent in node.parents} - set(sweep)

    def constants(self) -> list[Tensor]:
        return [
            torch.from_numpy(np.concatenate([*rows, np.zeros(1, np.float32)])) for rows in self._constants
        ]

    def assembled(self, sweep: Sweep | LayerCall) -> _Code | LayerCall:
        if isinstance(sweep, LayerCall):
            return sweep
        kept = [node for node in sweep if node in self._shared and node not in self._homes]
        buffer = Buffer(len(kept), sweep[0].width)
        self._homes.update({node: Place(buffer, step) for step, node in enumerate(kept)})
        numbers, registers = dict[Buffer, int](), dict[CopyNode, int]()
        instructions = np.array(list(self._instructions(sweep, numbers, registers)), np.int64)
        return _Code(instructions, buffer.width, max(registers.values(), default=0) + 1, list(numbers))

    def _instructions(
        self, sweep: Sweep, numbers: dict[Buffer, int], registers: dict[CopyNode, int]
    ) -> Iterator:
        def operand(node: CopyNode, start: int = 0) -> tuple[int, int, int, int]:
            if node in registers:
                return REGISTERS, 0, registers[node] * BLOCK, 0
            if node.kind == Kind.CONSTANT:
                return self._constant(node.detail)
            buffer, step, _, first = self._homes[node]
            return (
                numbers.setdefault(buffer, len(numbers) + 2),
                step * buffer.width,
                first + start,
                buffer.width,
            )

        last_user = {parent: node for node in sweep for parent in node.parents}
        free, used = list[int](), 0
        for node in sweep:
            if node not in self._homes:
                registers[node], used = (free.pop(), used) if free else (used, used + 1)
            a = operand(node.parents[0], node.detail if isinstance(node.detail, int) else 0)
            yield node.kind, *operand(node), *a, *operand(node.parents[-1])
            # Only now, since a loop whose result overlaps an operand is not vectorized.
            free += {
                registers[each] for each in node.parents if each in registers and last_user[each] is node
            }

    def _constant(self, value: Any) -> tuple[int, int, int, int]:
        buffer = ROWS if isinstance(value, bytes) else SCALARS
        if value not in self._offsets:
            row = np.frombuffer(value, np.float32) if buffer == ROWS else np.full(BLOCK, value, np.float32)
            self._offsets[value] = self._sizes[buffer]
            self._sizes[buffer] += len(row)
            self._constants[buffer].append(row)
        return buffer, 0, self._offsets[value], 0


def _slopes(run: GradientRun, key: Buffer, distances: Tensor) -> Tensor:
    """distances: [T, N, neurons]. The two rules that audits use most have a kernel."""
    rule, setting = run.gradient.rule, run.gradient.setting or 1.0
    if rule not in (ARCTAN, ASSG):
        return run.slope(key, distances, sample_axis=1).contiguous()
    slopes, fields = torch.empty_like(distances), (0, 0, False, setting)
    if rule is ASSG:
        known = run.statistics(key, distances, sample_axis=1)
        fields = known.mean.data_ptr(), known.deviation.data_ptr(), run.updating, assg_scale(setting)
    rows, addresses = distances.shape[:2].numel(), (distances.data_ptr(), slopes.data_ptr())
    _launch(sweeps.slopes, sweeps.SLOPES, rows, distances.shape[2], 10, *addresses, *fields)
    return slopes


def _launch(kernel: Callable, job_type: np.dtype, rows: int, width: int, work: int, *fields: Any) -> None:
    """`work` is about the number of operations on each element."""
    named = dict(zip((job_type.names or ())[1:], (rows, width, *fields), strict=False))
    launch(kernel, job_type, named, torch.get_num_threads() if rows * width * work > 16 * CHUNK else 1)


def _buffers_of(call: LayerCall) -> list[Buffer]:
    return [*(place.buffer for place in call.operands), *call.results]


def _holding(place: Place, tensor: Tensor) -> Memory:
    return {place.buffer: tensor.detach().float().contiguous().view(place.steps, -1, place.buffer.width)}


def _at(memory: Memory, place: Place) -> Tensor:
    tensor = memory[place.buffer]
    return tensor if place.steps == len(tensor) else tensor[place.step : place.step + place.steps]
