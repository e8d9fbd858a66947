"""`ef.MATMUL_OPS`, the operators that a selective-checkpointing policy treats as matmuls."""

import torch

import epifuse.dispatch.graph_calls
import epifuse.loss.log_probs_op
import epifuse.loss.op  # noqa: F401 (these imports define the operators)
from epifuse.torch_compat import OpOverload

MATMUL_OPS: tuple[OpOverload, ...] = (
    torch.ops.epifuse.matmul.default,
    torch.ops.epifuse.chain.default,
    torch.ops.epifuse.linear_cross_entropy.default,
    torch.ops.epifuse.token_log_probs.default,
)
"""The PyTorch operators that contain epifuse's matmuls.

A selective activation checkpointing policy that saves the results of matmuls should list these
beside `torch.ops.aten.mm.default` and its relatives.
"""
