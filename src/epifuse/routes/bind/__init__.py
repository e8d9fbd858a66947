"""Turns planned kernels into launches, which know everything but the tensors' addresses.

- `report`: the `Route` protocol, and the `Plan` that `ef.explain` shows.
- `steps`: a plan's kernels, copies and fills, their order, and the function that runs them.
- `params`: the value of each field of a kernel's parameters, and the standalone kernels' steps.
- `tma_descriptors`: the memory and box of each TMA descriptor.
- `fused_base`: the base class of the routes that have a fused GEMM kernel.
"""
