"""Plans that reach beyond one GEMM and its epilogue.

- `b2b`: the kernels that could run two matmuls back to back (b2b), with no intermediate in memory.
- `b2b_cost`: the cost model of those kernels.
- `b2b_planner`: picks a back-to-back kernel, and decides whether it beats two separate kernels.
- `allreduce`: the kernel of a matmul whose K is split between GPUs.
- `hazards`: which results can safely be written over which arguments.
"""
