"""Gather and sum rows by index. These route tokens to experts, and are each other's adjoints.

No function here has a gradient or waits for the device, and none reads or writes out of bounds,
whatever the indices hold. Sums are in fp32 and in a fixed order. The matrices are bf16, fp16 or
fp32, and the indices are int32 or int64.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args import checks
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.launch_replay import Launcher, launched
from epifuse.dispatch.run.matmul_op import LIBRARY, is_traced
from epifuse.formats.numerics.dtypes import INDEX_DTYPES
from epifuse.plan.problem.layout import Layout, dense_strides
from epifuse.plan.standalone.moe_rows import Work
from epifuse.routes.moe_rows import bind_rows

ROW_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

LIBRARY.define(
    "rows(str work, Tensor[] tensors, SymInt out_rows, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def taken_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with zeros where the index is out of range."""
    return _run(Work.LISTED, [x, index], index.shape[0], x.dtype)


def summed_rows(
    y: Tensor, slots: Tensor, weights: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`out[t] = sum(weights[t, j] * y[slots[t, j]])`, over the slots that are in range."""
    tensors = [y, slots] if weights is None else [y, slots, weights]
    return _run(Work.LISTED, tensors, slots.shape[0], dtype or y.dtype)


def combined_rows(y: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """`summed_rows`, but a slot that is neither a row nor -1 raises, or trips an assertion."""
    tensors = [y, slots] if weights is None else [y, slots, weights]
    return _run(Work.COMBINED, tensors, slots.shape[0], y.dtype)


def summed_segments(y: Tensor, ends: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`out[g] = y[ends[g - 1] : ends[g]].sum(0)`, with the ends clamped to the rows."""
    return _run(Work.SEGMENTS, [y, ends], ends.shape[0], dtype or y.dtype)


def summed_by_index(
    y: Tensor,
    index: Tensor,
    count: int,
    dtype: torch.dtype | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """The adjoint of `taken_rows`, or of `summed_rows` if `index` is (T, k). It sorts `index`."""
    tensors = [y, index] if weights is None else [y, index, weights]
    return _run(Work.INDEXED, tensors, count, dtype or y.dtype)


def dotted_rows(y: Tensor, slots: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`out[t, j] = y[slots[t, j]] @ x[t]`, or zero where the slot is out of range."""
    return _run(Work.DOTS, [y, slots, x], slots.shape[0], dtype)


def _run(work: Work, tensors: list[Tensor], out_rows: int, dtype: torch.dtype) -> Tensor:
    """Launch directly, or through the `epifuse::rows` operator if a tracer is active."""
    if not (torch.compiler.is_dynamo_compiling() or is_traced(tensors)):
        return launch_rows(work.value, tensors, out_rows, dtype)
    detached = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
    result: Tensor = torch.ops.epifuse.rows(work.value, detached, out_rows, dtype)
    return result


def launch_rows(work: str, tensors: list[Tensor], out_rows: int, dtype: torch.dtype) -> Tensor:
    """The operator's implementation."""
    key = work, out_rows, dtype, tensors[0].shape
    launcher = call_cache.find_or_prepare(
        key, tensors, lambda: _prepared(work, tensors, out_rows, dtype)
    )
    result: Tensor = launched(launcher, tensors, ())[0]
    return result


def _prepared(work: str, tensors: list[Tensor], out_rows: int, dtype: torch.dtype) -> Launcher:
    _check(Work(work), tensors, dtype)
    shape = _shape(work, tensors, out_rows)
    checks.check_extents([*shape, *tensors[0].shape, tensors[1].numel()])
    out = Layout(dtype, shape, dense_strides(shape))
    run = bind_rows(Work(work), [*map(Layout.of, tensors)], out, tensors[0].device)
    return lambda tensors, _scalars, _outs: [run(*tensors)]


def _check(work: Work, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Check what the kernels rely on. Public calls have already checked with better messages."""
    y, index, *factors = tensors
    fits = y.dim() == 2 and index.dim() in {Work.SEGMENTS: (1,), Work.DOTS: (2,)}.get(work, (1, 2))
    fits = fits and (work is not Work.INDEXED or len(index) == len(y))
    fits = fits and all(
        factor.shape == ((len(index), y.shape[1]) if work is Work.DOTS else index.shape)
        for factor in factors
    )
    fits &= {dtype, y.dtype, *(factor.dtype for factor in factors)} <= {*ROW_DTYPES}
    if (
        not fits
        or index.dtype not in INDEX_DTYPES
        or any(tensor.device != y.device for tensor in tensors)
    ):
        described = ", ".join(
            f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}" for tensor in tensors
        )
        raise ValueError(
            f"{work.value} cannot make {dtype} from {described}. It takes a bfloat16, float16 or "
            "float32 matrix, and int32 or int64 indices that fit it, on one device."
        )
    for tensor in tensors:
        checks.check_memory(tensor)


def _shape(work: str, tensors: Sequence[Tensor], out_rows: int) -> tuple[Any, ...]:
    return out_rows, tensors[1 if work == Work.DOTS.value else 0].shape[1]


LIBRARY.impl("rows", launch_rows, "CompositeExplicitAutograd")


@torch.library.register_fake("epifuse::rows", lib=LIBRARY)
def _result(work: str, tensors: list[Tensor], out_rows: int, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty(_shape(work, tensors, out_rows), dtype=dtype)
