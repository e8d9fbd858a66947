"""Delay a projection until its residual is known, so that the epilogue can add the residual."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.api.chain import chain
from epifuse.api.matmul import matmul
from epifuse.dispatch.args.stage import Stage
from epifuse.hf.modules.projections import Projection, are_fusable
from epifuse.hf.patching.swapping import Fused, can_bypass
from epifuse.nn.linear import biased, has_hooks


class Pending:
    """The projection `last` of `x`, after any `earlier` stages. Adding a residual launches it."""

    def __init__(self, last: Projection, x: Tensor, earlier: Sequence[Stage] = ()) -> None:
        self._last, self._x, self._earlier, self.drop_rate = last, x, earlier, 0.0

    def __add__(self, residual: Tensor) -> Tensor:
        return self.run(residual)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        """For `residual + pending`. Dynamo would not find an `__radd__`."""
        if function.__name__ not in ("add", "__add__") or kwargs:
            return NotImplemented
        pending, residual = args if isinstance(args[0], Pending) else args[::-1]
        return pending.run(residual)

    def run(self, residual: Tensor | None = None, norm: Any = None) -> Tensor:
        """Launch, with the bias, the dropout, `residual` and then the LayerNorm `norm` fused."""
        drop_rate = self.drop_rate

        def epilogue(acc: Tensor, bias: Tensor | None, residual: Any, *affine: Any) -> Tensor:
            acc = biased(acc, bias)
            acc = biased(F.dropout(acc, drop_rate) if drop_rate else acc, residual)
            if norm is None:
                return acc
            return F.layer_norm(acc, norm.normalized_shape, affine[0], affine[1], norm.eps)

        args = self._last.bias, residual, *(() if norm is None else (norm.weight, norm.bias))
        # Under autocast, a residual stream stays in fp32.
        dtype = torch.float32 if residual is not None and residual.dtype == torch.float32 else None
        if not self._earlier:
            return matmul(self._x, self._last.matrix(), epilogue, *args, out_dtype=dtype)  # type: ignore[no-any-return]
        last = Stage(self._last.matrix(), epilogue, *args)
        return chain(self._x, *self._earlier, last, out_dtype=dtype)  # type: ignore[no-any-return]


def finished(value: Pending | Tensor) -> Tensor:
    return value.run() if isinstance(value, Pending) else value


def dropped(dropout: Any, value: Pending | Tensor) -> Any:
    """Apply `dropout` to `value`, in the epilogue if `value` is Pending and that is safe."""
    is_plain = type(dropout) is torch.nn.Dropout and can_bypass(dropout)
    if not (is_plain and isinstance(value, Pending) and not value.drop_rate):
        return dropout(finished(value))
    value.drop_rate = dropout.p if dropout.training else 0.0
    return value


def through_hidden(x: Tensor, first: Sequence[Any], activation: Any, last: Any) -> Any:
    """Run an MLP, which is gated if it has two `first` layers. The result may be Pending."""

    def hidden(*values: Any) -> Any:
        return activation(values[0]) * values[1] if len(values) > 1 else activation(values[0])

    def epilogue(*inputs: Any) -> Any:
        return hidden(*map(biased, inputs[: len(first)], inputs[len(first) :]))

    if has_hooks(activation) or x.dim() < 2 or not are_fusable(*first):
        return projected(last, hidden(*[layer(x) for layer in first]))
    stage = Stage([layer.matrix() for layer in first], epilogue, *[layer.bias for layer in first])
    return Pending(last, x, [stage]) if are_fusable(last) else last(chain(x, stage))


def projected(layer: Any, x: Tensor) -> Any:
    """`layer(x)`, as a Pending if the layer can be fused."""
    return Pending(layer, x) if x.dim() > 1 and are_fusable(layer) else layer(x)


class Deferring(Fused):
    """A module that ends in a projection, which its parent may finish with a residual."""

    def pending(self, *args: Any, **kwargs: Any) -> Any:
        """What `forward` returns, except that the first result may be Pending."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outcome = self.pending(*args, **kwargs)
        if isinstance(outcome, tuple):
            return finished(outcome[0]), *outcome[1:]
        return finished(outcome)


def deferred(module: Any) -> Any:
    """A callable to use in place of `module`, whose result may be Pending."""
    return module.pending if isinstance(module, Deferring) and can_bypass(module) else module
