"""`ef.distributed.matmul_all_reduce`."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, get_args

import torch
import torch.distributed as dist

from epifuse.dispatch.args.stage import Stage
from epifuse.dispatch.trace_chain import linked
from epifuse.distributed.collective import share_seed
from epifuse.distributed.group_state import node_of
from epifuse.distributed.traced_stage import Algorithm, Exchange, over_ranks
from epifuse.plan.config import Config

DEFAULT_TIMEOUT = timedelta(minutes=10)
_ALGORITHMS = get_args(Algorithm)
_LONGEST_TIMEOUT_S = 2**21  # whose milliseconds still fit in an int32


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
    """Compute `epilogue(the sum over the ranks of a.float() @ b.float(), *args)` on every rank.

    Every rank of the group must make the call, and they all get the same bits. Gradients take the
    ranks' results for one value: `a` and `b` get their shard of its gradient, and `args` all of it.

    Args:
        a: This rank's columns, (..., M, K), as in `ef.matmul`. K may differ between the ranks.
        b: The matching rows, (K, N) or (..., K, N), or a tuple, as in `ef.matmul`.
        epilogue: As in `ef.matmul`. It sees the whole sum, in fp32.
        *args: Its other arguments, which must have the same values on every rank.
        group: The ranks. The default is all of them.
        algorithm: In "one_shot", the GEMM kernel reads every other GPU's sums. In "two_shot", it
            adds up a share of them, and then reads the other shares. "collective" is the backend's
            all-reduce, which works anywhere. The default goes by size and topology.
        out_dtype: As in `ef.matmul`.
        timeout: How long to wait for the other ranks. NCCL uses its group's own instead.
        config: Overrides for the planner, the same on every rank.

    Returns:
        A tensor, or a tuple of them if the epilogue returns one.

    Example:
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
    found = linked(a, [Stage(b, epilogue, *args)], out_dtype, config)
    if found.symbolic:
        raise NotImplementedError(
            "matmul_all_reduce cannot be exported, or run under a dispatch mode, whose graph would "
            "lose the sum over the ranks. Under torch.compile it runs between two graphs."
        )
    (link,), device = found.links, found.tensors[0].device
    if algorithm or group.size() > 1:
        may_fuse = device.type == "cuda" and algorithm != "collective"
        node = node_of(group, device, timeout_s) if may_fuse else None
        exchange = Exchange(weakref.ref(group), node, algorithm, timeout_s)
        found.links[0] = summing = over_ranks(link, exchange)
        if summing.draws:
            share_seed(found.tensors[-1], group, timeout_s)
    results = found.run(config)
    return results[0] if found.single else tuple(results)


def member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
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
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout={timeout!r} must be a datetime.timedelta.")
    seconds = timeout.total_seconds()
    if seconds < 1e-3:
        raise ValueError(f"timeout={timeout!r} must be a millisecond or more.")
    return min(seconds, _LONGEST_TIMEOUT_S)
