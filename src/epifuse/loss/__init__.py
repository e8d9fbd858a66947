"""`ef.linear_cross_entropy` and `ef.token_log_probs`, which never store all the logits.

- `api.py`: the public functions, and the checks of their arguments.
- `op.py`: the loss's PyTorch operators and their autograd formula.
- `stored_op.py`: the backend's operator for when it holds as much as the logits.
- `log_probs_op.py`: the log-probabilities' operators and their autograd formula.
- `log_probs.py`: the matmuls that give the log-probabilities and their gradients.
- `exponentials.py`: the launches that give the loss's gradients in bf16, without label smoothing.
- `chunks.py`: the chunks of tokens, and the matmuls of every other loss.
- `epilogues.py`: the epilogues that compute the results and the gradient of the logits.
"""
