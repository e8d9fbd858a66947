"""`ef.chain`."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args.conv_stage import ConvStage, as_products
from epifuse.dispatch.args.stage import Stage
from epifuse.dispatch.eager import run_chain_eagerly
from epifuse.plan.config import Config


def chain(
    a: torch.Tensor | Sequence[torch.Tensor],
    *stages: Stage | ConvStage,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    config: Config | None = None,
) -> Any:
    """Run fused products in turn. Each one's first result, in `a`'s dtype, is the next one's `a`.

    Unlike separate calls, two stages may share one kernel, and in the backward pass each
    activation's gradient is the epilogue of the product that follows it.

    Args:
        a: As in `ef.matmul`, or `ef.conv2d`'s `x`.
        *stages: An `ef.Stage` for each product, or an `ef.ConvStage` for each convolution.
        out_dtype: The dtype of each result that is returned, or one for all the floating ones.
        config: Overrides for the planner, at every stage.

    Returns:
        The last stage's first result. If the stages have others, a tuple of that and then those,
        in the order of the stages.

    Example:
        >>> up = ef.Stage(w1.T, lambda acc, bias: F.gelu(acc + bias), b1)
        >>> y = ef.chain(x, up, ef.Stage(w2.T, torch.add, b2))
    """
    a, products = as_products(a, stages)
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, products, None, out_dtype, config)
    return run_chain_eagerly(a, products, out_dtype, config)
