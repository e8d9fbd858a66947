"""The operators around which a fused kernel can be built, each a `Matmul` or a subclass of it.

- `matmuls`: `Matmul` itself, for `mm`, `addmm` and their batched forms.
- `stems`: rewrites convolutions over very few channels.
- `transposed`: a weight gradient that runs as its transpose.
- `recognition`: finds the form of a node.
- `convolutions`: a convolution, or its input's gradient.
- `convolution_passes`, `channels_last`: prepare a graph for those, above all its layouts.
- `grouped`, `dead_rows`: a grouped matmul, and the rows past its last group.
- `scaled`: PyTorch's matmul in fp8.
- `fp8`, `quantizers`: a matmul under `precision="fp8"`, and a kernel that only quantizes.
- `explicit`, `quantized_linears`: a plain call of epifuse's own, such as a quantized layer becomes.
"""
