"""Run the backward pass that `epifuse.autodiff` derived from an epilogue. Start with `function`.

A stage's backward pass has two steps. The epilogue's backward Program turns the cotangents into the
gradients of the accumulators and of the epilogue's tensors. Matmuls then give the gradient of A
(dgrad) and of B (wgrad). In a chain, a stage leaves its dgrad pending, so that the stage before it
can run its own backward Program as the epilogue of that *upstream* matmul.

- `function`: the `torch.autograd.Function`, which walks a chain's stages in reverse.
- `stage`: what one stage saves in the forward pass, and the steps of its backward pass.
- `stage_launches`: how those steps launch, for a dense, grouped or convolution stage.
- `operand_grads`: the dgrad and wgrad matmuls.
- `fp8_gradients`: has an fp8 stage's backward Program quantize the accumulators' gradients.
- `conv_grads`: the dgrad and wgrad of a convolution.
"""
