"""A model's linear layers."""

from typing import Any

import torch
from torch import Tensor

from epifuse.api.matmul import matmul
from epifuse.hf.modules.weights import Quantizable, is_readable
from epifuse.hf.patching.swapping import can_bypass
from epifuse.nn.linear import biased


class Projection(Quantizable):
    """The fused form of `torch.nn.Linear`."""

    summary = "a matmul and its bias"
    weight_names = ("weight",)
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if not (is_readable(self.weight) and is_readable(input) and input.dim() > 1):
            return super().forward(input)  # type: ignore[no-any-return]
        return matmul(input, self.matrix(), biased, self.bias)  # type: ignore[no-any-return]


class TransposedProjection(Projection):
    """The fused form of GPT-2's `Conv1D`, whose weight is (K, N)."""

    inputs_first = True


def is_plain(layer: Any) -> bool:
    """Whether `layer` is a linear layer whose weight can be used without calling the layer.

    This is checked on every call, since adapters, hooks and shards may be added at any time.
    """
    is_linear = isinstance(layer, Projection) or type(layer) is torch.nn.Linear
    return is_linear and can_bypass(layer) and is_readable(layer.weight)


def are_fusable(*layers: Any) -> bool:
    return all(isinstance(layer, Projection) and is_plain(layer) for layer in layers)
