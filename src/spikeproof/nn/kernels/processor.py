"""What this processor and PyTorch's libraries can do. These facts choose a kernel, and a timing never does."""

import functools

import torch


def _has(*instructions: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, instructions))


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether oneDNN multiplies bfloat16 with instructions made for it. Emulating them is slower than float32."""
    native = _has("avx512_bf16", "amx_bf16", "bf16")
    return native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def has_matrix_unit() -> bool:
    """Intel's AMX, with which a bfloat16 product costs less than the transforms that would shorten it."""
    return _has("amx_bf16")


@functools.cache
def mkl_lags() -> bool:
    """MKL, which gets PyTorch's float32 matrix products, reaches under half of oneDNN's rate on AMD with AVX-512."""
    amd, libraries = _has("sse4a"), torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return amd and libraries and torch.backends.cpu.get_cpu_capability() == "AVX512"
