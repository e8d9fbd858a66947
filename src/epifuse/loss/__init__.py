"""`ef.linear_cross_entropy`: a linear layer and its loss, without storing all the logits.

- `api.py`: the public function, and the checks of its arguments.
- `op.py`: the PyTorch operators and their autograd formula.
- `stored_op.py`: the backend's operator for when it holds as much as the logits.
- `exponentials.py`: the launches that give gradients in bf16, without label smoothing.
- `chunks.py`: the chunks of tokens, and the matmuls of every other call.
- `epilogues.py`: the epilogues that compute the loss and the gradient of the logits.
"""
