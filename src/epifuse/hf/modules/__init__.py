"""The fused forms of transformers' modules. Each is mixed in ahead of the module's own class.

- `projections`: linear layers.
- `weights`: weight quantization for inference.
- `deferred_matmul`: delays a projection until its residual is known.
- `attention`: Q, K and V in one call, with their norms and rotary embedding.
- `mlps`: an MLP as one chain.
- `experts`: the experts of a mixture as grouped matmuls.
- `norms`: RMS norms.
- `layers`: transformer layers, which supply the residuals.
- `decoders`: avoids building a causal mask under `torch.compile`.
- `heads`: the language-model head, fused with its loss.
"""
