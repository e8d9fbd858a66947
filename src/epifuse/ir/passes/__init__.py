"""Transformations of a Program, and the queries and checks that go with them.

- `align_splits`: splits results at the columns where other nodes split the accumulator.
- `conv`: makes a Program's matmul a convolution, and derives the convolutions for dgrad.
- `grouping`: per-group tensors and unused rows in a grouped matmul, forward and backward.
- `int32_accumulate`: keeps int8 matmuls exact when the epilogue converts them to integers.
- `quantized_copies`: adds fp8 copies of a result, for later matmuls.
- `topk_values_only`: drops index tracking from a top-k whose indices nothing reads.
"""
