"""The loss as PyTorch operators, which eager calls and traced graphs both use.

For a "mean" or "sum" loss, the forward operator computes the gradients *early*, while it has the
logits, and the backward pass only scales them. Otherwise a second operator recomputes the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args.config_json import config_from_text
from epifuse.dispatch.autograd.function import readable
from epifuse.dispatch.interop.dispatch_modes import Matmul, register_matmuls
from epifuse.loss import exponentials
from epifuse.loss.chunks import CHUNKS, Head, Options, elementwise, empty_gradients
from epifuse.plan.config import Config
from epifuse.routes.compile_ahead import Ahead
from epifuse.routes.reference import without_autocast
from epifuse.torch_compat import backward_keeps_graph

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight"
_OPTIONS = (
    "SymInt ignore_index, str reduction, float label_smoothing, float? softcap, ScalarType dtype, "
    "str config"
)
_INPUT_COUNT, _SHARED_COUNT = 5, 11  # the inputs, and those and the options
_DIFFERENTIABLE = 3  # x, the weight and the bias


def _parsed(arguments: Sequence[Any], chunks: int = CHUNKS) -> tuple[Sequence[Any], Options]:
    """Return the inputs and the options, from the arguments that the two operators share."""
    *options, config = arguments[_INPUT_COUNT:_SHARED_COUNT]
    Ahead.runs_a_model = True  # the matmuls see only detached tensors, and cannot tell
    return arguments[:_INPUT_COUNT], Options._make([*options, config_from_text(config), chunks])


def check_targets(target: Tensor, count: int, ignore_index: int) -> None:
    """On the CPU, raise IndexError for a target that is out of range. A GPU asserts instead."""
    if not target.is_cpu:
        return
    wrong = target[((target < 0) | (target >= count)) & (target != ignore_index)]
    if len(wrong):
        raise IndexError(
            f"`target` holds {wrong[0].item()}, but there are {count:,} classes. Each target must "
            f"be from 0 to {count - 1:,}, or be `ignore_index`, which is {ignore_index}."
        )


@torch.library.custom_op(
    "epifuse::linear_cross_entropy",
    mutates_args=(),
    schema=f"({_INPUTS}, {_OPTIONS}, bool[] early, int chunks={CHUNKS}) -> Tensor[]",
)
def forward(*arguments: Any) -> list[Tensor]:
    """Return the loss, each token's logsumexp, and the gradients that `early` asks for."""
    early, *chunks = arguments[_SHARED_COUNT:]
    inputs, options = _parsed(arguments, *chunks)
    x, weight, bias, target, class_weight = inputs
    check_targets(target, len(weight), options.ignore_index)
    with without_autocast(x.device):
        if any(early) and exponentials.applies(x, weight, options):
            return exponentials.loss_and_gradients(inputs, options, early)
        head = Head(x, weight, bias, target, class_weight, options)
        summary, gradients = (
            head.summary_and_gradients(early) if any(early) else (head.summary(), [])
        )
        return [head.loss(summary), summary[0], *gradients]


@forward.register_fake
def _forward_results(*arguments: Any) -> list[Tensor]:
    x, weight, bias, _, _, _, reduction, *_, early = arguments[: _SHARED_COUNT + 1]
    shapes = x.shape[:1] if reduction == "none" else (), (x.shape[0], 1)
    return [
        *(x.new_empty(shape, dtype=torch.float32) for shape in shapes),
        *empty_gradients((x, weight, bias), early),
    ]


@torch.library.custom_op(
    "epifuse::linear_cross_entropy_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_OPTIONS}, Tensor logsumexp, Tensor incoming, bool[] wanted) -> Tensor[]",
)
def recompute(*arguments: Any) -> list[Tensor]:
    """Return the gradients that `wanted` asks for, given the gradient of the loss."""
    (inputs, options), (logsumexp, incoming, wanted) = _parsed(arguments), arguments[-3:]
    x, weight, bias, target, class_weight = inputs
    with without_autocast(x.device):
        if exponentials.applies(x, weight, options):
            return exponentials.loss_and_gradients(inputs, options, wanted, incoming)[2:]
        head = Head(x, weight, bias, target, class_weight, options)
        return head.gradients(logsumexp, incoming, wanted)


