"""Gradients of epilogues: from a recorded function to its forward and backward Programs.

This package only builds Programs. `dispatch.autograd` launches them, together with the matmuls for
the gradients of A and B. A *cotangent* is the incoming gradient of one of the epilogue's results.

- `differentiate`: replays the epilogue under PyTorch's autograd, to build the joint graph.
- `partition`: splits the joint graph into forward and backward, choosing what to save.
- `specialize`: fits the backward Program to the cotangents and gradients of one call.
- `fp16_range`: power-of-two scales that keep saved values and gradients within fp16's range.
"""
