"""The steps before and after the matmul that stores a cross-entropy's exponentials.

They are generated kernels on a GPU, and PyTorch code elsewhere. The first finds each token's target
logit, which the matmul subtracts. The second gives each token's loss, and completes its row of
exponentials, so that the row times a factor is the gradient of the token's logits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.arch import Gpu
from epifuse.codegen.kernel_source import KernelSource
from epifuse.codegen.standalone.loss_rows import WARPS, generate_loss_rows
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import Layout, ceil_div
from epifuse.routes.moe_rows import compiled_gpu
from epifuse.runtime.arguments import Slot
from epifuse.runtime.compile_threads import thread_count

VECTOR = 8  # the bf16 elements in 16 bytes, which is also what TMA stores at once
_LARGE_SUM = 2.0**48  # `kernels/standalone/loss_rows.cuh` explains this


class LossTensors(NamedTuple):
    """The inputs of the two steps, and then their buffers, which `LossBuffers` describes."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    incoming: Tensor | None  # the gradient of each token's loss
    exponentials: Tensor  # of one chunk
    shifts: Tensor
    columns: Tensor
    divisor: Tensor
    sums: Tensor
    factors: Tensor
    scaled_x: Tensor | None
    losses: Tensor  # each token's part of the reduced loss
    logsumexp: Tensor


class LossOptions(NamedTuple):
    """What the two steps need to know apart from their tensors."""

    ignore_index: int
    takes_mean: bool
    softcap: float | None
    config: Config


Step = Callable[[LossTensors], None]


def body_of(classes: int) -> int:
    """Return how many classes the matmul computes. The second step computes the rest."""
    return classes - classes % VECTOR


def gpu_for(device: torch.device, config: Config) -> Gpu | None:
    """Return the GPU that runs the steps as kernels, or None if PyTorch runs them."""
    return None if config.route == "reference" else compiled_gpu(device)


def bind_loss_rows(
    tensors: LossTensors, chunks: Sequence[slice], options: LossOptions
) -> list[Step]:
    """Return the first step, and then each chunk's second step, for tensors with these layouts."""
    if gpu := gpu_for(tensors.x.device, options.config):
        return _kernels(tensors, chunks, options, gpu)
    return [partial(_start, options), *(partial(_finish, options, rows) for rows in chunks)]


def _kernels(
    tensors: LossTensors, chunks: Sequence[slice], options: LossOptions, gpu: Gpu
) -> list[Step]:
    from epifuse.runtime.compile_queue import QUEUE  # cuda-bindings is absent where CUDA is
    from epifuse.runtime.launch import Launch

    (tokens, width), classes = tensors.x.shape, len(tensors.weight)
    has_vectors = width % VECTOR == 0 and all(
        Layout.of(matrix).aligned and matrix.stride(1) == 1 and matrix.stride(0) % VECTOR == 0
        for matrix in (tensors.x, tensors.weight)
    )
    dtypes = [torch.float32 if t is None else t.dtype for t in (tensors.bias, tensors.class_weight)]
    start, finish = (
        generate_loss_rows(step, VECTOR if has_vectors else 1, *dtypes, gpu)
        for step in ("start", "finish")
    )
    if thread_count():
        QUEUE.start_now([start, finish])

    arguments: dict[str, Any] = {"softcap": options.softcap or 0.0}
    for position, (name, tensor) in enumerate(zip(tensors._fields, tensors, strict=True)):
        strides = () if tensor is None else tensor.stride()
        arguments |= {name: Slot(position), f"{name}_strides": (*strides, 0, 0)[:2]}
    flags = options.ignore_index, options.takes_mean, options.config.checked is not False

    def step(source: KernelSource, ctas: int, first_token: int) -> Step:
        extents = tokens, classes, body_of(classes), width, first_token, *flags
        launch = Launch(source, tensors.x.device.index, ctas, 0, arguments | {"extents": extents})
        return lambda given: launch.run([0 if t is None else t.data_ptr() for t in given])

    return [
        step(start, 1 + ceil_div(tokens, WARPS), first_token=0),
        *(step(finish, rows.stop - rows.start, rows.start) for rows in chunks),
    ]


