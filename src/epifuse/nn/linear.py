"""`ef.nn.Linear`, and the helpers that the other modules share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from epifuse.api.chain import chain
from epifuse.api.matmul import matmul
from epifuse.dispatch.args.precision import Precision, checked_precision
from epifuse.dispatch.args.stage import Fp8Stage
from epifuse.fusions import Activation
from epifuse.nn.pointwise import is_pointwise
from epifuse.torch_compat import has_own_hooks


class Activated(torch.nn.Module):
    """Base of the modules that have an activation and a precision."""

    activation: Activation | None
    _fuses_activation_in_fp8 = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The probe runs here, since `torch.compile` could not trace it in `forward`.
        if name in ("activation", "precision") and getattr(self, "precision", None):
            activation = getattr(self, "activation", None)
            self._fuses_activation_in_fp8 = activation is None or (
                not has_hooks(activation) and is_pointwise(activation)
            )

    def _run_unfused(self, function: Callable[..., Tensor], *projections: Tensor) -> Tensor:
        """Call `function`, which applies the activation, in the dtype of the activation's weights.

        An epilogue takes weights of any dtype, but PyTorch's norms need that of their input.
        """
        activation, dtype = self.activation, projections[0].dtype
        weights = activation.parameters() if isinstance(activation, torch.nn.Module) else iter(())
        weight = next(weights, None)
        if weight is None:
            return function(*projections)
        return function(*[projection.to(weight.dtype) for projection in projections]).to(dtype)


class Linear(Activated):
    """A linear layer whose bias and optional activation run inside the matmul's kernel.

    The parameters and the state dict are those of `torch.nn.Linear`. A layer is also an instance of
    that class, but only if it has no activation. Adapters and quantizers treat every such instance
    as a linear map, and would misplace or drop an activation.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether the layer has a bias.
        device: The parameters' device.
        dtype: The parameters' dtype.
        activation: A function or module to apply to the output, such as `F.gelu`. It is traced as
            part of the epilogue, except that a module with hooks runs separately.
        precision: "fp8" runs the matmul, and those of both gradients, on quantized copies of their
            operands. The parameters and the results keep their dtypes. None runs them as they are.

    Examples:
        >>> layer = ef.nn.Linear(768, 3072, activation=F.gelu)
        >>> y = layer(x)
    """

    weight: Tensor
    bias: torch.nn.Parameter
    precision: Precision | None = None  # a layer that version 0.1.0 pickled has none of its own

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        precision: Precision | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features, self.precision = in_features, out_features, precision
        empty = partial(torch.empty, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(empty((out_features, in_features)))
        self.register_parameter("bias", torch.nn.Parameter(empty(out_features)) if bias else None)
        self.reset_parameters()
        self.activation = None if activation is None else checked_activation(activation)
        self._become_plain_if_linear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._become_plain_if_linear()  # version 0.1.0 pickled every layer as a `Linear`

    def _become_plain_if_linear(self) -> None:
        if type(self) is Linear and self.activation is None:
            self.__class__ = PlainLinear

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation" and value is not None and isinstance(self, torch.nn.Linear):
            raise AttributeError(
                "This layer is a torch.nn.Linear, which other tools take for a linear map, so it "
                "cannot have an activation. Make a new one with ef.nn.Linear(..., activation=...)."
            )
        if name == "precision":
            checked_precision(value)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Initialize the weight and bias as `torch.nn.Linear` does."""
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        """Map `input`, of shape (..., in_features), to (..., out_features)."""
        if self.precision and self.activation is not None and not self._fuses_activation_in_fp8:
            return self._run_unfused(self.activation, fp8_linear(input, self))
        return run_layer(self._matmul, input, self.in_features, self.activation)

    def _matmul(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        if self.precision:
            return flattened_chain(rows, Fp8Stage(self.weight.T, epilogue, self.bias))
        return matmul(rows, self.weight.T, epilogue, self.bias)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return joined_repr(sizes, activation_repr(self.activation), precision_repr(self.precision))


class PlainLinear(Linear, torch.nn.Linear):
    """The class of a `Linear` that has no activation, and so is a linear map."""


def run_layer(
    layer_matmul: Callable[[Tensor, Callable[..., Tensor]], Tensor],
    x: Tensor,
    features: int,
    activation: Activation | None,
) -> Tensor:
    """Run a linear layer on `x`, and fuse `activation` unless it has hooks.

    `layer_matmul(rows, epilogue)` multiplies by the weight, and passes the bias to the epilogue.
    """
    unfused = has_hooks(activation)

    def epilogue(acc: Tensor, bias: Tensor | None) -> Tensor:
        acc = biased(acc, bias)
        return acc if activation is None or unfused else activation(acc)

    result = layer_matmul(as_rows(x, features), epilogue)
    result = result[0] if x.dim() == 1 else result
    return activation(result) if activation is not None and unfused else result


def flattened_chain(x: Tensor, *stages: Fp8Stage) -> Tensor:
    """Run `stages` on all the tokens of `x` as one matrix, and restore the leading axes."""
    result: Tensor = chain(x.flatten(0, -2), *stages)
    return result if x.dim() == 2 else result.unflatten(0, x.shape[:-1])


def fp8_linear(x: Tensor, layer: Any) -> Tensor:
    """Apply the weight and the bias of `layer` to `x`, in fp8."""
    result = flattened_chain(
        as_rows(x, layer.in_features), Fp8Stage(layer.weight.T, biased, layer.bias)
    )
    return result[0] if x.dim() == 1 else result


def biased(acc: Tensor, bias: Tensor | None) -> Tensor:
    return acc if bias is None else acc + bias


def has_hooks(module: Any) -> bool:
    """Whether `module` or a descendant has hooks.

    Such a module cannot be fused: a hook expects real tensors, and an epilogue has none.
    """
    return isinstance(module, torch.nn.Module) and (
        has_own_hooks(module) or any(has_hooks(child) for child in module.children())
    )


def as_rows(x: Tensor, features: int) -> Tensor:
    """Check that `x` has `features` columns, and return it with at least two dimensions."""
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
    """Describe `activation` for `extra_repr`. A module gives "", since it prints as a child."""
    if activation is None or isinstance(activation, torch.nn.Module):
        return ""
    return f"activation={getattr(activation, '__name__', activation)}"


def precision_repr(precision: Precision | None) -> str:
    return f"precision={precision!r}" if precision else ""


def joined_repr(*parts: str) -> str:
    """Join the parts of an `extra_repr`, without those that are empty."""
    return ", ".join(filter(None, parts))
