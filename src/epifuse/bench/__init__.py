"""The benchmarks of `epifuse bench`, which time epifuse side by side with its peers.

A *peer* is another implementation of the same computation, such as cuBLAS or `torch.compile`. A
*family* is a module of benchmarks that makes one table. Each family defines:

- `TITLE`: the table's title.
- `SUMMARISED`: whether the table ends with each column's geometric mean and lowest value.
- `FLAGS`: which of `--shape`, `--compile` and `--tune` the family reads.
- `cases(options)`: a list of functions, each of which returns some `Measurement`s.

The package holds:

- `gemm/`, `layers/`: the families for single matmuls, and for whole layers and models.
- `latency.py`: the family for host time.
- `torch_peers.py`, `optional_peers.py`: low-precision peers from PyTorch and other packages.
- `operands.py`: operands, checks and weight rotation that the families share.
- `timing.py`: host timing, and calls in a fresh process.
- `report.py`: `Measurement`, and its output as a table or JSON.
"""
