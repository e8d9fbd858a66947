"""Linear layers whose weight is sharded across the ranks."""

import copy
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.types import Device

from epifuse.api.matmul import matmul
from epifuse.dispatch.args.operands import under_autocast
from epifuse.dispatch.autograd.function import parts_to_check
from epifuse.distributed.api import (
    DEFAULT_TIMEOUT,
    check_algorithm,
    checked_seconds,
    matmul_all_reduce,
    member_of,
)
from epifuse.distributed.traced_stage import Algorithm
from epifuse.fusions import Activation
from epifuse.nn.linear import activation_repr, checked_activation, run_layer
from epifuse.torch_compat import parameters_of


class _ParallelLinear(torch.nn.Module):
    """Base of the sharded layers.

    This is not a `torch.nn.Linear`, which tools would replace with a layer that does no all-reduce.
    """

    _split_dim: ClassVar[int]  # of the weight
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        group: dist.ProcessGroup | None = None,
        algorithm: Algorithm | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__()
        check_algorithm(algorithm)
        checked_seconds(timeout)
        self.in_features, self.out_features = in_features, out_features
        self.group, self.algorithm, self.timeout = group, algorithm, timeout
        self.activation = None if activation is None else checked_activation(activation)
        self._take_shard(self._new_whole(bias, device, dtype))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize this rank's shard in place, as is needed after `to_empty`."""
        whole = self._new_whole(self.bias is not None, self.weight.device, self.weight.dtype)
        for name, shard in self._shards(whole).items():
            getattr(self, name).copy_(shard)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, **options: Any) -> Self:
        """Build this rank's shard of an existing layer.

        Args:
            linear: The whole layer, with the same parameters on every rank.
            **options: The constructor's `activation`, `group`, `algorithm` and `timeout`.

        Returns:
            A new layer, which holds a copy of this rank's part of the parameters.
        """
        layer = cls(linear.in_features, linear.out_features, device="meta", **options)
        layer._take_shard(linear)
        return layer.train(linear.training)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the layer, but share its process group with the copy."""
        memo[id(self.group)] = self.group
        layer = memo[id(self)] = object.__new__(type(self))
        layer.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return layer

    def _new_whole(self, bias: bool, device: Device, dtype: torch.dtype | None) -> torch.nn.Linear:
        """Initialize a whole layer, from which this rank takes its shard.

        The shards then differ even if the ranks share a seed. The bias is zero, so that the ranks'
        biases agree even if their seeds differ.
        """
        whole = torch.nn.Linear(self.in_features, self.out_features, bias, device, dtype)
        if bias:
            torch.nn.init.zeros_(whole.bias)
        return whole

    def _shards(self, whole: torch.nn.Linear) -> dict[str, Tensor]:
        """Return this rank's part of each parameter. The bias is split only with the outputs."""
        group, dim = member_of(self.group), self._split_dim
        return {
            name: parameter.tensor_split(group.size(), dim)[group.rank()]
            if dim < parameter.dim()
            else parameter
            for name in ("weight", "bias")
            if (parameter := getattr(whole, name)) is not None
        }

    def _take_shard(self, whole: torch.nn.Linear) -> None:
        parameters_of(self).update(weight=None, bias=None)
        for name, shard in self._shards(whole).items():
            dense = shard.detach().clone(memory_format=torch.contiguous_format)
            setattr(self, name, torch.nn.Parameter(dense, getattr(whole, name).requires_grad))

    def forward(self, input: Tensor) -> Tensor:
        """Apply this rank's shard of the layer to the last axis of `input`."""
        return run_layer(self._matmul, input, self.weight.shape[1], self.activation)

    def _matmul(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        raise NotImplementedError

    def _summed(self, *call: Any) -> Tensor:
        total: Tensor = matmul_all_reduce(
            *call, group=self.group, algorithm=self.algorithm, timeout=self.timeout
        )
        return total

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        shard = f"bias={self.bias is not None}, shard={tuple(self.weight.shape)}"
        return ", ".join(filter(None, [sizes, shard, activation_repr(self.activation)]))


class RowParallelLinear(_ParallelLinear):
    """A linear layer sharded along its input features, whose outputs are summed over the ranks.

    Each rank passes its share of the input features, and gets the whole output. The features are
    split as by `torch.tensor_split`. The bias starts as zeros, and every rank holds all of it.

    Args:
        in_features: The whole layer's number of input features.
        out_features: The number of output features.
        bias: Whether the layer has a bias.
        device: The parameters' device.
        dtype: The parameters' dtype.
        activation: A function or module, traced as part of the epilogue, that follows the sum.
        group: The process group to shard over. The default is all the ranks.
        algorithm: "one_shot", "two_shot" or "collective", as in `matmul_all_reduce`. The default
            depends on the output's size and on the links between the GPUs.
        timeout: How long to wait for the other ranks.

    Examples:
        >>> down = ef.distributed.RowParallelLinear.from_linear(mlp.down_proj)
    """

    _split_dim = 1

    def _matmul(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        return self._summed(rows, self.weight.T, epilogue, self.bias)


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer sharded along its output features.

    Every rank passes the same input, and gets its share of the output features, split as by
    `torch.tensor_split`. Only the input's gradient is summed over the ranks.

    Args:
        in_features: The number of input features.
        out_features: The whole layer's number of output features.
        bias: Whether the layer has a bias, which starts as zeros.
        device: The parameters' device.
        dtype: The parameters' dtype.
        activation: A function or module, traced as part of the epilogue. It sees only this rank's
            features.
        group: The process group to shard over. The default is all the ranks.
        algorithm: How the input's gradient is summed: "one_shot", "two_shot" or "collective", as in
            `matmul_all_reduce`.
        timeout: How long to wait for the other ranks.

    Examples:
        >>> up = ef.distributed.ColumnParallelLinear.from_linear(mlp.up_proj, activation=F.gelu)
    """

    _split_dim = 0

    def _matmul(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        if not (torch.is_grad_enabled() and rows.requires_grad):
            return matmul(rows, self.weight.T, epilogue, self.bias)  # type: ignore[no-any-return]
        rows, weight = under_autocast([rows, self.weight])
        tap = _Tap.apply(rows, weight.detach(), self._summed)  # type: ignore[no-untyped-call]

        def tapped(acc: Tensor, tap: Tensor, bias: Tensor | None) -> Tensor:
            return epilogue(acc + tap, bias)

        return matmul(rows.detach(), weight.T, tapped, tap, self.bias)  # type: ignore[no-any-return]


class _Tap(torch.autograd.Function):
    """A zero that is added to the accumulator, and so receives the accumulator's gradient.

    The backward pass turns that into the input's gradient with one `matmul_all_reduce`, so no rank
    rounds its partial sum.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, summed: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(weight, *parts_to_check([weight]))
        ctx.summed = summed
        return rows.new_full((), -0.0).expand(*rows.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.summed(gradient, ctx.saved_tensors[0]), None, None
