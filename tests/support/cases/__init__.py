"""The inputs that several test modules share, with their float64 references.

- `chains`: chains of matmuls.
- `checkpoints`: layers that other libraries quantized.
- `convolutions`: convolution geometries, and chains of convolutions.
- `elementwise`: elementwise epilogues that cover the op table.
- `groups`: grouped matmuls, with gather and scatter indices.
- `kernel_families`: tile shapes, split-K modes and schedulers.
- `low_precision`: quantized and sparse operands.
- `random_calls`: seeded random calls that combine many features.
- `random_epilogues`: seeded random epilogues.
- `structures`: epilogues that reduce, select, index or rearrange columns.
- `sums`: epilogues that add up several matmuls.
- `views`: strided, offset and broadcast views.
"""
