"""The public functions that `epifuse` exports at its top level.

A function that runs a matmul only gathers its arguments, and hands them to `dispatch` or, under
`torch.compile`, to `compile`.

- `matmul.py`: `ef.matmul`, one matmul with a fused epilogue.
- `chain.py`: `ef.chain`, several matmuls or convolutions in sequence.
- `grouped_matmul.py`: `ef.grouped_matmul`, with a weight for each group of rows.
- `conv2d.py`: `ef.conv2d` and `ef.conv2d_weight_grad`.
- `quantize.py`, `sparsify.py`: `ef.quantize` and `ef.sparsify`, which make a `QTensor`.
- `recorders.py`: plans a call without running it, for `ef.explain` and `ef.tune`.
- `tune.py`: `ef.tune`, which times candidate kernels and keeps the fastest.
- `warm_up.py`: `ef.warm_up`, which compiles many kernels in parallel.
"""