@recompute.register_fake
def _recomputed_results(*arguments: Any) -> list[Tensor]:
    return empty_gradients(arguments[:_DIFFERENTIABLE], arguments[-1])


def layer_matmuls(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool] = ()
) -> list[Matmul]:
    """List the logits' matmul, and one as large for each operand whose gradient is `wanted`."""
    logits = Matmul(x, weight, x.shape[0], x.shape[1], weight.shape[0], adds=bias is not None)
    return [logits, *(logits._replace(is_gradient=True) for flag in wanted[:2] if flag)]


def _matmuls(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Matmul]:
    wanted = next(flags for flags in rest if isinstance(flags, list | tuple))
    return layer_matmuls(x, weight, bias, wanted)


register_matmuls(torch.ops.epifuse.linear_cross_entropy.default, _matmuls)
register_matmuls(torch.ops.epifuse.linear_cross_entropy_backward.default, _matmuls)


def note_wanted(ctx: Any, inputs: Sequence[Any]) -> None:
    """Note in `ctx` which of `x`, the weight and the bias need a gradient, and in which dtypes."""
    tensors = inputs[:_DIFFERENTIABLE]
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    ctx.dtypes = [
        tensor.dtype for tensor, wanted in zip(tensors, ctx.wanted, strict=True) if wanted
    ]


def input_gradients(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Return a gradient or None for each argument, given the gradients that `ctx.wanted` lists."""
    results = (gradient.to(dtype) for gradient, dtype in zip(gradients, ctx.dtypes, strict=True))
    others = (None,) * (len(ctx.needs_input_grad) - _DIFFERENTIABLE)
    return *(next(results) if wanted else None for wanted in ctx.wanted), *others


def refuse_create_graph(function: str, unfused: str) -> None:
    """Raise if the backward pass of `function` is being recorded, and suggest `unfused`."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{function} has no second derivative, so it cannot run under create_graph=True. "
            f"Use {unfused} there."
        )


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    """Save the early gradients if they are the ones wanted, or else what `recompute` needs."""
    tensors, (*ctx.options, early, _) = inputs[:_INPUT_COUNT], inputs[_INPUT_COUNT:]
    note_wanted(ctx, tensors)
    ctx.is_early = list(early) == ctx.wanted
    _, logsumexp, *gradients = output
    ctx.mark_non_differentiable(logsumexp, *gradients)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(gradients if ctx.is_early else (*tensors, logsumexp)))


def _backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_dynamo_compiling():  # under compiled autograd
        return torch.compiler.disable(_backward)(ctx, grad_outputs)  # type: ignore[no-any-return]
    refuse_create_graph("ef.linear_cross_entropy", "F.cross_entropy(F.linear(x, weight), target)")
    grad_loss, saved = readable(grad_outputs[0]), ctx.saved_tensors
    if grad_loss is None:
        return (None,) * len(ctx.needs_input_grad)
    if ctx.is_early:
        config = config_from_text(ctx.options[-1])
        gradients = [_scaled(gradient, grad_loss, config) for gradient in saved]
    else:
        gradients = recompute(*saved[:-1], *ctx.options, saved[-1], grad_loss, ctx.wanted)
    return input_gradients(ctx, gradients)


def _scaled(gradient: Tensor, factor: Tensor, config: Config) -> Tensor:
    """Return `gradient * factor`.

    Unless the graph is retained, this works in place, since a weight's gradient can take gigabytes.
    """
    if type(gradient) is not Tensor:  # under tracing, the compiler plans the memory
        return gradient.float() * factor
    keeps_graph = backward_keeps_graph()
    out = torch.empty_like(gradient) if keeps_graph else gradient
    # `mul_` would first round the factor to the gradient's dtype.
    matrix, out_matrix = torch.atleast_2d(gradient, out)
    elementwise(_product, matrix, factor, out=out_matrix, config=config)
    return out


def _product(_: Tensor, gradient: Tensor, factor: Tensor) -> Tensor:
    return gradient * factor


forward.register_autograd(_backward, setup_context=_save)
