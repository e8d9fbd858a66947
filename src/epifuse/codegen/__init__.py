"""Turns a kernel's spec into readable CUDA, which assembles the templates in `kernels/`.

A generator takes a hashable spec from `plan/` and returns a `KernelSource`: the text, the layout of
the kernel's one parameter, and how to launch it. Nothing here needs a GPU or a compiler.

- `cuda_text`: helpers that format blocks, loops and template arguments.
- `kernel_source`: `KernelSource`, and the `ParamsStruct` that collects a kernel's parameters.
- `expression`: IR nodes as CUDA expressions.
- `quant_types`: the CUDA types of quantized elements, scales and zero points.
- `quantized_copies`: where a kernel stores a value's fp8 codes and their scales.
- `groups`: a grouped GEMM's table of groups, and the kernels that label and check its rows.
- `standalone`: kernels that have no GEMM.
- `epilogue`: the epilogue of a fused kernel.
- `gemm`: the rest of a fused kernel. Start with `gemm.kernel`.
"""
