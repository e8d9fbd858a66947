"""A model's linear layers."""

from typing import Any

import torch
from torch import Tensor

from epifuse.api.matmul import matmul
from epifuse.hf.modules.weights import Quantizable, is_readable
from epifuse.hf.patching.swapping import is_unwatched
from epifuse.nn.linear import biased


class Projection(Quantizable):
    """Of a `torch.nn.Linear`."""

    summary = "a product and its bias"
    weight_names = ("weight",)
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if not (is_readable(self.weight) and is_readable(input) and input.dim() > 1):
            return super().forward(input)  # type: ignore[no-any-return]
        return matmul(input, self.matrix(), biased, self.bias)  # type: ignore[no-any-return]


class TransposedProjection(Projection):
    """Of GPT-2's `Conv1D`."""

    inputs_first = True


def is_plain(layer: Any) -> bool:
    """Checked on every call, since adapters, hooks and shards may come at any time."""
    is_linear = isinstance(layer, Projection) or type(layer) is torch.nn.Linear
    return is_linear and is_unwatched(layer) and is_readable(layer.weight)


def are_fusable(*layers: Any) -> bool:
    return all(isinstance(own, Projection) and is_plain(own) for own in layers)
