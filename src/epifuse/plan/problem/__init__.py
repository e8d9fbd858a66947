"""What a call has to compute, with its sizes and strides, before any kernel is chosen.

- `layout`: a tensor's `Layout` as PyTorch has it, and its `View` as a kernel sees it.
- `quant_layout`: how a quantized operand's codes, scales and other parts are laid out.
- `addressing`: which views TMA can load and store.
- `problem`: the `Problem`, and the `Rewriter` that derives one Problem from another.
- `workspace`: temporary memory, and copies of operands that TMA cannot read.
- `elements`: the per-element computation that all standalone kernels share.
- `groups`: a grouped matmul's offsets, and each row's group for standalone kernels.
"""
