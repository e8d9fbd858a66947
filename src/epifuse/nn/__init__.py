"""Modules with fused epilogues, whose state dicts match those of their PyTorch equivalents.

- `linear.py`: `Linear`, and helpers that the other modules share.
- `mlp.py`: `MLP` and `GatedMLP`.
- `pointwise.py`: tells whether an fp8 layer can fuse its activation.
- `loss.py`: `LinearCrossEntropy`.
- `moe.py`: `MoE` and its router.
- `experts.py`: the experts of an `MoE`, as two grouped matmuls.
- `expert_checkpoints.py`: loading of expert weights from the common checkpoint layouts.
- `patch_detection.py`: checks that a function of transformers has not been patched.
"""

from epifuse.nn.linear import Linear
from epifuse.nn.loss import LinearCrossEntropy
from epifuse.nn.mlp import MLP, GatedMLP
from epifuse.nn.moe import MoE

__all__ = ["MLP", "GatedMLP", "Linear", "LinearCrossEntropy", "MoE"]
