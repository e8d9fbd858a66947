"""`ef.linear_cross_entropy`: a linear layer and its loss, without storing all the logits.

- `api.py`: the public function, and the checks of its arguments.
- `op.py`: the PyTorch operators and their autograd formula.
- `chunks.py`: the matmuls, which take one chunk of tokens at a time.
- `epilogues.py`: the epilogues that compute the loss and the gradient of the logits.
"""
