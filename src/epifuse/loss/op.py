"""The loss as PyTorch operators, which eager calls and traced graphs both use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args.config_json import config_from_text
from epifuse.dispatch.autograd.function import readable
from epifuse.dispatch.interop.dispatch_modes import Matmul, register_matmuls
from epifuse.loss.chunks import Head, Options, elementwise, empty_gradients
from epifuse.plan.config import Config
from epifuse.routes.reference import without_autocast
from epifuse.torch_compat import backward_keeps_graph

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight"
_OPTIONS = (
    "SymInt ignore_index, str reduction, float label_smoothing, float? softcap, ScalarType dtype, "
    "str config"
)
_INPUT_COUNT = 5
_DIFFERENTIABLE = 3  # x, the weight and the bias


def _head(*arguments: Any) -> Head:
    x, weight, bias, target, class_weight, *options, config = arguments
    parsed = Options._make([*options, config_from_text(config)])
    return Head(x, weight, bias, target, class_weight, parsed)


def _check_targets(target: Tensor, count: int, ignore_index: int) -> None:
    wrong = target[((target < 0) | (target >= count)) & (target != ignore_index)]
    if len(wrong):
        raise IndexError(
            f"`target` holds {wrong[0].item()}, but there are {count:,} classes. Each target must "
            f"be from 0 to {count - 1:,}, or be `ignore_index`, which is {ignore_index}."
        )


@torch.library.custom_op(
    "epifuse::linear_cross_entropy",
    mutates_args=(),
    schema=f"({_INPUTS}, {_OPTIONS}, bool[] early) -> Tensor[]",
)
def forward(*arguments: Any) -> list[Tensor]:
    """The loss, each token's logsumexp, and the gradients that `early` asks for."""
    x, weight, _, target, _, ignore_index, *_, early = arguments
    if target.is_cpu:
        _check_targets(target, len(weight), ignore_index)
    with without_autocast(x.device):
        head = _head(*arguments[:-1])
        summary, gradients = (
            head.summary_and_gradients(early) if any(early) else (head.summary(), [])
        )
        return [head.loss(summary), summary[0], *gradients]


@forward.register_fake
def _forward_results(*arguments: Any) -> list[Tensor]:
    x, weight, bias, _, _, _, reduction, *_, early = arguments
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
    """The gradients that `wanted` asks for, given that of the loss."""
    with without_autocast(arguments[0].device):
        return _head(*arguments[:-3]).gradients(*arguments[-3:])


@recompute.register_fake
def _recomputed_results(*arguments: Any) -> list[Tensor]:
    return empty_gradients(arguments[:_DIFFERENTIABLE], arguments[-1])


def _matmuls(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Matmul]:
    """Of either operator: the logits, and one of the same size for each operand's gradient."""
    of_x, of_weight, _ = rest[-1]
    logits = Matmul(x, weight, x.shape[0], x.shape[1], weight.shape[0], adds=bias is not None)
    return [logits, *(logits._replace(is_gradient=True) for flag in (of_x, of_weight) if flag)]


register_matmuls(torch.ops.epifuse.linear_cross_entropy.default, _matmuls)
register_matmuls(torch.ops.epifuse.linear_cross_entropy_backward.default, _matmuls)


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, (*ctx.options, early) = inputs[:_INPUT_COUNT], inputs[_INPUT_COUNT:]
    ctx.wanted = [own is not None and own.requires_grad for own in tensors[:_DIFFERENTIABLE]]
    ctx.dtypes = [own.dtype for own, wanted in zip(tensors, ctx.wanted, strict=False) if wanted]
    ctx.is_early = list(early) == ctx.wanted
    _, logsumexp, *gradients = output
    ctx.mark_non_differentiable(logsumexp, *gradients)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(gradients if ctx.is_early else (*tensors, logsumexp)))


def _backward(ctx: Any, incoming: list[Tensor]) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_dynamo_compiling():  # under compiled autograd
        return torch.compiler.disable(_backward)(ctx, incoming)  # type: ignore[no-any-return]
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "ef.linear_cross_entropy has no second derivative, so it cannot run under "
            "create_graph=True. Use F.cross_entropy(F.linear(x, weight), target) there."
        )
    of_loss, saved = readable(incoming[0]), ctx.saved_tensors
    if of_loss is None:
        return (None,) * len(ctx.needs_input_grad)
    if ctx.is_early:
        config = config_from_text(ctx.options[-1])
        gradients = [_scaled(own, of_loss, config) for own in saved]
    else:
        gradients = recompute(*saved[:-1], *ctx.options, saved[-1], of_loss, ctx.wanted)
    results = (own.to(dtype) for own, dtype in zip(gradients, ctx.dtypes, strict=True))
    others = (None,) * (len(ctx.needs_input_grad) - _DIFFERENTIABLE)
    return *(next(results) if wanted else None for wanted in ctx.wanted), *others


def _scaled(gradient: Tensor, factor: Tensor, config: Config) -> Tensor:
    """In place if this is its last use, since a weight's gradient can take gigabytes."""
    if type(gradient) is not Tensor:  # it is being traced, and the compiler plans the memory
        return gradient.float() * factor
    again = backward_keeps_graph()
    out = torch.empty_like(gradient) if again else gradient
    # `mul_` would first round the factor to the gradient's dtype.
    matrix, out_matrix = torch.atleast_2d(gradient, out)
    elementwise(_product, matrix, factor, out=out_matrix, config=config)
    return out


def _product(_: Tensor, gradient: Tensor, factor: Tensor) -> Tensor:
    return gradient * factor


forward.register_autograd(_backward, setup_context=_save)
