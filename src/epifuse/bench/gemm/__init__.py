"""The benchmark families for single matmuls and short chains.

- `dense.py`: large 16-bit matmuls, against cuBLAS.
- `linear.py`: the forward and backward matmuls of transformers' linear layers.
- `epilogues.py`: a transformer's epilogues, and those of `ef.fusions`.
- `decode.py`: small M, as in token generation.
- `medium_m.py`: a few hundred rows.
- `small_outputs.py`: weight gradients with a long K, and batches of small matrices.
- `random_shapes.py`: the planner's choices on random shapes.
- `formats.py`: 8-bit and 2:4 sparse operands.
- `weight_only.py`: 4-bit weights beside few rows, against Humming.
- `block_fp8.py`: the fp8 matmuls of a training step, against DeepGEMM.
- `quantizer.py`: the kernel that makes fp8 copies for training.
- `back_to_back.py`: two matmuls in one kernel.
"""
