"""`ef.chain`: a sequence of fused matmuls or convolutions, planned and differentiated together."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args.conv_stage import ConvStage, as_matmul_stages
from epifuse.dispatch.args.stage import Stage
from epifuse.dispatch.eager import run_chain_eagerly
from epifuse.plan.config import Config


def chain(
    a: torch.Tensor | Sequence[torch.Tensor],
    *stages: Stage | ConvStage,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    config: Config | None = None,
) -> Any:
    """Run fused matmuls in sequence, passing each stage's first result to the next as its `a`.

    Each intermediate is rounded to `a`'s dtype. Unlike separate calls, a chain may run two stages
    in one kernel (a back-to-back GEMM). In the backward pass, each activation's gradient is
    computed in the epilogue of the next stage's input-gradient matmul.

    Args:
        a: The first stage's left operand, of shape (..., M, K), in any format of `ef.matmul`. For
            convolutions, the input images, of shape (N, C, H, W).
        *stages: An `ef.Stage` for each matmul, or an `ef.ConvStage` for each convolution. A stage
            holds a weight, an epilogue and the epilogue's arguments.
        out_dtype: The dtype of each returned result, or one dtype for all floating-point results.
        config: An `ef.Config` that overrides the planner's choices at every stage.

    Returns:
        The last stage's first result. If any epilogue has further results, a tuple of that tensor
        followed by the further results, in the order of the stages.

    Raises:
        UnsupportedEpilogue: If a stage's epilogue cannot be fused.

    Examples:
        >>> up = ef.Stage(w1.T, lambda acc, bias: F.gelu(acc + bias), b1)
        >>> y = ef.chain(x, up, ef.Stage(w2.T, torch.add, b2))
    """
    a, matmul_stages = as_matmul_stages(a, stages)
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, matmul_stages, out=None, out_dtype=out_dtype, config=config)
    return run_chain_eagerly(a, matmul_stages, out_dtype, config)
