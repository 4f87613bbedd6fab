"""The Triton kernels without a GPU: interpreted, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from spikeproof.nn import LIF, backend
from spikeproof.nn.kernels import compiling, counts, cpu
from spikeproof.nn.kernels.selfcheck import kernel_agrees
from tests.nn.comparing import assert_blocks_match, assert_neurons_match, assert_rates_match, block, sequence

triton = pytest.importorskip("triton")
from spikeproof.nn.kernels import count_tiles, gpu, tiles  # noqa: E402


def compare_in_interpreter():
    for name in ("fire", "fire_backward", "batch_statistics", "through_statistics"):
        setattr(cpu, name, getattr(gpu, name))
    assert kernel_agrees(torch.device("cpu"))
    assert_neurons_match("cpu")
    assert_blocks_match("cpu")
    counts._on_cpu = count_tiles.launch
    assert_rates_match("cpu")
    assert compiling.compiled.cache_info().misses == 0


def test_interpreted_kernels_match_the_reference():
    # Triton reads this variable on import.
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    code = "from tests.nn.kernels.test_gpu import compare_in_interpreter; compare_in_interpreter()"
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize(
    "kernel",
    [tiles.forward, tiles.backward, tiles.scale_and_shift, tiles.through_statistics],
    ids=lambda k: k.__name__,
)
@pytest.mark.parametrize(
    ("capability", "element", "window", "absent"),
    [
        (80, "fp32", 1, "scale shift jitter centre sums means deviations"),
        (80, "fp16", 4, "membranes"),
        (90, "fp32", 4, "centre sums"),
        (90, "bf16", 1, "means deviations"),
    ],
)
def test_kernels_compile_ahead_of_time(kernel, capability, element, window, absent, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    optional = absent.split() if "WINDOW" in kernel.arg_names else []
    constants = {**dict.fromkeys(optional), "WINDOW": window}
    if element == "fp16":
        # Triton turns an argument of 1 into a constant.
        constants |= dict.fromkeys(["channels", "size", "x_stride", "out_stride", "upstream_stride"], 1)
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    kinds = {
        **dict.fromkeys(["leak", "threshold", "start", "setting", "eps", "share"], "fp32"),
        **dict.fromkeys(
            ["scale", "shift", "jitter", "centre", "sums", "membranes", "means", "deviations"], "*fp32"
        ),
        **dict.fromkeys(["mean", "variance", "weight", "bias", "of_weight"], "*fp32"),
        "batches": "*i64",
        **dict.fromkeys(["x", "upstream", "out"], f"*{element}"),
        **dict.fromkeys(constants, "constexpr"),
    }
    source = triton.compiler.ASTSource(
        kernel, {name: kinds.get(name, "i32") for name in kernel.arg_names}, constants
    )
    built = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), gpu.OPTIONS)
    assert f".target sm_{capability}" in built.asm["ptx"]
    assert built.asm["cubin"].startswith(b"\x7fELF")


def test_a_block_trains_in_six_calls_besides_its_convolution(monkeypatch):
    """Views and empty tensors launch nothing on a GPU."""
    calls, model, x = [], block().train(), sequence()
    upstream = torch.ones(3, 4, 3, 3, 5).movedim(-1, 2)

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            name = operator.overloadpacket.__name__
            if operator.namespace == "spikeproof":
                with self:
                    return getattr(gpu, name)(*arguments)
            if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
                calls.append(name)
            return operator(*arguments, **named or {})

    monkeypatch.setattr(gpu, "_launch", lambda kernel, *_, **__: calls.append(kernel.__name__))
    with Counting():
        torch.autograd.grad(model(x), list(model.parameters()), upstream)
    assert calls[calls.index("convolution") + 1 : calls.index("convolution_backward")] == [
        *("batch_norm_update_stats", "scale_and_shift", "forward"),
        *("backward", "sum", "through_statistics"),
    ]


def without_running_mean(x, weight, bias, running_mean, *rest, real=cpu.batch_statistics):
    return real(x, weight, bias, running_mean.clone(), *rest)


def unavailable(*_):
    raise ImportError("no Triton")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("fire", unavailable),
        ("fire", lambda x, *_: x * 0),
        ("fire_backward", lambda upstream, *_: (upstream, upstream)),
        ("add_affine", lambda *_: None),
        ("batch_statistics", without_running_mean),
    ],
)
def test_faulty_kernel_fails_its_check_with_a_warning(monkeypatch, name, fault):
    monkeypatch.setattr(cpu, name, fault)
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert not kernel_agrees(torch.device("cpu"))


def test_check_works_in_inference_mode():
    with torch.inference_mode():
        assert kernel_agrees(torch.device("cpu"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU to be missing")
def test_device_that_fails_gets_the_reference_and_one_warning(monkeypatch):
    monkeypatch.setattr(backend, "_verdicts", {})
    with pytest.warns(RuntimeWarning) as warned:
        assert backend.kernel_name(LIF(), "cuda") == backend.kernel_name(LIF(), "cuda") == "reference"
    assert len(warned) == 1
