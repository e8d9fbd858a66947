"""`ef.nn.MLP` and `ef.nn.GatedMLP`."""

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

_SEQUENTIAL_NAMES = ("0", "2")


class _TwoStages(torch.nn.Module):
    """Linear layers into a hidden width, which `_hidden` combines, and one layer out of it."""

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
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        *first, last = layers = [getattr(self, name) for name in self._names]
        if has_hooks(self.activation) or not all(_is_only_its_parameters(own) for own in layers):
            unfused: Tensor = last(self._hidden(*[layer(x) for layer in first]))
            return unfused

        def hidden(*arguments: Any) -> Tensor:
            products, biases = arguments[: len(first)], arguments[len(first) :]
            return self._hidden(*map(biased, products, biases))

        result: Tensor = chain(
            as_rows(x, first[0].in_features),
            Stage([own.weight.T for own in first], hidden, *[own.bias for own in first]),
            Stage(last.weight.T, biased, last.bias),
        )
        return result[0] if x.dim() == 1 else result

    def extra_repr(self) -> str:
        return activation_repr(self.activation)


def _is_only_its_parameters(layer: torch.nn.Module) -> bool:
    """A chain never calls its layers, so it would skip an adapter or a hook."""
    plain = type(layer) in (torch.nn.Linear, PlainLinear)
    return plain and "forward" not in layer.__dict__ and not has_hooks(layer)


class MLP(_TwoStages):
    """`fc2(activation(fc1(x)))`, as one `ef.chain`.

    It also loads the state dict of a `Sequential(Linear, activation, Linear)`.

    Args:
        out_features: The default is `in_features`.
        activation: Any function or module that an epilogue may call.
        names: Of the two layers, as attributes and in the state dict.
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
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, as one `ef.chain`.

    Args:
        out_features: The default is `in_features`.
        activation: Any function or module that an epilogue may call.
        names: Of the gate, up and down layers, as attributes and in the state dict.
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
