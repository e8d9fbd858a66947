"""`ef.nn.LinearCrossEntropy`."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.types import Device

from epifuse.loss.api import Reduction, check_options, linear_cross_entropy


class LinearCrossEntropy(torch.nn.Module):
    """A `torch.nn.Linear` and the cross-entropy of its logits. Call it with `(x, target)`.

    The state dict is the linear layer's, and the other options are `ef.linear_cross_entropy`'s.
    """

    class_weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(ignore_index, reduction, label_smoothing, softcap)
        self.in_features, self.num_classes = in_features, num_classes
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.softcap = label_smoothing, softcap
        layer = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.weight = layer.weight
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", layer.bias)
        if class_weight is not None and not isinstance(class_weight, Tensor):
            class_weight = torch.as_tensor(class_weight, device="cpu")
        self.register_buffer("class_weight", None, persistent=False)
        self._keep(class_weight)

    def _keep(self, class_weight: Tensor | None) -> None:
        """No state dict has these values, so they must outlast the meta device and `to_empty`."""
        self.class_weight = class_weight if self.weight.is_meta else self._beside(class_weight)

    def _beside(self, values: Tensor | None) -> Tensor | None:
        """Values that never existed stay on the meta device, so that the loss refuses them."""
        return values if values is None or values.is_meta else values.to(self.weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        class_weight = self.class_weight
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._keep(class_weight)
        return self

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            x,
            self.weight,
            target,
            bias=self.bias,
            class_weight=self._beside(self.class_weight),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, "
            f"bias={self.bias is not None}, reduction={self.reduction!r}"
        )
