"""The PyTorch operators that hold epifuse's matmuls, for a selective-checkpointing policy."""

import torch

import epifuse.dispatch.chain_op
import epifuse.loss.op  # noqa: F401 (these imports define the operators)
from epifuse.torch_compat import OpOverload

MATMUL_OPS: tuple[OpOverload, ...] = (
    torch.ops.epifuse.matmul.default,
    torch.ops.epifuse.chain.default,
    torch.ops.epifuse.linear_cross_entropy.default,
)
