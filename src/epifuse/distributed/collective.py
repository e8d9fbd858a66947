"""`"collective"`: the products in fp32, the backend's all-reduce, and then the epilogue alone."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epifuse.autodiff.specialize import product_program
from epifuse.dispatch.args.operands import product_sizes
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.dispatch.run.standalone_quantize import empty_operands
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
    numbers: Sequence[Any],
    config: Config,
    group: dist.ProcessGroup,
    timeout_s: float,
) -> list[Tensor]:
    (rows, widths), device = product_sizes(operands), operands[0].device
    epilogue, sources = _after_sums(program, len(rows))
    shapes, in_order = [(*rows, widths[own]) for own in sources], bool(config.batch_invariant)
    need = f"sums of shapes {shapes}{' in a fixed order' * in_order}"
    need += f", under epilogue {digest(program.nodes, program.results).hex()}"
    _check_in(need, group, device, timeout_s)
    sums = []
    for source in sources:
        pair = operands[2 * source : 2 * source + 2]
        product = product_program(len(product_sizes(pair)[0]), widths[source], torch.float32, False)
        (part,) = run_program(product, pair, [], [], config)
        sums.append(_summed(part, group, in_order).expand(*rows, -1))
    a = empty_operands(rows, 0, device)[0]
    phantoms = [own for width in widths for own in (a, a.new_empty(0, width))]
    return run_program(epilogue, phantoms, tensors + sums, numbers, config)


def share_seed(seed: Tensor, group: dist.ProcessGroup, timeout_s: float) -> None:
    """Every rank has drawn one, so that their generators keep in step, and takes the first's."""
    _check_in("a seed", group, seed.device, timeout_s)
    dist.broadcast(seed, group=group, group_src=0)


def _check_in(need: str, group: dist.ProcessGroup, device: torch.device, timeout_s: float) -> None:
    """Fails unless every rank comes with the same need, which no backend checks."""
    own = _signature(need, device)
    highest, options = own.clone(), dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(seconds=timeout_s)  # type: ignore[assignment]
    try:
        group.allreduce([highest], options).wait()
    except RuntimeError as error:
        raise RuntimeError(
            f"A rank has failed, or did not reach matmul_all_reduce within {timeout_s:g} s. "
            "Every rank of the group must make the same calls, in the same order."
        ) from error
    if device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(group):
        assert_async((highest == own).all(), _MISMATCH)  # the host need not wait
    elif not torch.equal(highest, own):
        raise ValueError(f"{_MISMATCH} Rank {group.rank()} came for {need}.")


@functools.cache  # never dropped, since a CUDA graph may read it
def _signature(need: str, device: torch.device) -> Tensor:
    """A number and its negative, whose maxima are both a rank's own only if all agree."""
    number = int.from_bytes(digest(need)[:7])
    return torch.tensor([number, -number], device=device)


def _summed(part: Tensor, group: dist.ProcessGroup, in_order: bool) -> Tensor:
    """An all-reduce orders each element's sum by its place in the buffer."""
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
    """With the products that it reads as its last tensors, and which those are."""
    sources = tuple(sorted({node.source for _, node in program.find("acc")}))
    axes = tuple(range(-rank - 1, -1))

    def rewrite(builder: Builder, _: int, node: Node) -> int:
        if node.op != "acc":
            return builder.add(node)
        place = len(program.tensors) + sources.index(node.source)
        return builder.add(node._replace(op="input", source=place, axes=(*axes, COLUMNS)))

    sums = ((*axes, program.widths[source]) for source in sources)
    return replace(program.rewritten(rewrite), tensors=(*program.tensors, *sums)), sources
