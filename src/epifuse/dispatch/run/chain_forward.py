"""A chain's forward pass when nothing is saved for a backward pass.

Two consecutive stages run as one back-to-back (b2b) kernel where the planner prefers that.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.b2b_call import B2bCall, b2b_call
from epifuse.dispatch.run.fp8_stages import Fp8Forward
from epifuse.dispatch.run.launch_replay import Replay, launched, replay_for
from epifuse.dispatch.run.matmul_op import is_traced, plain_scalars
from epifuse.dispatch.run.prepared_call import Call
from epifuse.dispatch.run.program_handle import sized
from epifuse.dispatch.run.traced_stage import (
    StageArgs,
    TracedStage,
    scalars_by_stage,
    split_by_stage,
)
from epifuse.ir.passes.conv import with_conv_params
from epifuse.plan.config import Config
from epifuse.routes.bind.report import Plan

Tensors = list[torch.Tensor]


def _tensors(stage: TracedStage, lefts: Tensors, stage_args: StageArgs) -> Tensors:
    return stage.operands(lefts, stage_args.rights) + stage_args.tensors


def _find_b2b(
    stages: Sequence[TracedStage],
    args_by_stage: Sequence[StageArgs],
    lefts: Tensors,
    config: Config,
) -> tuple[B2bCall, Tensors, Tensors] | None:
    """The b2b call for the first two `stages` and their tensors, or None to run them apart."""
    if len(stages) < 2 or config.back_to_back is False or stages[0].precision:
        return None
    if args_by_stage[0].indices or args_by_stage[1].indices:
        if config.back_to_back:
            raise ValueError(f"{config} is impossible: the back-to-back kernel has no groups.")
        return None
    first, placeholder = (
        _tensors(stages[0], lefts, args_by_stage[0]),
        stages[0].placeholder(lefts, args_by_stage[0]),
    )
    second = _tensors(stages[1], [placeholder], args_by_stage[1])

    def prepare() -> tuple[B2bCall | None]:  # a tuple, so that a cached None differs from a miss
        first_program, second_program = (
            sized(with_conv_params(stage.program, stage.conv_params), tensors)
            for stage, tensors in zip(stages, (first, second), strict=False)
        )
        return (b2b_call(first_program, second_program, first, second, config),)

    (call,) = call_cache.find_or_prepare(("b2b", *stages[:2], config), first + second, prepare)
    return (call, first, second) if call else None


def _run_b2b(
    call: B2bCall,
    first: Tensors,
    second: Tensors,
    scalars: Sequence[Any],
    stages: Sequence[TracedStage],
) -> Tensors:
    """Return the second stage's first result, and then the other results of both stages."""
    count, skipped = len(first), stages[0].scalar_count

    def launcher(tensors: Tensors, scalars: Sequence[Any], _: Any) -> Tensors:
        others, results = call(tensors[:count], tensors[count:], scalars, scalars[skipped:])
        return [results[0], *others, *results[1:]]

    # The intermediate's slots are never read, so any tensor will do there.
    filled = [first[0] if tensor is second[0] else tensor for tensor in second]
    return launched(launcher, unwrapped(first + filled), scalars)


def run_chain_forward(
    stages: Sequence[TracedStage],
    tensors: Tensors,
    scalars: Sequence[Any],
    config: Config,
    replay: Replay | None = None,
) -> Tensors:
    """Run a chain without autograd, replaying the launches of an earlier call if there was one.

    Returns the last stage's first result, and then the other results of every stage. A caller that
    has already looked up the chain and its layouts passes their `replay`.
    """
    if replay is None:
        if is_traced(tensors):
            return run_stages(stages, tensors, scalars, config, allow_b2b=False)
        replay = replay_for((*stages, config, tensors[0].shape, tensors[1].shape), tensors)
        scalars = scalars and plain_scalars(scalars)
    return replay.run([*tensors], scalars, _launch_stages, stages, scalars, config)[0]


def _launch_stages(
    tensors: Tensors, stages: Sequence[TracedStage], scalars: Sequence[Any], config: Config
) -> tuple[Tensors, None]:
    return run_stages(stages, tensors, scalars, config, allow_b2b=True), None


def run_stages(
    stages: Sequence[TracedStage],
    tensors: Tensors,
    scalars: Sequence[Any],
    config: Config,
    allow_b2b: bool,
) -> Tensors:
    """Choose and launch the kernels of each stage in turn. Returns as `run_chain_forward` does."""
    args_by_stage, stage_scalars = (
        list(split_by_stage(stages, tensors)),
        scalars_by_stage(stages, scalars),
    )
    lefts, others, at = args_by_stage[0].lefts, [], 0
    fp8 = Fp8Forward([False] * len(stages)) if stages[0].precision else None
    while at < len(stages):
        if b2b := allow_b2b and _find_b2b(stages[at:], args_by_stage[at:], lefts, config):
            results = _run_b2b(*b2b, stage_scalars[at], stages[at:])
        else:
            stage = stages[at]
            run = fp8.run if fp8 else type(stage).run
            results = run(stage, stage.program, lefts, args_by_stage[at], stage_scalars[at], config)
        lefts, at = results[:1], at + (2 if b2b else 1)
        others += results[1:]
    return lefts + others


def joined_plan(plans: Sequence[Plan], stage_count: int, config: Config) -> Plan:
    """Merge the plans of a chain's stages into the one Plan that `ef.explain` reports."""
    if len(plans) == 1:
        return plans[0]
    # The stages' Configs differ, so only what they have in common can be passed back as `config`.
    back_to_back = None if len(plans) < stage_count else False
    return Plan(
        plans[0].route,
        tuple(kernel for plan in plans for kernel in plan.kernels),
        dataclasses.replace(config, back_to_back=config.back_to_back or back_to_back),
        sum(plan.workspace_bytes for plan in plans),
        tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
    )


def plan_stages(stages: Sequence[TracedStage], tensors: Tensors, config: Config) -> Iterator[Plan]:
    """Yield a Plan for each stage, or for each two stages that share a b2b kernel.

    An intermediate counts as workspace of the plan that writes it.
    """
    args_by_stage = list(split_by_stage(stages, tensors))
    lefts, at = args_by_stage[0].lefts, 0
    while at < len(stages):
        if b2b := _find_b2b(stages[at:], args_by_stage[at:], lefts, config):
            plan, lefts, at = b2b[0].route.plan(), b2b[2][:1], at + 1
        else:
            program, operands, epilogue_tensors = stages[at].bound(
                stages[at].program, lefts, args_by_stage[at]
            )
            plan = Call(
                program, operands + epilogue_tensors, [None] * len(program.results), config
            ).route.plan()
        if at + 1 < len(stages):
            placeholder = stages[at].placeholder(lefts, args_by_stage[at])
            lefts = [
                torch.empty(placeholder.shape, dtype=placeholder.dtype, device=placeholder.device)
            ]
            plan = dataclasses.replace(plan, workspace_bytes=plan.workspace_bytes + lefts[0].nbytes)
        yield plan
        at += 1
