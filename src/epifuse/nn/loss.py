"""`ef.nn.LinearCrossEntropy`: `ef.linear_cross_entropy` as a module that owns its weight."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.types import Device

from epifuse.loss.api import Reduction, check_options, linear_cross_entropy


class LinearCrossEntropy(torch.nn.Module):
    """A linear layer and the cross-entropy loss of its logits, which are never stored in full.

    This is the module form of `ef.linear_cross_entropy`. Its state dict is that of a
    `torch.nn.Linear`.

    Args:
        in_features: The size of the input's last axis.
        num_classes: The number of classes, such as the size of a vocabulary.
        bias: Whether the layer has a bias.
        class_weight: A weight for each class, like the `weight` of `F.cross_entropy`. It is not
            part of the state dict.
        ignore_index: The target value of tokens that add nothing to the loss.
        reduction: "none", "mean" or "sum", as in `F.cross_entropy`.
        label_smoothing: The amount of smoothing, from 0 to 1, as in `F.cross_entropy`.
        softcap: If given, each logit `z` is replaced by `softcap * tanh(z / softcap)`.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Examples:
        >>> head = ef.nn.LinearCrossEntropy(768, 50257)
        >>> head(hidden, target).backward()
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
        self._set_class_weight(class_weight)

    def _set_class_weight(self, class_weight: Tensor | None) -> None:
        """Store `class_weight`, without ever moving it to the meta device.

        No state dict can restore these values, so they must outlast that device and `to_empty`.
        """
        self.class_weight = (
            class_weight if self.weight.is_meta else self._on_weight_device(class_weight)
        )

    def _on_weight_device(self, values: Tensor | None) -> Tensor | None:
        """Move `values` to the weight's device. A meta tensor stays, for the loss to refuse."""
        return values if values is None or values.is_meta else values.to(self.weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        class_weight = self.class_weight
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._set_class_weight(class_weight)
        return self

    def reset_parameters(self) -> None:
        """Initialize the weight and bias as `torch.nn.Linear` does."""
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        """Return the fp32 loss of `x`, (..., in_features), for the classes in `target`, (...)."""
        return linear_cross_entropy(
            x,
            self.weight,
            target,
            bias=self.bias,
            class_weight=self._on_weight_device(self.class_weight),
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
