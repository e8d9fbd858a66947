"""Generates the epilogue of a fused GEMM kernel. The modules go from the outermost code inwards.

- `struct`: the `Epilogue` struct, which sends each tile to its section.
- `section`: the struct of one section, which is a range of tiles that run the same code.
- `loops`: one loop over a tile's registers, with its loads, arithmetic, reductions and stores.
"""
