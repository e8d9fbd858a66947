"""The loss in bf16, with no pass over the logits beyond its three matmuls.

The first matmul stores `E = exp(logits - target's logit)`, which bf16 has the range for, and sums
each row. Once a small kernel has put minus that sum in the target's column, the logits' gradient is
`E` times one factor `c` for each row. So `x` has the gradient `c * (E @ weight)`, and the weight
has `E.T @ (c * x)`. The same kernel rewrites any row that has overflowed.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.api.recorders import recorded
from epifuse.dispatch.autograd.function import for_backward
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.prepared_call import Call
from epifuse.dispatch.run.quantized_copies import empty_operands
from epifuse.loss import epilogues
from epifuse.loss.chunks import Options, empty_gradients, split_tokens
from epifuse.plan.config import Config
from epifuse.routes.async_compile import WarmUpState, foresee
from epifuse.routes.compile_ahead import compile_ahead
from epifuse.routes.loss_rows import (
    VECTOR,
    LossOptions,
    LossTensors,
    Step,
    bind_loss_rows,
    body_of,
    gpu_for,
)
from epifuse.routes.other_lengths import layer_of
from epifuse.runtime.compile_threads import thread_count

Inputs = Sequence[Any]  # x, the weight, the bias, the target and the class weights

_ROW_ALIGNMENT = 64  # so that each row of exponentials starts a cache line


class _Results(NamedTuple):
    """What the matmuls write apart from `LossTensors`. None stands for what is not wanted."""

    grad_x: Tensor | None = None
    grad_weight: Tensor | None = None
    bias_terms: Tensor | None = None  # each chunk's part of the bias's gradient
    logits: Tensor | None = None


class _Matmul(NamedTuple):
    """The arguments of one `ef.matmul`."""

    arguments: tuple[Any, ...]
    outs: tuple[Tensor, ...]


class _PlannedMatmul(NamedTuple):
    """A `_Matmul` that is ready to launch on other tensors with the same layouts."""

    call: Call
    positions: list[int]  # of the call's tensors among the arguments
    scalars: list[Any]

    @classmethod
    def of(cls, matmul: _Matmul, config: Config) -> "_PlannedMatmul":
        out = matmul.outs if len(matmul.outs) > 1 else matmul.outs[0]
        plan = recorded(*matmul.arguments, out=out, config=config)
        identities = [*map(id, matmul.arguments)]
        return cls(plan.call, [identities.index(id(t)) for t in plan.tensors], plan.scalars)

    def run(self, matmul: _Matmul) -> None:
        self.call([matmul.arguments[i] for i in self.positions], self.scalars, matmul.outs)


class _Plan(NamedTuple):
    """The launches of one call, as the call cache holds them."""

    start: Step
    finishes: list[Step]
    matmuls: list[list[_PlannedMatmul]]  # of each chunk


def applies(x: Tensor, weight: Tensor, options: Options) -> bool:
    """Whether this module can compute the loss without waiting for the device."""
    return (
        options.dtype == torch.bfloat16
        and not options.label_smoothing
        and x.numel() > 0
        and len(weight) >= VECTOR
        and (x.is_cpu or gpu_for(x.device, options.config) is not None)
    )


def loss_and_gradients(
    inputs: Inputs, options: Options, wanted: Sequence[bool], incoming: Tensor | None = None
) -> list[Tensor]:
    """Return the loss, each token's logsumexp, and the gradients that `wanted` asks for.

    `incoming` is the gradient of the loss, or None for 1.
    """
    x, weight, bias = inputs[:3]
    chunks = split_tokens(len(x), len(weight), options.chunks)
    gradients = empty_gradients((x, weight, bias), wanted)
    remaining = iter(gradients)
    grad_x, grad_weight, grad_bias = (next(remaining) if flag else None for flag in wanted)
    tensors = _allocate(inputs, incoming, chunks, scales_x=wanted[1])
    bias_terms = None
    if grad_bias is not None:
        bias_terms = tensors.sums.new_empty(len(chunks), tensors.exponentials.shape[1])
    _run(tensors, _Results(grad_x, grad_weight, bias_terms), chunks, options)
    if grad_bias is not None and bias_terms is not None:
        grad_bias.copy_(bias_terms[:, : len(weight)].sum(0))
    return [_reduced(tensors.losses, options), tensors.logsumexp, *gradients]


def loss_and_exponentials(inputs: Inputs, options: Options, returns_logits: bool) -> list[Tensor]:
    """Return the loss, all of `E` with padded rows, `c` as a column, and perhaps the logits.

    The logits need a number of classes that is a multiple of `VECTOR`.
    """
    x, weight = inputs[:2]
    chunks = [slice(0, len(x))]
    tensors = _allocate(inputs, incoming=None, chunks=chunks, scales_x=False)
    logits = [x.new_empty(len(x), len(weight))] if returns_logits else []
    _run(tensors, _Results(logits=logits[0] if logits else None), chunks, options)
    return [_reduced(tensors.losses, options), tensors.exponentials, tensors.factors, *logits]


def padded(classes: int) -> int:
    """Return the length of a row of `E` in memory."""
    return (classes + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT


def _reduced(losses: Tensor, options: Options) -> Tensor:
    return losses if options.reduction == "none" else losses.sum()


def _allocate(
    inputs: Inputs, incoming: Tensor | None, chunks: Sequence[slice], scales_x: bool
) -> LossTensors:
    detached: Inputs = [tensor if tensor is None else tensor.detach() for tensor in inputs]
    x, weight, bias, target, class_weight = detached
    (tokens, width), most_rows = x.shape, max(rows.stop - rows.start for rows in chunks)
    fp32 = partial(torch.empty, dtype=torch.float32, device=x.device)
    bf16 = partial(torch.empty, dtype=torch.bfloat16, device=x.device)
    return LossTensors(
        x.bfloat16(),
        weight.bfloat16(),
        bias,
        target.long(),
        class_weight,
        incoming=None if incoming is None else incoming.float().expand(tokens),
        exponentials=bf16(most_rows, padded(len(weight))),
        shifts=fp32(tokens, 1),
        columns=torch.empty(tokens, 1, dtype=torch.int32, device=x.device),
        divisor=fp32(()),
        sums=fp32(most_rows, 1),
        factors=fp32(most_rows, 1),
        scaled_x=bf16(most_rows, width) if scales_x else None,
        losses=fp32(tokens),
        logsumexp=fp32(tokens, 1),
    )


def _run(tensors: LossTensors, results: _Results, chunks: list[slice], options: Options) -> None:
    matmuls = [
        _matmuls(tensors, results, index, rows, options.softcap)
        for index, rows in enumerate(chunks)
    ]
    plan = call_cache.find_or_prepare(
        ("loss", options, chunks[0].stop),
        [*tensors, *results],
        lambda: _plan(tensors, results, matmuls, chunks, options),
    )
    plan.start(tensors)
    for finish, planned, given in zip(plan.finishes, plan.matmuls, matmuls, strict=True):
        planned[0].run(given[0])
        finish(tensors)
        for gradient, matmul in zip(planned[1:], given[1:], strict=True):
            gradient.run(matmul)


def _matmuls(
    tensors: LossTensors, results: _Results, index: int, rows: slice, softcap: float | None
) -> list[_Matmul]:
    """List a chunk's matmuls: that of the logits, and then those of the gradients."""
    count, classes = rows.stop - rows.start, len(tensors.weight)
    body, weight, bias = body_of(classes), tensors.weight, tensors.bias
    chunk, factors = tensors.exponentials[:count, :classes], tensors.factors[:count]
    per_token = tensors.shifts[rows], tensors.columns[rows]
    per_class = None if bias is None else bias[:body], softcap
    outs: tuple[Tensor, ...] = chunk[:, :body], tensors.sums[:count]
    epilogue: Callable[..., Any] = epilogues.exponentials
    if results.logits is not None:
        epilogue, outs = epilogues.exponentials_and_logits, (*outs, results.logits[rows])
    matmuls = [_Matmul((tensors.x[rows], weight[:body].T, epilogue, *per_token, *per_class), outs)]

    if results.grad_x is not None:
        matmuls.append(_Matmul((chunk, weight, torch.mul, factors), (results.grad_x[rows],)))
    if results.grad_weight is not None and tensors.scaled_x is not None:
        update = (torch.add, results.grad_weight) if index else ()
        operands = chunk.T, tensors.scaled_x[:count]
        matmuls.append(_Matmul((*operands, *update), (results.grad_weight,)))
    if results.bias_terms is not None:
        empty = empty_operands([count], classes, chunk.device)
        out = results.bias_terms[index, :classes]
        matmuls.append(_Matmul((*empty, epilogues.column_sums, chunk, factors), (out,)))
    return matmuls


