"""The "collective" algorithm: an fp32 matmul, the backend's all-reduce, and then the epilogue."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epifuse.autodiff.specialize import matmul_program
from epifuse.dispatch.args.operands import matmul_sizes
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.dispatch.run.quantized_copies import empty_operands
from epifuse.ir.graph import COLUMNS, Builder, Node, Program
from epifuse.plan.config import Config
from epifuse.routes.fused_allreduce import digest
from epifuse.torch_compat import assert_async

_MISMATCH = (
    "The ranks' calls of matmul_all_reduce do not match. Only K may differ between them, and "
    "every rank must make the same calls, in the same order."
)


def run_collectively(
    program: Program,
    operands: list[Tensor],
    tensors: list[Tensor],
    scalars: Sequence[Any],
    config: Config,
    group: dist.ProcessGroup,
    timeout_s: float,
) -> list[Tensor]:
    """Run `program` with each accumulator summed over the ranks, and return its results.

    The epilogue runs on its own, with empty operands, and reads the sums as extra tensors.
    """
    (rows, widths), device = matmul_sizes(operands), operands[0].device
    epilogue, sources = _after_sums(program, len(rows))
    shapes, in_order = [(*rows, widths[source]) for source in sources], bool(config.batch_invariant)
    order = " in a fixed order" if in_order else ""
    request = f"sums of shapes {shapes}{order}"
    request += f", under epilogue {digest(program.nodes, program.results).hex()}"
    _check_ranks_agree(request, group, device, timeout_s)
    sums = []
    for source in sources:
        pair = operands[2 * source : 2 * source + 2]
        row_axes = len(matmul_sizes(pair)[0])
        matmul = matmul_program(row_axes, widths[source], torch.float32, adds=False)
        (part,) = run_program(matmul, pair, [], [], config)
        sums.append(_summed(part, group, in_order).expand(*rows, -1))
    a = empty_operands(rows, 0, device)[0]
    empties = [operand for width in widths for operand in (a, a.new_empty(0, width))]
    return run_program(epilogue, empties, tensors + sums, scalars, config)


def share_seed(seed: Tensor, group: dist.ProcessGroup, timeout_s: float) -> None:
    """Overwrite `seed` with rank 0's. Every rank draws a seed, to keep the generators in step."""
    _check_ranks_agree("a seed", group, seed.device, timeout_s)
    dist.broadcast(seed, group=group, group_src=0)


def _check_ranks_agree(
    request: str, group: dist.ProcessGroup, device: torch.device, timeout_s: float
) -> None:
    """Raise unless every rank arrives with the same `request`, which no backend checks itself."""
    signature = _signature(request, device)
    highest, options = signature.clone(), dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(seconds=timeout_s)  # type: ignore[assignment]
    try:
        group.allreduce([highest], options).wait()
    except RuntimeError as error:
        raise RuntimeError(
            f"A rank has failed, or did not reach matmul_all_reduce within {timeout_s:g} s. "
            "Every rank of the group must make the same calls, in the same order."
        ) from error
    if device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(group):
        assert_async((highest == signature).all(), _MISMATCH)  # the host need not wait
    elif not torch.equal(highest, signature):
        raise ValueError(f"{_MISMATCH} Rank {group.rank()} came for {request}.")


@functools.cache  # never evicted, since a CUDA graph may read the tensor
def _signature(request: str, device: torch.device) -> Tensor:
    """Return a hash of `request`, and its negative.

    The maximum of this pair over the ranks equals a rank's own pair only if all the hashes agree.
    """
    hashed = int.from_bytes(digest(request)[:7])
    return torch.tensor([hashed, -hashed], device=device)


def _summed(part: Tensor, group: dist.ProcessGroup, in_order: bool) -> Tensor:
    """Sum `part` over the ranks.

    An all-reduce adds each element in an order that depends on its position in the buffer. With
    `in_order`, the parts are gathered and added in rank order instead.
    """
    if not part.numel():
        return part
    if not in_order:
        dist.all_reduce(part, group=group)
        return part
    parts = [torch.empty_like(part) for _ in range(group.size())]
    dist.all_gather(parts, part, group=group)
    return functools.reduce(Tensor.add_, parts)


@functools.lru_cache(maxsize=1024)
def _after_sums(program: Program, rank: int) -> tuple[Program, tuple[int, ...]]:
    """Rewrite `program` to read its accumulators from tensors appended to its arguments.

    `rank` is the number of row axes. Also returns the indices of the accumulators that are read.
    """
    sources = tuple(sorted({node.source for _, node in program.find("acc")}))
    axes = tuple(range(-rank - 1, -1))

    def rewrite(builder: Builder, _: int, node: Node) -> int:
        if node.op != "acc":
            return builder.add(node)
        tensor_index = len(program.tensors) + sources.index(node.source)
        return builder.add(node._replace(op="input", source=tensor_index, axes=(*axes, COLUMNS)))

    sums = ((*axes, program.widths[source]) for source in sources)
    return replace(program.rewritten(rewrite), tensors=(*program.tensors, *sums)), sources
