"""Linear layers whose weight is shared out between the ranks."""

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
    """Not a `torch.nn.Linear`, which tools would replace with a layer that sums over no ranks."""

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
        """In place, as after `to_empty`."""
        whole = self._new_whole(self.bias is not None, self.weight.device, self.weight.dtype)
        for name, shard in self._shards(whole).items():
            getattr(self, name).copy_(shard)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, **options: Any) -> Self:
        """This rank's shard of a layer that all have alike. `options` are the keywords above."""
        made = cls(linear.in_features, linear.out_features, device="meta", **options)
        made._take_shard(linear)
        return made.train(linear.training)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is in the same group."""
        memo[id(self.group)] = self.group
        made = memo[id(self)] = object.__new__(type(self))
        made.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return made

    def _new_whole(self, bias: bool, device: Device, dtype: torch.dtype | None) -> torch.nn.Linear:
        """Its shards differ even if the ranks have one seed, and its biases agree even if not."""
        whole = torch.nn.Linear(self.in_features, self.out_features, bias, device, dtype)
        if bias:
            torch.nn.init.zeros_(whole.bias)
        return whole

    def _shards(self, whole: torch.nn.Linear) -> dict[str, Tensor]:
        """A bias has only the first of the weight's axes."""
        group, dim = member_of(self.group), self._split_dim
        return {
            name: own.tensor_split(group.size(), dim)[group.rank()] if dim < own.dim() else own
            for name in ("weight", "bias")
            if (own := getattr(whole, name)) is not None
        }

    def _take_shard(self, whole: torch.nn.Linear) -> None:
        parameters_of(self).update(weight=None, bias=None)
        for name, shard in self._shards(whole).items():
            dense = shard.detach().clone(memory_format=torch.contiguous_format)
            setattr(self, name, torch.nn.Parameter(dense, getattr(whole, name).requires_grad))

    def forward(self, input: Tensor) -> Tensor:
        return run_layer(self._product, input, self.weight.shape[1], self.activation)

    def _product(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        raise NotImplementedError

    def _summed(self, *call: Any) -> Tensor:
        total: Tensor = matmul_all_reduce(
            *call, group=self.group, algorithm=self.algorithm, timeout=self.timeout
        )
        return total

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        held = f"bias={self.bias is not None}, shard={tuple(self.weight.shape)}"
        return ", ".join(filter(None, [sizes, held, activation_repr(self.activation)]))


class RowParallelLinear(_ParallelLinear):
    """Takes this rank's share of the input features, and gives every rank the whole output.

    The sizes are the whole layer's, and are shared out as by `torch.tensor_split`. The bias starts
    as zeros, and every rank has all of it.

    Args:
        activation: Any function or module that an epilogue may call.
        group, algorithm, timeout: As in `matmul_all_reduce`.
    """

    _split_dim = 1

    def _product(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        return self._summed(rows, self.weight.T, epilogue, self.bias)


class ColumnParallelLinear(_ParallelLinear):
    """Takes the same input on every rank, and gives this rank's share of the output features.

    Only the input's gradient is summed over the ranks. The arguments are `RowParallelLinear`'s,
    and the activation sees only this rank's features.
    """

    _split_dim = 0

    def _product(self, rows: Tensor, epilogue: Callable[..., Tensor]) -> Tensor:
        if not (torch.is_grad_enabled() and rows.requires_grad):
            return matmul(rows, self.weight.T, epilogue, self.bias)  # type: ignore[no-any-return]
        rows, weight = under_autocast([rows, self.weight])
        tap = _Tap.apply(rows, weight.detach(), self._summed)  # type: ignore[no-untyped-call]

        def tapped(acc: Tensor, tap: Tensor, bias: Tensor | None) -> Tensor:
            return epilogue(acc + tap, bias)

        return matmul(rows.detach(), weight.T, tapped, tap, self.bias)  # type: ignore[no-any-return]


class _Tap(torch.autograd.Function):
    """One zero in a product's shape. Added to the product, it receives that product's gradient.

    So the input's gradient is one `matmul_all_reduce`, and no rank rounds its own part of it.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, summed: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(weight, *parts_to_check([weight]))
        ctx.summed = summed
        return rows.new_full((), -0.0).expand(*rows.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.summed(gradient, ctx.saved_tensors[0]), None, None
