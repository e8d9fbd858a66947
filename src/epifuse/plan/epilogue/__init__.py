"""Plans the part of an epilogue that runs inside the GEMM kernel, on the accumulator.

In the order in which they apply:
- `partition`: which stores and reductions (tasks) the GEMM kernel does, and which it leaves.
- `sections`: groups the tasks into sections of tiles, and into loops over a tile's columns.
- `b_boxes`: which columns of B each tile loads, so that columns that are combined share a tile.
- `subtiles`: how a warp steps through a tile, and what it stages in shared memory.
"""
