"""Builds a Problem, and transforms it into a GEMM and the kernels that run before and after.

- `from_program`: binds a Program to a call's layouts, which gives a Problem.
- `index_checks`: adds device-side assertions for offsets and indices.
- `quantized_operands`: decides how each quantized operand reaches the tensor cores.
- `dequantize`: plans the kernel that writes an operand to memory in 16 bits.
- `merge_conv_groups`: multiplies small convolution groups as one block-diagonal matrix.
- `pre_post_kernels`: moves epilogue work out of the GEMM kernel, through workspaces.
- `summed_matmuls`: gives one accumulator to the matmuls that are only read through their sum.
"""
