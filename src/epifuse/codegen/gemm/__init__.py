"""Generates the fused GEMM kernels for Hopper. Start with `kernel`.

- `kernel`: the whole text of a kernel, with its type aliases and its entry point.
- `producer`: the struct that loads tiles of A and B into the pipeline.
- `mainloop`: the struct that multiplies those tiles.
- `wgmma`: the inline assembly of one wgmma instruction.
- `scales`: the structs through which a main loop reads scales and zero points.
- `conv_isolation`: the code that keeps a NaN in one convolution group out of the other groups.
- `b2b`: a kernel that runs two GEMMs back to back.
"""
