"""The geometry of the GEMM kernel: its tiles, its pipeline stages and its launch grid.

A *step* is the stretch of K that one pipeline stage holds. An *MMA tile* is the 64 rows of one
wgmma instruction. A *multicast group* is the CTAs of a cluster that share operand tiles.

- `tile_shape`: a CTA's tile, its consumer warpgroups and its multicast group.
- `operand_specs`: the operands' compile-time types, and their layout in a pipeline stage.
- `scheduler`: how CTAs get their tiles, and in which order.
- `grid`: the tile counts and split-K slices of one launch.
- `im2col`: a convolution's operands seen as matrices.
"""
