"""Tensor parallelism on `torch.distributed`, with the epilogue behind the sum over the ranks."""

from epifuse.distributed.api import matmul_all_reduce
from epifuse.distributed.linear import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "matmul_all_reduce"]
