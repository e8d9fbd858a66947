"""A chain's forward pass when nothing is saved, with two stages in one kernel where that wins."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from epifuse.dispatch.args.subclass_operands import unwrapped
from epifuse.dispatch.run.b2b_call import B2bCall, b2b_call
from epifuse.dispatch.run.launch_replay import launched, repeated
from epifuse.dispatch.run.matmul_op import is_traced, plain_numbers, sized
from epifuse.dispatch.run.prepared_call import Call, CallMemo, signature
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage, numbers_of, shares_of
from epifuse.ir.passes.conv import windowed
from epifuse.plan.config import Config
from epifuse.routes.bind.report import Plan
from epifuse.routes.select import allows_tf32

Tensors = list[torch.Tensor]

_pairs: CallMemo[list[B2bCall | None]] = CallMemo()


def _tensors(link: TracedStage, lefts: Tensors, share: StageArgs) -> Tensors:
    return link.operands(lefts, share.rights) + share.tensors


def _pair(
    links: Sequence[TracedStage], shares: Sequence[StageArgs], lefts: Tensors, config: Config
) -> tuple[B2bCall, Tensors, Tensors] | None:
    """One kernel for the first two of these stages, if that is chosen, and the tensors of each."""
    if len(links) < 2 or config.back_to_back is False:
        return None
    if shares[0].indices or shares[1].indices:
        if config.back_to_back:
            raise ValueError(f"{config} is impossible: the back-to-back kernel has no groups.")
        return None
    first, stand_in = _tensors(links[0], lefts, shares[0]), links[0].stand_in(lefts, shares[0])
    second = _tensors(links[1], [stand_in], shares[1])
    key = (*links[:2], config, allows_tf32(), *map(signature, first + second))
    known = _pairs.get(key)
    if known is None:
        one, other = (
            sized(windowed(link.program, link.window), own)
            for link, own in zip(links, (first, second), strict=False)
        )
        known = _pairs.put(key, [b2b_call(one, other, first, second, config)])
    return (known[0], first, second) if known[0] else None


def _run_pair(
    call: B2bCall,
    first: Tensors,
    second: Tensors,
    numbers: Sequence[Any],
    links: Sequence[TracedStage],
) -> Tensors:
    """The second stage's first result, and then the other ones of both."""
    count, skipped = len(first), links[0].number_count

    def launcher(tensors: Tensors, numbers: Sequence[Any], _: Any) -> Tensors:
        others, results = call(tensors[:count], tensors[count:], numbers, numbers[skipped:])
        return [results[0], *others, *results[1:]]

    # The intermediate's slots are never read, so any tensor will do there.
    filled = [first[0] if own is second[0] else own for own in second]
    return launched(launcher, unwrapped(first + filled), numbers)


def run_links(
    links: Sequence[TracedStage], tensors: Tensors, numbers: Sequence[Any], config: Config
) -> Tensors:
    """The last stage's first result, and then every stage's other ones."""
    if is_traced(tensors):
        return run_stages(links, tensors, numbers, config, pairs=False)
    values = plain_numbers(numbers)
    return repeated(
        (*links, config),
        [*tensors],
        values,
        lambda own: (run_stages(links, own, values, config, pairs=True), None),
    )[0]


def run_stages(
    links: Sequence[TracedStage],
    tensors: Tensors,
    numbers: Sequence[Any],
    config: Config,
    pairs: bool,
) -> Tensors:
    shares, each_numbers = list(shares_of(links, tensors)), numbers_of(links, numbers)
    lefts, others, at = shares[0].lefts, [], 0
    while at < len(links):
        if paired := pairs and _pair(links[at:], shares[at:], lefts, config):
            results = _run_pair(*paired, each_numbers[at], links[at:])
        else:
            results = links[at].run(links[at].program, lefts, shares[at], each_numbers[at], config)
        lefts, at = results[:1], at + 1 + bool(paired)
        others += results[1:]
    return lefts + others


def joined_plan(plans: Sequence[Plan], stage_count: int, config: Config) -> Plan:
    if len(plans) == 1:
        return plans[0]
    # The stages' own choices differ, so only what they share can be passed back.
    pairs = None if len(plans) < stage_count else False
    return Plan(
        plans[0].route,
        tuple(kernel for plan in plans for kernel in plan.kernels),
        dataclasses.replace(config, back_to_back=config.back_to_back or pairs),
        sum(plan.workspace_bytes for plan in plans),
        tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
    )


def plan_links(links: Sequence[TracedStage], tensors: Tensors, config: Config) -> Iterator[Plan]:
    """One for each stage, or for each pair that shares a kernel."""
    shares = list(shares_of(links, tensors))
    lefts, at = shares[0].lefts, 0
    while at < len(links):
        if paired := _pair(links[at:], shares[at:], lefts, config):
            plan, lefts, at = paired[0].route.plan(), paired[2][:1], at + 1
        else:
            program, operands, own = links[at].bound(links[at].program, lefts, shares[at])
            plan = Call(program, operands + own, [None] * len(program.results), config).route.plan()
        if at + 1 < len(links):
            stand_in = links[at].stand_in(lefts, shares[at])
            lefts = [torch.empty(stand_in.shape, dtype=stand_in.dtype, device=stand_in.device)]
            plan = dataclasses.replace(plan, workspace_bytes=plan.workspace_bytes + lefts[0].nbytes)
        yield plan
        at += 1
