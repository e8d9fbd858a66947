"""A traced stage whose forward Program sums over the ranks, and the choice of its algorithm.

The backward pass is that of an ordinary stage, and needs no communication. It reads only what was
saved of the whole sum, and the results' gradients, which are the same on every rank.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from epifuse.dispatch.args.operands import matmul_sizes
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.launch_replay import Launcher, launched
from epifuse.dispatch.run.program_handle import sized
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage
from epifuse.distributed.collective import run_collectively
from epifuse.distributed.fused import FusedCall, are_raw_int8, why_unfusable
from epifuse.distributed.group_state import Node
from epifuse.distributed.layouts import dense_arguments, dense_batches
from epifuse.ir.graph import Program
from epifuse.ir.passes.int32_accumulate import with_int32_accumulators
from epifuse.plan.config import Config
from epifuse.plan.fusion.allreduce import prefers_two_shots

Algorithm = Literal["one_shot", "two_shot", "collective"]


class Exchange(NamedTuple):
    """How one call sums over the ranks: its group, the algorithm asked for, and its timeout."""

    group_ref: weakref.ref[dist.ProcessGroup]  # weak, so that cached calls do not keep sockets open
    node: Node | None  # None if "collective" was asked for, or the operands are not on a GPU
    algorithm: Algorithm | None
    timeout_s: float

    @property
    def group(self) -> dist.ProcessGroup:
        group = self.group_ref()
        assert group
        return group

    def chosen(self, program: Program, operands: list[Tensor], config: Config) -> Algorithm:
        """Choose the algorithm, using only facts that are the same on every rank."""
        if self.algorithm == "collective":
            return self.algorithm
        rows, widths = matmul_sizes(operands)
        reason = why_unfusable(program, operands, rows, config)
        reason = reason or (self.node.why_unsupported if self.node else "the tensors are on no GPU")
        if self.algorithm and reason:
            raise ValueError(
                f"algorithm={self.algorithm!r} is impossible, because {reason}. "
                "Leave `algorithm` out, or use 'collective'."
            )
        if self.algorithm:
            return self.algorithm
        if reason or not (self.node and self.node.is_fast):
            return "collective"
        sum_bytes = math.prod(rows) * sum(widths) * torch.float32.itemsize
        return "two_shot" if prefers_two_shots(self.group.size(), sum_bytes) else "one_shot"

    def launcher(
        self, program: Program, operands: list[Tensor], tensors: list[Tensor], config: Config
    ) -> Launcher:
        """Return a function that runs `program` on tensors with the layouts of those given."""
        _refuse_integer_sums(program, operands)
        program, count, node = sized(program, operands + tensors), len(operands), self.node
        algorithm = self.chosen(program, operands, config)

        def collective(inputs: list[Tensor], scalars: Sequence[Any], _: Any) -> list[Tensor]:
            call = program, inputs[:count], dense_arguments(inputs[count:]), scalars, config
            return run_collectively(*call, self.group, self.timeout_s)

        def dense(inputs: list[Tensor]) -> list[Tensor]:
            return dense_batches(inputs[:count]) + dense_arguments(inputs[count:])

        if node is None or algorithm == "collective":
            return collective
        options = node.peers(self.group, self.timeout_s), algorithm == "two_shot", self.timeout_s
        call = FusedCall(program, dense(operands + tensors), config, *options)

        def fused(inputs: list[Tensor], scalars: Sequence[Any], _: Any) -> list[Tensor]:
            node.wait_for_last_call()
            return call(dense(inputs), scalars)

        return fused


def _refuse_integer_sums(program: Program, operands: list[Tensor]) -> None:
    """Raise if `program` needs exact int32 sums, since the ranks add their sums in fp32."""
    raw = map(are_raw_int8, operands[::2], operands[1::2])
    if (
        with_int32_accumulators(program, [source for source, is_raw in enumerate(raw) if is_raw])
        is not program
    ):
        raise NotImplementedError(
            "The ranks' sums meet in fp32, which would round an integer result of int8 operands. "
            "Ask for a float result with `out_dtype`."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedRankStage(TracedStage):
    """A `TracedStage` whose accumulators are summed over the ranks before the epilogue."""

    exchange: Exchange
    draws: bool  # the epilogue draws random numbers, from a seed that is its last tensor

    def run(
        self,
        program: Program,
        lefts: Sequence[Tensor],
        share: StageArgs,
        scalars: Sequence[Any],
        config: Config,
    ) -> list[Tensor]:
        operands = self.operands(lefts, share.rights)
        inputs = operands + share.tensors
        prepare = functools.partial(
            self.exchange.launcher, program, operands, share.tensors, config
        )
        launcher = call_cache.find_or_prepare((self, program, config), inputs, prepare)
        return launched(launcher, inputs, scalars)


@functools.lru_cache(maxsize=4096)
def over_ranks(stage: TracedStage, exchange: Exchange) -> TracedRankStage:
    """Return a copy of `stage` that sums over the ranks as `exchange` says."""
    values = {field.name: getattr(stage, field.name) for field in fields(stage)}
    return TracedRankStage(**values, exchange=exchange, draws=any(stage.program.find("philox")))
