"""The other operators around which a fused kernel can be built, each a subclass of `Matmul`.

- `recognition`: finds the form of a node.
"""
