"""`ef.nn.MLP` and `ef.nn.GatedMLP`: two-layer feed-forward blocks that run as one `ef.chain`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.types import Device

from epifuse.api.chain import chain
from epifuse.dispatch.args.precision import Precision, checked_precision
from epifuse.dispatch.args.stage import Fp8Stage, Stage
from epifuse.fusions import Activation
from epifuse.nn.linear import (
    Activated,
    Linear,
    PlainLinear,
    activation_repr,
    as_rows,
    biased,
    checked_activation,
    flattened_chain,
    fp8_linear,
    has_hooks,
    joined_repr,
    precision_repr,
)

# The names of the two linear layers in a `Sequential(Linear, activation, Linear)`.
_SEQUENTIAL_NAMES = ("0", "2")


class _TwoStages(Activated):
    """Base of the MLPs: input projections, which `_hidden` combines, and an output projection."""

    activation: Activation
    _precision: Precision | None = None  # a module that version 0.1.0 pickled has none of its own

    def __init__(
        self,
        names: Sequence[str],
        widths: Sequence[tuple[int, int]],
        activation: Activation,
        precision: Precision | None,
        *options: Any,
    ) -> None:
        super().__init__()
        if isinstance(names, str) or not len(names) == len(set(names)) == len(widths):
            raise ValueError(f"names={names!r} must be {len(widths)} different strings.")
        self._names = tuple(names)
        # Only our own layers stay in fp8 when they are called one by one.
        kind = torch.nn.Linear if precision is None else Linear
        for name, (inputs, outputs) in zip(names, widths, strict=True):
            self.add_module(name, kind(inputs, outputs, *options))
        self.activation, self.precision = checked_activation(activation), precision

    @property
    def precision(self) -> Precision | None:
        """The precision of the matmuls. Setting it also sets that of each `ef.nn.Linear` layer."""
        return self._precision

    @precision.setter
    def precision(self, precision: Precision | None) -> None:
        self._precision = checked_precision(precision)
        for name in self._names:
            for layer in getattr(self, name).modules():
                if isinstance(layer, Linear):
                    layer.precision = precision

    def _hidden(self, *projections: Tensor) -> Tensor:
        """Compute the hidden activations from the outputs of the input projections."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, of shape (..., in_features), to (..., out_features)."""
        *first, last = layers = [getattr(self, name) for name in self._names]
        precision = self._precision
        if has_hooks(self.activation) or not all(_is_fusable(layer, precision) for layer in layers):
            unfused: Tensor = last(self._hidden(*[layer(x) for layer in first]))
            return unfused

        if precision and not self._fuses_activation_in_fp8:
            projections = [fp8_linear(x, layer) for layer in first]
            hidden_values = self._run_unfused(self._hidden, *projections)
            return fp8_linear(hidden_values.to(projections[0].dtype), last)

        def hidden(*arguments: Any) -> Tensor:
            return self._hidden(*map(biased, arguments[: len(first)], arguments[len(first) :]))

        stage: Any = Fp8Stage if precision else Stage
        result: Tensor = (flattened_chain if precision else chain)(
            as_rows(x, first[0].in_features),
            stage([layer.weight.T for layer in first], hidden, *[layer.bias for layer in first]),
            stage(last.weight.T, biased, last.bias),
        )
        return result[0] if x.dim() == 1 else result

    def extra_repr(self) -> str:
        return joined_repr(activation_repr(self.activation), precision_repr(self._precision))


def _is_fusable(layer: torch.nn.Module, precision: Precision | None) -> bool:
    """Whether `layer` is a plain linear layer, whose weight and bias say all that it does.

    A chain reads its layers' parameters and never calls them, so it would skip an adapter or hook.
    It would also ignore a precision of the layer's own, other than the chain's `precision`.
    """
    plain = type(layer) is torch.nn.Linear or (
        type(layer) is PlainLinear and layer.precision in (None, precision)
    )
    return plain and "forward" not in layer.__dict__ and not has_hooks(layer)


class MLP(_TwoStages):
    """A two-layer perceptron, `fc2(activation(fc1(x)))`, that runs as one `ef.chain`.

    The module also loads the state dict of a `Sequential(Linear, activation, Linear)`. If a layer
    has an adapter or a hook, the layers are called one by one instead of being fused.

    Args:
        in_features: The size of the input's last axis.
        hidden_features: The width between the two layers.
        out_features: The size of the output's last axis. The default is `in_features`.
        activation: A function or module that can be traced as part of an epilogue.
        bias: Whether the layers have biases.
        names: The names of the two layers, as attributes and in the state dict.
        precision: "fp8" runs every matmul, forward and backward, on quantized copies of its
            operands. The parameters and the results keep their dtypes. None runs them as they are.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Examples:
        >>> y = ef.nn.MLP(768, 3072)(x)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = F.gelu,
        bias: bool = True,
        names: tuple[str, str] = ("fc1", "fc2"),
        precision: Precision | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        widths = (in_features, hidden_features), (hidden_features, out_features)
        super().__init__(names, widths, activation, precision, bias, device, dtype)

    def _hidden(self, *projections: Tensor) -> Tensor:
        return self.activation(*projections)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for old, new in zip(_SEQUENTIAL_NAMES, self._names, strict=True):
            for kind in () if old in self._names else ("weight", "bias"):
                if f"{prefix}{old}.{kind}" in state and f"{prefix}{new}.{kind}" not in state:
                    state[f"{prefix}{new}.{kind}"] = state.pop(f"{prefix}{old}.{kind}")
        super()._load_from_state_dict(state, prefix, *rest)


class GatedMLP(_TwoStages):
    """A gated MLP, `down_proj(activation(gate_proj(x)) * up_proj(x))`, as one `ef.chain`.

    The defaults give Llama's SwiGLU block. If a layer has an adapter or a hook, the layers are
    called one by one instead of being fused.

    Args:
        in_features: The size of the input's last axis.
        hidden_features: The output width of the gate and up projections.
        out_features: The size of the output's last axis. The default is `in_features`.
        activation: A function or module that can be traced as part of an epilogue.
        bias: Whether the layers have biases.
        names: The names of the gate, up and down layers, as attributes and in the state dict.
        precision: "fp8" runs every matmul, forward and backward, on quantized copies of its
            operands. The parameters and the results keep their dtypes. None runs them as they are.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Examples:
        >>> y = ef.nn.GatedMLP(4096, 14336)(x)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = F.silu,
        bias: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        precision: Precision | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        widths = *[(in_features, hidden_features)] * 2, (hidden_features, out_features)
        super().__init__(names, widths, activation, precision, bias, device, dtype)

    def _hidden(self, *projections: Tensor) -> Tensor:
        gate, up = projections
        return self.activation(gate) * up
