"""`ef.nn.Linear`, and the pieces of a layer that the other modules share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from epifuse.api.matmul import matmul
from epifuse.fusions import Activation
from epifuse.torch_compat import has_own_hooks


class Linear(torch.nn.Module):
    """Like `torch.nn.Linear`, with its bias and an optional activation in the product's kernel.

    A layer is an instance of `torch.nn.Linear` only if it has no activation. Adapters and
    quantizers take such an instance for a linear map, and would misplace or drop an activation.

    Args:
        activation: Any function or module that an epilogue may call.
    """

    weight: Tensor
    bias: torch.nn.Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        empty = partial(torch.empty, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(empty((out_features, in_features)))
        self.register_parameter("bias", torch.nn.Parameter(empty(out_features)) if bias else None)
        self.reset_parameters()
        self.activation = None if activation is None else checked_activation(activation)
        self._become_plain_if_linear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._become_plain_if_linear()  # 0.1.0 pickled every layer as a `Linear`

    def _become_plain_if_linear(self) -> None:
        if type(self) is Linear and self.activation is None:
            self.__class__ = PlainLinear

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation" and value is not None and isinstance(self, torch.nn.Linear):
            raise AttributeError(
                "This layer is a torch.nn.Linear, which other tools take for a linear map, so it "
                "cannot have an activation. Make a new one with ef.nn.Linear(..., activation=...)."
            )
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return run_layer(self._product, input, self.in_features, self.activation)

    def _product(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        return matmul(rows, self.weight.T, epilogue, self.bias)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return ", ".join(filter(None, [sizes, activation_repr(self.activation)]))


class PlainLinear(Linear, torch.nn.Linear):
    """The class of a `Linear` that has no activation, and so is a linear map."""


def run_layer(
    product: Callable[[Tensor, Callable[..., Tensor]], Tensor],
    x: Tensor,
    features: int,
    activation: Activation | None,
) -> Tensor:
    """`product` takes the rows of `x`, and an epilogue to which it passes the bias."""
    apart = has_hooks(activation)

    def epilogue(acc: Tensor, bias: Tensor | None) -> Tensor:
        acc = biased(acc, bias)
        return acc if activation is None or apart else activation(acc)

    result = product(as_rows(x, features), epilogue)
    result = result[0] if x.dim() == 1 else result
    return activation(result) if activation is not None and apart else result


def biased(acc: Tensor, bias: Tensor | None) -> Tensor:
    return acc if bias is None else acc + bias


def has_hooks(module: Any) -> bool:
    """A hook expects real tensors, and inside a kernel there are none."""
    return isinstance(module, torch.nn.Module) and (
        has_own_hooks(module) or any(has_hooks(child) for child in module.children())
    )


def as_rows(x: Tensor, features: int) -> Tensor:
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"The input has shape {tuple(x.shape)}, but the module takes (..., {features})."
        )
    return x[None] if x.dim() == 1 else x


def checked_activation(activation: Any) -> Activation:
    if isinstance(activation, type) or not callable(activation):
        raise TypeError(
            f"activation={activation!r} must be a function or a module, such as F.gelu or "
            "torch.nn.GELU()."
        )
    checked: Activation = activation
    return checked


def activation_repr(activation: Activation | None) -> str:
    """Empty for a module, which is printed as a child."""
    if activation is None or isinstance(activation, torch.nn.Module):
        return ""
    return f"activation={getattr(activation, '__name__', activation)}"
