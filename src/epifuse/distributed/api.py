"""`ef.distributed.matmul_all_reduce`, and the checks of its options."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, get_args

import torch
import torch.distributed as dist

from epifuse.dispatch.args.stage import Stage
from epifuse.dispatch.trace_chain import trace_chain
from epifuse.distributed.collective import share_seed
from epifuse.distributed.group_state import node_of
from epifuse.distributed.traced_stage import Algorithm, Exchange, over_ranks
from epifuse.plan.config import Config

DEFAULT_TIMEOUT = timedelta(minutes=10)
_ALGORITHMS = get_args(Algorithm)
_LONGEST_TIMEOUT_S = 2**21  # so that the milliseconds fit in an int32


def matmul_all_reduce(
    a: torch.Tensor | Sequence[torch.Tensor],
    b: torch.Tensor | Sequence[torch.Tensor],
    epilogue: Callable[..., Any] | None = None,
    *args: Any,
    group: dist.ProcessGroup | None = None,
    algorithm: Algorithm | None = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    timeout: timedelta = DEFAULT_TIMEOUT,
    config: Config | None = None,
) -> Any:
    """Multiply each rank's shard of K, sum the results over the ranks, and apply an epilogue.

    Every rank gets `epilogue(total, *args)`, where `total` is the sum of the ranks'
    `a.float() @ b.float()`. Every rank of the group must make the call, and all get bitwise
    identical results.

    The backward pass treats the ranks' results as one replicated value. `a` and `b` get their
    shards of the gradient, and `args` get the whole gradient.

    Args:
        a: This rank's columns of the left operand, of shape (..., M, K), in a format of
            `ef.matmul`. K may differ between the ranks.
        b: The matching rows of the right operand, of shape (K, N) or (..., K, N). A tuple gives the
            epilogue one sum for each entry.
        epilogue: A pure PyTorch function `epilogue(acc, *args)` that returns a tensor or a tuple of
            tensors. `acc` is the fp32 sum over all the ranks. None is the identity.
        *args: The epilogue's other arguments, which must have the same values on every rank.
        group: The process group to sum over. The default is all the ranks.
        algorithm: How to sum. With "one_shot", the GEMM kernel reads every other GPU's partial
            sums. With "two_shot", each GPU's kernel adds up a share of the sums, and then reads the
            other shares. "collective" uses the backend's all-reduce, which works anywhere. The
            default depends on the result's size and on the links between the GPUs.
        out_dtype: The dtype of each result, or one dtype for all floating-point results. The
            defaults are those of `ef.matmul`.
        timeout: How long to wait for the other ranks. NCCL uses its group's timeout instead.
        config: An `ef.Config` that overrides the planner's choices, the same on every rank.

    Returns:
        A tensor, or a tuple of tensors if the epilogue returns a tuple.

    Raises:
        ValueError: If the `algorithm` that was asked for cannot run this call on these GPUs.
        RuntimeError: If there is no process group, or a rank does not arrive within `timeout`.
        NotImplementedError: Under `torch.export` or a dispatch mode.

    Examples:
        >>> y = ef.distributed.matmul_all_reduce(x_shard, w_shard.T, torch.add, bias)
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(matmul_all_reduce)(
            *(a, b, epilogue, *args),
            group=group,
            algorithm=algorithm,
            out_dtype=out_dtype,
            timeout=timeout,
            config=config,
        )
    group, timeout_s = member_of(group), checked_seconds(timeout)
    check_algorithm(algorithm)
    traced = trace_chain(a, [Stage(b, epilogue, *args)], out_dtype, config)
    if traced.symbolic:
        raise NotImplementedError(
            "matmul_all_reduce cannot be exported, or run under a dispatch mode, whose graph would "
            "lose the sum over the ranks. Under torch.compile it runs between two graphs."
        )
    (stage,), device = traced.stages, traced.tensors[0].device
    if algorithm or group.size() > 1:
        may_fuse = device.type == "cuda" and algorithm != "collective"
        node = node_of(group, device, timeout_s) if may_fuse else None
        exchange = Exchange(weakref.ref(group), node, algorithm, timeout_s)
        rank_stage = over_ranks(stage, exchange)
        traced.replace_stages([rank_stage])
        if rank_stage.draws:
            share_seed(traced.tensors[-1], group, timeout_s)
    results = traced.run()
    return results[0] if traced.single else tuple(results)


def member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """Return `group`, or the default group for None, after checking that this rank is in it."""
    if group is None and not dist.is_initialized():
        raise RuntimeError(
            "There is no process group. Call torch.distributed.init_process_group first."
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group={group!r} must be a ProcessGroup that this rank is in. For a DeviceMesh, pass "
            "its `get_group()`."
        )
    return group


def check_algorithm(algorithm: Any) -> None:
    if algorithm is not None and algorithm not in _ALGORITHMS:
        raise ValueError(f"algorithm={algorithm!r} must be None or one of {_ALGORITHMS}.")


def checked_seconds(timeout: Any) -> float:
    """Check `timeout`, and return it in seconds, capped at `_LONGEST_TIMEOUT_S`."""
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout={timeout!r} must be a datetime.timedelta.")
    seconds = timeout.total_seconds()
    if seconds < 1e-3:
        raise ValueError(f"timeout={timeout!r} must be a millisecond or more.")
    return min(seconds, _LONGEST_TIMEOUT_S)
