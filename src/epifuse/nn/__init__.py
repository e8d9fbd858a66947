"""Modules with fused epilogues, whose state dicts are those of their PyTorch equivalents."""

from epifuse.nn.linear import Linear
from epifuse.nn.loss import LinearCrossEntropy
from epifuse.nn.mlp import MLP, GatedMLP
from epifuse.nn.moe import MoE

__all__ = ["MLP", "GatedMLP", "Linear", "LinearCrossEntropy", "MoE"]