def _plan(
    tensors: LossTensors,
    results: _Results,
    matmuls: list[list[_Matmul]],
    chunks: list[slice],
    options: Options,
) -> _Plan:
    """Plan every launch before the first one runs, so that their kernels compile side by side."""
    device, backward = tensors.x.device, for_backward(options.config)
    planned: dict[Hashable, _PlannedMatmul] = {}

    def plan(position: int, matmul: _Matmul) -> _PlannedMatmul:
        key = position, matmul.arguments[0].shape, len(matmul.arguments)
        if key not in planned:
            planned[key] = _PlannedMatmul.of(matmul, backward if position else options.config)
            if not WarmUpState.current:  # `ef.warm_up` compiles in a pool of its own
                compile_ahead(planned[key].call.route, device)
        return planned[key]

    calls = [[plan(*item) for item in enumerate(of_chunk)] for of_chunk in matmuls]
    if results.grad_weight is not None and len(chunks) == 1 and thread_count():
        # A longer call has later chunks, which add to the weight's gradient.
        later = _matmuls(tensors, _Results(grad_weight=results.grad_weight), 1, chunks[0], None)
        if layer := layer_of(_PlannedMatmul.of(later[1], backward).call.route):
            foresee(layer, device)
    takes_mean = options.reduction == "mean"
    row_options = LossOptions(options.ignore_index, takes_mean, options.softcap, options.config)
    start, *finishes = bind_loss_rows(tensors, chunks, row_options)
    return _Plan(start, finishes, calls)
