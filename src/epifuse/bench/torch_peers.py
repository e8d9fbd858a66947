"""Peers from PyTorch: its matmuls of quantized and sparse operands.

Each function takes (M, K) activations and an (N, K) weight in epifuse's formats, and converts them
to the layout that the peer prefers. It returns the call to time, or None for sizes that the peer
refuses.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from epifuse.bench.operands import Call, by_columns, in_multiples
from epifuse.formats.qtensor import QTensor
from epifuse.torch_compat import cusparselt_mm, cusparselt_search, int_mm, scaled_mm


def cublas(a: Tensor, w: QTensor) -> Call:
    """A dense 16-bit matmul with the dequantized weight."""
    return partial(torch.mm, a, w.dequantize().T)


def row_scaled(a: QTensor, w: QTensor, fast: bool = False) -> Call | None:
    """`torch._scaled_mm` in fp8, with a scale for each row of `a` and of `w`."""
    if not in_multiples(a, w, (1, 16, 16)):
        return None
    operands = a.codes, w.codes.T, a.scale, w.scale.view(1, -1)
    return partial(scaled_mm, *operands, out_dtype=a.dtype, use_fast_accum=fast)


def block_scaled(a: QTensor, w: QTensor) -> Call | None:
    """`torch._scaled_mm` in fp8, with a scale for each 1 x 128 of `a` and 128 x 128 of `w`."""
    # cuBLAS reads scales 16 bytes at a time: the activations' along M, and the weight's along K.
    if not in_multiples(a, w, (4, 128, 512)):
        return None
    operands = a.codes, w.codes.T, by_columns(a.scale), w.scale.T
    return partial(scaled_mm, *operands, out_dtype=a.dtype)


def integer(a: QTensor, w: QTensor) -> Call | None:
    """`torch._int_mm`, which stores int32 sums and leaves the scales to its caller."""
    if len(a) <= 16 or not in_multiples(a, w, (8, 16, 16)):
        return None
    return partial(int_mm, a.codes, w.codes.T)


def semi_structured(a: Tensor, w: QTensor, search: bool = False) -> Call | None:
    """PyTorch's 2:4 sparse matmul, which stores the transposed result.

    With `search`, cuSPARSELt first times its kernels, and the fastest is used.
    """
    if not (torch.backends.cusparselt.is_available() and in_multiples(a, w, (8, 16, 16))):
        return None
    sparse = torch.sparse.to_sparse_semi_structured(w.dequantize())
    if not search:
        return lambda: torch.mm(sparse, a.T).T
    packed = cast(Tensor, sparse.packed)
    kernel, split_k, mode, _ = cusparselt_search(packed, a.T, None, None, None, False)
    best = partial(cusparselt_mm, alg_id=kernel, split_k=split_k, split_k_mode=mode)
    return lambda: best(packed, a.T).T
