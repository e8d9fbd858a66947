"""Tensor subclasses for quantized and K-blocked weights, and how they are imported and saved.

Each subclass wraps plain tensors, called its *parts*. Start with `qtensor`.

- `qtensor`: `QTensor`, a tensor that is stored as low-precision codes and their scales.
- `qtensor_ops`: what PyTorch's operators do with a QTensor.
- `qtensor_views`: the operators among those that slice and concatenate.
- `sharding`: what DDP, `fully_shard` and DTensor need. `flattened`: tensors in one broadcast.
- `straight_through`: builds a QTensor whose gradient passes to the unquantized value.
- `k_blocked`: `KBlocked`, a weight that is laid out so that each tile is contiguous.
- `subclass`: the base class and the view rules that both subclasses share.
- `importers`: converts GPTQ, AWQ, compressed-tensors and MXFP4 weights to a QTensor's parts.
- `schema`: the versioned description of a saved QTensor.
- `safetensors_io`: `ef.save_file` and `ef.load_file`.
- `atomic_write`: replaces a file only once its new content is complete.
- `numerics`: the arithmetic and bit layouts of the quantized formats, on plain tensors.
"""
