"""Fuses the matmuls of a forward, backward or inference graph.

`fuse` is the loop over the matmuls. For each it uses the other modules, in this order:

- `grouping`: which matmuls may share a kernel.
- `regions`: all the nodes that an epilogue could compute.
- `cut`: which of those to fuse, by the memory traffic on each side.
- `epilogues`, `moments`, `layouts`, `copies`: their Program.
- `estimates`, `choice`: its time, and whether that beats Inductor's.
- `replace`: the call in their place.

`quantizers` then builds kernels for the fp8 copies that no epilogue stores, from the same parts.
"""
