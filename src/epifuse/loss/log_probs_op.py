"""The log-probabilities as PyTorch operators, which eager calls and traced graphs both use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args.config_json import config_from_text
from epifuse.dispatch.autograd.function import readable
from epifuse.dispatch.interop.dispatch_modes import register_matmuls
from epifuse.loss import op
from epifuse.loss.chunks import Options, empty_gradients
from epifuse.loss.epilogues import Extras, Softmax
from epifuse.loss.log_probs import LogProbs, spread
from epifuse.routes.compile_ahead import Ahead
from epifuse.routes.reference import without_autocast

_SHARED = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, float temperature, "
    "float logit_scale, float? softcap, ScalarType dtype, str config"
)
_INPUT_COUNT, _SHARED_COUNT = 4, 10  # the inputs, and those and the options
_SOFTMAX = "Tensor peak, Tensor log_total, Tensor log_prob, Tensor? entropy"
_INCOMING = "Tensor? of_log_prob, Tensor? of_entropy, Tensor? of_logsumexp"


def _layer(arguments: Sequence[Any]) -> LogProbs:
    """Return the layer that the arguments of either operator describe."""
    ignore_index, temperature, scale, softcap, dtype, config = arguments[_INPUT_COUNT:_SHARED_COUNT]
    Ahead.runs_a_model = True  # the matmuls see only detached tensors, and cannot tell
    # Capping `scale * z` at `softcap` is capping `z` at `softcap / scale`, and then scaling it.
    softcap = None if softcap is None else softcap / scale
    options = Options(ignore_index, "none", 0, softcap, dtype, config_from_text(config))
    return LogProbs(arguments[:_INPUT_COUNT], options, scale / temperature)


@torch.library.custom_op(
    "epifuse::token_log_probs", mutates_args=(), schema=f"({_SHARED}, bool[] extras) -> Tensor[]"
)
def forward(*arguments: Any) -> list[Tensor]:
    """Return the log-probabilities, the `Extras` that are asked for, and what `backward` reads.

    Each is a column, with a row for each token.
    """
    x, weight, _, target, ignore_index, *_, flags = arguments
    op.check_targets(target, len(weight), ignore_index)
    with without_autocast(x.device):
        layer, extras = _layer(arguments), Extras(*flags)
        softmax = layer.softmax(extras)
        saved = [field for field in softmax._replace(argmax=None) if field is not None]
        return [*layer.results(softmax, extras), *saved]


@forward.register_fake
def _forward_results(x: Tensor, *arguments: Any) -> list[Tensor]:
    extras = Extras(*arguments[-1])
    results = [torch.float32] * (1 + extras.entropy + extras.logsumexp)
    if extras.argmax:
        results.append(torch.int64)
    saved = [torch.float32] * (3 + extras.entropy)
    return [x.new_empty(x.shape[0], 1, dtype=dtype) for dtype in (*results, *saved)]


@torch.library.custom_op(
    "epifuse::token_log_probs_backward",
    mutates_args=(),
    schema=f"({_SHARED}, {_SOFTMAX}, {_INCOMING}, bool[] wanted) -> Tensor[]",
)
def backward(*arguments: Any) -> list[Tensor]:
    """Return the gradients that `wanted` asks for, given those of the results."""
    peak, log_total, log_prob, entropy, *incoming, wanted = arguments[_SHARED_COUNT:]
    softmax = Softmax(peak, log_total, log_prob, entropy, argmax=None)
    with without_autocast(peak.device):
        return _layer(arguments).gradients(softmax, incoming, wanted)


@backward.register_fake
def _backward_results(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    return empty_gradients((x, weight, bias), rest[-1])


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, (*ctx.options, flags) = inputs[:_INPUT_COUNT], inputs[_INPUT_COUNT:]
    op.note_wanted(ctx, tensors)
    extras = Extras(*flags)
    ctx.has_gradient = [True, extras.entropy, extras.logsumexp]
    ctx.mark_non_differentiable(*output[sum(ctx.has_gradient) :])
    ctx.set_materialize_grads(False)
    saved = spread(output[1 + sum(extras) :], [True, True, True, extras.entropy])
    ctx.save_for_backward(*tensors, *saved)


def _backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_dynamo_compiling():  # under compiled autograd
        return torch.compiler.disable(_backward)(ctx, grad_outputs)  # type: ignore[no-any-return]
    op.refuse_create_graph("ef.token_log_probs", "F.linear(x, weight).log_softmax(-1)")
    incoming = [readable(gradient) for gradient in spread(grad_outputs, ctx.has_gradient)]
    if all(gradient is None for gradient in incoming):
        return (None,) * len(ctx.needs_input_grad)
    saved = ctx.saved_tensors
    inputs, softmax = saved[:_INPUT_COUNT], saved[_INPUT_COUNT:]
    return op.input_gradients(ctx, backward(*inputs, *ctx.options, *softmax, *incoming, ctx.wanted))


forward.register_autograd(_backward, setup_context=_save)
register_matmuls(
    torch.ops.epifuse.token_log_probs.default,
    lambda x, weight, bias, *_: op.layer_matmuls(x, weight, bias),
)
register_matmuls(
    torch.ops.epifuse.token_log_probs_backward.default,
    lambda x, weight, bias, *rest: op.layer_matmuls(x, weight, bias, wanted=rest[-1]),
)
