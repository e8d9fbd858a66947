"""Tensor parallelism on `torch.distributed`: a matmul, an all-reduce, and then the epilogue.

- `api.py`: `matmul_all_reduce`.
- `linear.py`: `RowParallelLinear` and `ColumnParallelLinear`.
- `traced_stage.py`: the stage that sums over the ranks, and the choice of algorithm.
- `fused.py`: "one_shot" and "two_shot", in which the GEMM kernel does the all-reduce.
- `collective.py`: "collective", which uses the backend's all-reduce.
- `group_state.py`: a process group's symmetric memory and error flags.
- `topology.py`: the ranks' GPUs, and the links between them.
- `layouts.py`: copies that give every rank's tensors the same layout.
"""

from epifuse.distributed.api import matmul_all_reduce
from epifuse.distributed.linear import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "matmul_all_reduce"]
