"""A traced stage of a chain, and its slice of the chain's tensors and scalars.

Autograd and the custom operators take flat lists, so a chain keeps all its tensors in one list and
all its scalars in another. `split_by_stage` and `scalars_by_stage` take those lists apart.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeVar

import torch

from epifuse.dispatch.args.group_indices import Indices, grouped
from epifuse.dispatch.args.operands import as_if_converted
from epifuse.dispatch.args.precision import Precision
from epifuse.dispatch.args.shapes import call_sizes, result_shapes
from epifuse.dispatch.args.stage import GradQuant
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.dispatch.run.moe_rows import summed_rows
from epifuse.ir.graph import ConvParams, Program, frozen
from epifuse.ir.joint_graph import JointGraph
from epifuse.ir.passes.conv import with_conv_params
from epifuse.plan.config import Config

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class TracedStage:
    """Everything about one stage except its tensors and scalars.

    Stages compare by identity, which makes them cheap cache keys. `stages_text` stores the fields
    in this order.
    """

    program: Program
    # None unless a tensor of this stage or an earlier one required grad.
    joint_graph: JointGraph | None
    a_indices: tuple[int, ...]  # for each matmul, the index of its A among the stage's distinct A's
    scalar_count: int
    accumulates: tuple[bool, ...]  # for each matmul, whether its B has a `b_into` buffer
    recomputes: bool  # `Grad.recompute`
    grad_quant: GradQuant | None  # how the backward matmuls quantize their operands
    # Which fields of Indices are present, if the stage is grouped.
    has_indices: tuple[bool, ...] = ()
    per_group: tuple[int, ...] = ()  # the epilogue's tensors that are marked with `ef.per_group`
    keeps_groups: bool = False  # the rows are those of the previous stage, in the same groups
    conv_params: ConvParams | None = None
    precision: Precision | None = None  # see `Fp8Stage`

    def operands(self, lefts: Sequence[Item], rights: Sequence[Item]) -> list[Item]:
        """Interleave the distinct A's (`lefts`) and the B's (`rights`) into the operands."""
        pairs = zip(self.a_indices, rights, strict=True)
        return [operand for a_index, b in pairs for operand in (lefts[a_index], b)]

    def bound(
        self, program: Program, lefts: Sequence[torch.Tensor], stage_args: "StageArgs"
    ) -> tuple[Program, list[torch.Tensor], list[torch.Tensor]]:
        """The Program, operands and tensors for `run_program`, with any grouping or convolution.

        `program` is the stage's own Program, or a version of it that also stores values for the
        backward pass. Until an fp8 stage's operands are quantized, they serve only for their sizes.
        """
        operands, tensors = self.operands(lefts, stage_args.rights), stage_args.tensors
        if self.precision:  # under autocast, their dtypes may differ
            operands = as_if_converted(operands, operands[0].dtype)
        if indices := stage_args.indices:
            scatter = () if indices.extent is None else (indices.scatter, indices.extent)
            program, tensors = grouped(
                *(program, tensors, indices.offsets, indices.gather),
                scatter=scatter,
                per_group=self.per_group,
                scattered=len(self.program.results) if scatter else 0,
            )
        return with_conv_params(program, self.conv_params), operands, tensors

    def run(
        self,
        program: Program,
        lefts: Sequence[torch.Tensor],
        stage_args: "StageArgs",
        scalars: Sequence[Any],
        config: Config,
    ) -> list[torch.Tensor]:
        return stage_args.summed(
            run_program(*self.bound(program, lefts, stage_args), scalars, config)
        )

    def placeholder(self, lefts: Sequence[torch.Tensor], stage_args: "StageArgs") -> torch.Tensor:
        """An unfilled tensor with the first result's dtype and shape, to plan the next stage."""
        program, operands, tensors = self.bound(self.program, lefts, stage_args)
        inputs = operands + tensors
        shape = result_shapes(program, inputs, call_sizes(program, inputs))[0]
        if stage_args.indices and stage_args.indices.scatter_inverse is not None:
            shape = stage_args.indices.scatter_inverse.shape[0], *shape[1:]
        return torch.empty((), dtype=program.results[0].dtype, device=inputs[0].device).expand(
            shape
        )

    def indices(self, items: Iterator[Any]) -> Indices | None:
        """Take one of `items` for each index tensor that the stage has."""
        if not self.has_indices:
            return None
        return Indices(*[next(items) if is_present else None for is_present in self.has_indices])


class StageArgs(NamedTuple):
    """One stage's slice of a chain's tensors, or of any list that has an item for each tensor.

    The chain's flat list has these fields in this order, stage after stage, without the Nones.
    """

    # The distinct A's. Empty after the first stage, as A is then the previous result.
    lefts: list[Any]
    rights: list[Any]  # the B of each matmul
    tensors: list[Any]  # the epilogue's tensors, and then any seed
    buffers: list[Any]  # the `b_into` of each matmul, or None
    indices: Indices | None = None

    def summed(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """Sum the first result's rows by target, if the stage's `scatter` is an `Inverted`."""
        if self.indices and self.indices.scatter_inverse is not None:
            results[0] = summed_rows(results[0], self.indices.scatter_inverse)
        return results


def split_by_stage(stages: Sequence[TracedStage], items: Sequence[Any]) -> Iterator[StageArgs]:
    """Yield each stage's slice of `items`, which has one item for each of the chain's tensors."""
    rest = iter(items)
    for position, stage in enumerate(stages):
        counts = max(stage.a_indices) + 1 if position == 0 else 0, len(stage.a_indices)
        lefts, rights, tensors = ([*islice(rest, n)] for n in (*counts, len(stage.program.tensors)))
        buffers = [next(rest) if has_buffer else None for has_buffer in stage.accumulates]
        yield StageArgs(lefts, rights, tensors, buffers, stage.indices(rest))


def scalars_by_stage(stages: Sequence[TracedStage], scalars: Sequence[Any]) -> list[list[Any]]:
    """For each stage, its scalars followed by those of the later stages, which it never reads.

    Each list is thus a suffix of `scalars`, as `launch_replay` requires.
    """
    starts = accumulate((stage.scalar_count for stage in stages[:-1]), initial=0)
    return [[*scalars[start:]] for start in starts]


def stages_text(stages: Sequence[TracedStage]) -> str:
    """The JSON that represents `stages` in compiled and exported graphs."""
    return json.dumps(
        [
            [
                *(stage.program.text, stage.joint_graph and stage.joint_graph.text),
                *(stage.a_indices, stage.scalar_count, stage.accumulates),
                *(stage.recomputes, stage.grad_quant),
                *(stage.has_indices, stage.per_group, stage.keeps_groups, stage.conv_params),
                stage.precision,
            ]
            for stage in stages
        ]
    )


@functools.lru_cache(maxsize=1024)
def stages_from_text(text: str) -> tuple[TracedStage, ...]:
    """Parse the JSON of `stages_text`. Cached, so that one text keeps giving the same objects."""
    stages = []
    for program, joint_graph, *rest in frozen(json.loads(text)):
        programs = Program.from_text(program), joint_graph and JointGraph.from_text(joint_graph)
        stage = TracedStage(*programs, *rest)  # release 0.1.0 stored no `precision`
        conv_params = stage.conv_params and ConvParams(*stage.conv_params)
        stages.append(replace(stage, conv_params=conv_params))
    return tuple(stages)
