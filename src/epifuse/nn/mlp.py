"""`ef.nn.MLP` and `ef.nn.GatedMLP`: two-layer feed-forward blocks that run as one `ef.chain`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.types import Device

from epifuse.api.chain import chain
from epifuse.dispatch.args.stage import Stage
from epifuse.fusions import Activation
from epifuse.nn.linear import (
    PlainLinear,
    activation_repr,
    as_rows,
    biased,
    checked_activation,
    has_hooks,
)

# The names of the two linear layers in a `Sequential(Linear, activation, Linear)`.
_SEQUENTIAL_NAMES = ("0", "2")


class _TwoStages(torch.nn.Module):
    """Base of the MLPs: input projections, which `_hidden` combines, and an output projection."""

    def __init__(
        self,
        names: Sequence[str],
        widths: Sequence[tuple[int, int]],
        activation: Activation,
        *options: Any,
    ) -> None:
        super().__init__()
        if isinstance(names, str) or not len(names) == len(set(names)) == len(widths):
            raise ValueError(f"names={names!r} must be {len(widths)} different strings.")
        self._names = tuple(names)
        for name, (inputs, outputs) in zip(names, widths, strict=True):
            self.add_module(name, torch.nn.Linear(inputs, outputs, *options))
        self.activation = checked_activation(activation)

    def _hidden(self, *projections: Tensor) -> Tensor:
        """Compute the hidden activations from the outputs of the input projections."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, of shape (..., in_features), to (..., out_features)."""
        *first, last = layers = [getattr(self, name) for name in self._names]
        if has_hooks(self.activation) or not all(_is_fusable(layer) for layer in layers):
            unfused: Tensor = last(self._hidden(*[layer(x) for layer in first]))
            return unfused

        def hidden(*arguments: Any) -> Tensor:
            accumulators, biases = arguments[: len(first)], arguments[len(first) :]
            return self._hidden(*map(biased, accumulators, biases))

        result: Tensor = chain(
            as_rows(x, first[0].in_features),
            Stage([layer.weight.T for layer in first], hidden, *[layer.bias for layer in first]),
            Stage(last.weight.T, biased, last.bias),
        )
        return result[0] if x.dim() == 1 else result

    def extra_repr(self) -> str:
        return activation_repr(self.activation)


def _is_fusable(layer: torch.nn.Module) -> bool:
    """Whether `layer` is a plain linear layer, whose weight and bias say all that it does.

    A chain reads its layers' parameters and never calls them, so it would skip an adapter or hook.
    """
    plain = type(layer) in (torch.nn.Linear, PlainLinear)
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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        widths = (in_features, hidden_features), (hidden_features, out_features)
        super().__init__(names, widths, activation, bias, device, dtype)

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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        widths = *[(in_features, hidden_features)] * 2, (hidden_features, out_features)
        super().__init__(names, widths, activation, bias, device, dtype)

    def _hidden(self, *projections: Tensor) -> Tensor:
        gate, up = projections
        return self.activation(gate) * up