def _weights(tensors: LossTensors, target: Tensor, options: LossOptions) -> Tensor:
    """Return the weight of each token's loss, which is NaN if its target is not a class."""
    clamped = target.clamp(0, len(tensors.weight) - 1)
    weights = (
        torch.ones_like(target) if tensors.class_weight is None else tensors.class_weight[clamped]
    )
    weights = weights.float().masked_fill(clamped != target, torch.nan)
    return weights.masked_fill(target == options.ignore_index, 0)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * (logits * (1 / cap)).tanh()


def _slope(capped: Tensor, cap: float | None) -> Tensor | int:
    return 1 if cap is None else (1 - (capped * (1 / cap)).square()).relu()


def _logits(tensors: LossTensors, x: Tensor, classes: slice, cap: float | None) -> Tensor:
    logits = x.float() @ tensors.weight[classes].float().T
    return _capped(logits if tensors.bias is None else logits + tensors.bias[classes], cap)


def _start(options: LossOptions, tensors: LossTensors) -> None:
    target, ignored = tensors.target, tensors.target == options.ignore_index
    clamped = target.clamp(0, len(tensors.weight) - 1)
    logits = (tensors.x.float() * tensors.weight[clamped]).sum(1)
    logits = _capped(
        logits if tensors.bias is None else logits + tensors.bias[clamped], options.softcap
    )
    logits.masked_fill_((clamped != target) | logits.isposinf(), torch.nan)
    tensors.shifts[:, 0] = logits.masked_fill(ignored, torch.inf)
    tensors.columns[:, 0] = target.masked_fill((clamped != target) | ignored, -1)
    tensors.divisor.fill_(_weights(tensors, target, options).sum() if options.takes_mean else 1)


def _finish(options: LossOptions, rows: slice, tensors: LossTensors) -> None:
    count, classes, cap = rows.stop - rows.start, len(tensors.weight), options.softcap
    x, shifts, columns = tensors.x[rows], tensors.shifts[rows], tensors.columns[rows]
    stored, target = tensors.exponentials[:count, :classes], tensors.target[rows, None]
    is_target = torch.arange(classes, device=x.device) == columns

    tail = slice(body_of(classes), classes)
    logits = _logits(tensors, x, tail, cap)
    exponentials = (logits - shifts).exp().masked_fill(is_target[:, tail], 0)
    stored[:, tail] = exponentials * _slope(logits, cap)
    others = tensors.sums[:count] + exponentials.sum(1, keepdim=True)
    totals, losses, logsumexp = 1 + others, others.log1p(), shifts + others.log1p()

    large = (~(others <= _LARGE_SUM) & ~shifts.isnan() & (columns >= 0))[:, 0]
    logits = _logits(tensors, x[large], slice(None), cap).where(~is_target[large], shifts[large])
    peaks = logits.amax(1, keepdim=True)
    exponentials = (logits - peaks).exp()
    totals[large] = exponentials.sum(1, keepdim=True)
    others[large] = exponentials.masked_fill(is_target[large], 0).sum(1, keepdim=True)
    stored[large] = (exponentials * _slope(logits, cap)).to(stored.dtype)
    losses[large] = peaks - shifts[large] + totals[large].log()
    logsumexp[large] = peaks + totals[large].log()

    weights, ignored = _weights(tensors, target, options), target == options.ignore_index
    factors = (weights / tensors.divisor).masked_fill(tensors.divisor == 0, 0)
    if tensors.incoming is not None:
        factors *= tensors.incoming[rows, None]
    entries = -others * _slope(shifts, cap)
    rounded = entries.to(stored.dtype)
    factors *= (entries / rounded).where(entries < -(2.0**-100), 1) / totals
    stored.copy_(rounded.where(is_target, stored))
    tensors.factors[:count] = factors.masked_fill_(ignored, 0)
    tensors.losses[rows] = ((losses * weights).masked_fill(ignored, 0) / tensors.divisor)[:, 0]
    tensors.logsumexp[rows] = logsumexp
    if tensors.scaled_x is not None:
        tensors.scaled_x[:count] = x * factors
