"""Peers from other packages: `sgl-deep-gemm` 0.1.4 and `humming-kernels` 0.1.21.post1.

These functions follow the convention of `torch_peers.py`, and also return None if their package is
not installed. Both packages compile a kernel at the first call.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from epifuse.bench.operands import Call, by_columns, in_multiples
from epifuse.formats.qtensor import QTensor

_HUMMING_FORMATS = {
    "int4": {"dtype": "uint4"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}
_SIGN_BITS = 0x88  # the sign bits of the two 4-bit codes in a byte


def _row_scales(x: QTensor) -> Tensor:
    """Return a scale for each 1 x 128 of `x`, by columns, or DeepGEMM would transpose them."""
    block_rows = x.block[0] if x.block else len(x)
    return by_columns(x.scale.repeat_interleave(block_rows, 0)[: len(x)])


def deep_gemm(a: QTensor, w: QTensor) -> Call | None:
    """DeepGEMM's e4m3 matmul, with a scale for each 128 x 128 of `w`."""
    usable = a.dtype == torch.bfloat16 and in_multiples(a, w, (4, 128, 128))
    if not (usable and find_spec("deep_gemm")):
        return None
    from deep_gemm import fp8_gemm_nt, set_pdl

    set_pdl(True)  # a launch may then overlap the end of the one before it
    operands = (a.codes, _row_scales(a)), (w.codes, w.scale)
    out = torch.empty(len(a), len(w), dtype=a.dtype, device=a.device)

    def call() -> Tensor:
        fp8_gemm_nt(*operands, out, compiled_dims="nk")
        return out

    return call


def deep_gemm_grouped(a: QTensor, w: QTensor) -> Callable[[], Tensor] | None:
    """DeepGEMM's grouped e4m3 matmul, for a (G, N, K) weight and groups of equal size."""
    groups, n, k = w.shape
    usable = a.dtype == torch.bfloat16 and not any(size % 128 for size in (len(a) // groups, n, k))
    if not (usable and find_spec("deep_gemm")):
        return None
    from deep_gemm import m_grouped_fp8_gemm_nt_contiguous, set_pdl

    set_pdl(True)
    operands = (a.codes, _row_scales(a)), (w.codes, w.scale)
    out = torch.empty(len(a), n, dtype=a.dtype, device=a.device)
    labels = torch.arange(len(a), dtype=torch.int32, device=a.device) // (len(a) // groups)

    def call() -> Tensor:
        m_grouped_fp8_gemm_nt_contiguous(*operands, out, labels, compiled_dims="nk")
        return out

    return call


def deep_gemm_adding(a: QTensor, b: QTensor, groups: int = 0) -> Callable[[], Tensor] | None:
    """DeepGEMM's weight gradient, which adds `a @ b.T` to fp32 totals that start as zeros.

    It takes a scale for each 1 x 128 of both operands. Any `groups` divide K equally.
    """
    if not (in_multiples(a, b, (128, 128, 128 * max(groups, 1))) and find_spec("deep_gemm")):
        return None
    from deep_gemm import fp8_gemm_nt, k_grouped_fp8_gemm_nt_contiguous, set_pdl

    set_pdl(True)
    total = torch.zeros(*([groups] if groups else []), len(a), len(b), device=a.device)
    if groups:
        # Each group's codes are a contiguous matrix of their own.
        operands = [
            (x.codes.unflatten(1, (groups, -1)).transpose(0, 1).flatten(), _row_scales(x))
            for x in (a, b)
        ]
        depths = [a.shape[1] // groups] * groups
        on_device = torch.tensor(depths, dtype=torch.int32, device=a.device)
        add = partial(k_grouped_fp8_gemm_nt_contiguous, *operands, total, depths, on_device)
    else:
        add = partial(fp8_gemm_nt, *((x.codes, _row_scales(x)) for x in (a, b)), total)

    def call() -> Tensor:
        add(c=total, recipe=(1, 1, 128), compiled_dims="mn")
        return total

    return call


def humming(a: Tensor, w: QTensor, pdl: bool = False) -> Call | None:
    """Humming's weight-only matmul, for MXFP4 or for int4, whose scales it rounds to `a`'s dtype.

    With `pdl` (programmatic dependent launch), consecutive launches overlap, as epifuse's do. On
    Hopper, Humming leaves that off by default.
    """
    if not (in_multiples(a, w, (1, 256, 256)) and find_spec("humming")):
        return None
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    n, k = w.shape
    weight_config = {**_HUMMING_FORMATS[w.format], "group_size": k // w.scale.shape[1]}
    with a.device:
        layer = HummingLayer(n, k, weight_config, torch_dtype=a.dtype)
    # Humming's integer codes count up from -8, whereas epifuse's are in two's complement.
    codes = w.codes ^ _SIGN_BITS if w.format == "int4" else w.codes
    scale = w.scale.to(a.dtype) if w.format == "int4" else w.scale.view(layer.weight_scale.dtype)
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scale})
    layer.transform()
    # Name the kernel that Humming would choose. Otherwise it compiles the kernels for every M.
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(a))
    return partial(layer, a, tuning_config={**tuning, "use_pdl": pdl})
