"""PyTorch's own products of narrow operands.

Each takes our (M, K) activations and (N, K) weight, lays them out as it likes best, and returns
the call to time, or None for sizes that it refuses.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from epifuse.bench.products import Call, by_columns, in_multiples
from epifuse.formats.qtensor import QTensor
from epifuse.torch_compat import cusparselt_mm, cusparselt_search, int_mm, scaled_mm


def cublas(a: Tensor, w: QTensor) -> Call:
    return partial(torch.mm, a, w.dequantize().T)


def row_scaled(a: QTensor, w: QTensor, fast: bool = False) -> Call | None:
    if not in_multiples(a, w, (1, 16, 16)):
        return None
    operands = a.codes, w.codes.T, a.scale, w.scale.view(1, -1)
    return partial(scaled_mm, *operands, out_dtype=a.dtype, use_fast_accum=fast)


def block_scaled(a: QTensor, w: QTensor) -> Call | None:
    # cuBLAS reads scales in runs of 16 bytes: the activations' along M, and the weight's along K.
    if not in_multiples(a, w, (4, 128, 512)):
        return None
    operands = a.codes, w.codes.T, by_columns(a.scale), w.scale.T
    return partial(scaled_mm, *operands, out_dtype=a.dtype)


def integer(a: QTensor, w: QTensor) -> Call | None:
    """It stores the sums in int32, and leaves the scales to its caller."""
    if len(a) <= 16 or not in_multiples(a, w, (8, 16, 16)):
        return None
    return partial(int_mm, a.codes, w.codes.T)


def semi_structured(a: Tensor, w: QTensor, search: bool = False) -> Call | None:
    """It stores the transpose. `search` has cuSPARSELt time its kernels, and takes the best."""
    if not (torch.backends.cusparselt.is_available() and in_multiples(a, w, (8, 16, 16))):
        return None
    sparse = torch.sparse.to_sparse_semi_structured(w.dequantize())
    if not search:
        return lambda: torch.mm(sparse, a.T).T
    packed = cast(Tensor, sparse.packed)
    kernel, slices, mode, _ = cusparselt_search(packed, a.T, None, None, None, False)
    best = partial(cusparselt_mm, alg_id=kernel, split_k=slices, split_k_mode=mode)
    return lambda: best(packed, a.T).T
