"""Record each stage of a chain, and find its Link."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from epifuse.memo import Memo
from epifuse.ops import checks
from epifuse.ops.autograd import run_with_grad
from epifuse.ops.call import signature
from epifuse.ops.chain_op import run_as_op
from epifuse.ops.custom_op import copied_out, graph_numbers, is_traced, traced_with_symbols
from epifuse.ops.forward import run_links
from epifuse.ops.link import Link
from epifuse.ops.operands import paired, under_autocast
from epifuse.ops.recording import (
    Epilogue,
    blank_seed,
    checked_trace,
    draw_seed,
    identity,
    is_transformed,
    record,
    stored,
    traced,
)
from epifuse.ops.stage import Stage, buffers_of
from epifuse.plan.config import Config
from epifuse.program.assembly import Assembly, assembled
from epifuse.program.record import Tape
from epifuse.program.trace import Trace

DEFAULT_CONFIG = Config()


class _Place(NamedTuple):
    """Where a stage stands in its chain."""

    out_dtype: Any  # the chain's
    others_before: int  # results of the earlier stages that are returned
    is_last: bool
    differentiates: bool


class _Found(NamedTuple):
    link: Link
    draws: bool
    stand_in: torch.Tensor | None  # for the next stage's A
    constant_slots: tuple[int, ...]  # the numbers whose values are part of the Link


_found: Memo[_Found] = Memo(4096)


class Linked:
    """A chain's stages so far, with all their tensors and numbers."""

    def __init__(self, out_dtype: Any, symbolic: bool, draws: bool = True) -> None:
        self.out_dtype = tuple(out_dtype) if type(out_dtype) is list else out_dtype
        self.symbolic, self.draws = symbolic, draws
        self.links: list[Link] = []
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.assemblies: list[tuple[Assembly, ...]] = []
        self.others, self.differentiates, self.single = 0, False, True

    def add(self, operands: list[torch.Tensor], tape: Tape, stage: Stage, is_last: bool) -> Any:
        """Returns a stand-in for the next stage's A."""
        if tape.assemblies and tape.assemblies[0].place == 0 and not is_last:
            raise NotImplementedError(
                "A quantised result cannot be the next stage's `a`. Return its `dequantize()`."
            )
        buffers = buffers_of(stage.grad, len(operands) // 2)
        if torch.is_grad_enabled() and not self.differentiates:
            accumulates = any(own is not None for own in buffers)
            self.differentiates = accumulates or requires_grad(operands + tape.tensors)
        place = _Place(self.out_dtype, self.others, is_last, self.differentiates)
        find = _find if self.symbolic else _remembered
        link, draws, stand_in, _ = find(operands, tape, stage, buffers, place, self.symbolic)

        if not self.links:
            self.tensors += {id(a): a for a in operands[::2]}.values()
        self.tensors += operands[1::2] + tape.tensors
        if draws:
            self.tensors.append((draw_seed if self.draws else blank_seed)(operands[0].device))
        self.tensors += [own for own in buffers if own is not None]
        if self.symbolic:
            programs = [link.program, *([link.derivative.program] if link.derivative else [])]
            self.numbers += graph_numbers(tape.numbers, programs)
        else:
            self.numbers += tape.numbers
        self.links.append(link)
        self.assemblies.append(tape.assemblies)
        self.others += tape.visible - 1
        self.single = tape.single and not self.others
        return stand_in

    def run(self, config: Config | None) -> list[torch.Tensor]:
        results = self._run(config)
        if not any(self.assemblies):
            return results
        (first, *rest), others = results, list[torch.Tensor]()
        for link, assemblies in zip(self.links, self.assemblies, strict=True):
            count = len(link.program.results) - 1
            last, *own = assembled([first, *rest[:count]], assemblies)
            rest, others = rest[count:], others + own
        return [last, *others]

    def _run(self, config: Config | None) -> list[torch.Tensor]:
        chain = self.links, self.tensors, self.numbers, config or DEFAULT_CONFIG
        if self.differentiates and not requires_grad(self.tensors):
            raise ValueError(
                "`b_into` was given, but no tensor of the call requires grad, so no backward pass "
                "would reach it. Make `b` require grad, or make the call under torch.no_grad()."
            )
        # An exported graph may later be run with grad, which only this operator notices.
        whole = len(self.links) > 1 or self.differentiates or torch.compiler.is_exporting()
        if self.symbolic and whole:
            return run_as_op(*chain)
        return run_with_grad(*chain) if self.differentiates else run_links(*chain)


def requires_grad(tensors: Sequence[Any]) -> bool:
    """What is not a tensor is refused later, with a better message."""
    return True in [getattr(tensor, "requires_grad", False) for tensor in tensors]


def linked(
    a: Any,
    stages: Sequence[Stage],
    out_dtype: Any,
    config: Config | None,
    symbolic: bool = False,
    draws: bool = True,
) -> Linked:
    """Unless it `draws` its seeds, the chain can only be planned."""
    checks.check_stages(stages)
    found = Linked(out_dtype, symbolic or is_traced(paired(a, stages[0].b)[:1]), draws)
    for position, stage in enumerate(stages, 1):
        checks.check_options(stage.f, stage.args, stage.grad, config)
        operands = under_autocast(paired(a, stage.b))
        tape = record(operands, _epilogue(stage), stage.args)
        a = found.add(operands, tape, stage, position == len(stages))
    if isinstance(out_dtype, tuple | list):
        checks.for_each_result("out_dtype", out_dtype, found.others + 1)
    return found


def run_alone(
    operands: list[torch.Tensor],
    tape: Tape,
    stage: Stage,
    out: Any,
    out_dtype: Any,
    config: Config | None,
    symbolic: bool,
) -> Any:
    """A chain of one stage that has been recorded already, and that may have an `out`."""
    if isinstance(out_dtype, tuple | list):
        checks.for_each_result("out_dtype", out_dtype, tape.visible)
    if out is not None:
        plain = traced_with_symbols(operands, tape, _epilogue(stage), stage.args)
        out_dtype = stored(plain, operands[0].dtype, out, out_dtype).result_dtypes[: tape.visible]
    found = Linked(out_dtype, symbolic)
    found.add(operands, tape, stage, is_last=True)
    results = copied_out(found.run(config), out)
    return results[0] if tape.single else tuple(results)


def _remembered(
    operands: list[torch.Tensor], tape: Tape, stage: Stage, buffers: Sequence[Any], *rest: Any
) -> _Found:
    try:
        key = (
            tuple(tape.steps),
            tape.results,
            _a_places(operands),
            rest,
            stage.grad is not None and stage.grad.recompute,
            torch.get_default_dtype(),
            *map(signature, [*operands, *tape.tensors, *buffers]),
        )
        known = _found.get(key)
    except (TypeError, RuntimeError):
        _find(operands, tape, stage, buffers, *rest)  # for a better message
        raise

    def variant(found: _Found) -> Any:
        return key, *(repr(tape.numbers[slot]) for slot in found.constant_slots)

    if known and known.constant_slots:
        known = _found.get(variant(known))
    if known is None or is_transformed():
        known = _found.put(key, _find(operands, tape, stage, buffers, *rest))
        if known.constant_slots:
            _found.put(variant(known), known)
    return known


def _epilogue(stage: Stage) -> Epilogue:
    return identity if stage.f is None else stage.f


def _a_places(operands: Sequence[torch.Tensor]) -> tuple[int, ...]:
    places: dict[int, int] = {}
    return tuple([places.setdefault(id(a), len(places)) for a in operands[::2]])


def _find(
    operands: list[torch.Tensor],
    tape: Tape,
    stage: Stage,
    buffers: Sequence[Any],
    place: _Place,
    symbolic: bool,
) -> _Found:
    epilogue, dtype = _epilogue(stage), operands[0].dtype
    plain = (traced_with_symbols if symbolic else checked_trace)(
        operands, tape, epilogue, stage.args
    )
    for b, buffer in zip(operands[1::2], buffers, strict=True):
        if buffer is not None:
            checks.check_buffer(buffer, b)
    joint = Trace(plain.program)
    if place.differentiates:
        wanted = tuple(tensor.requires_grad for tensor in tape.tensors)
        joint = (
            traced_with_symbols(operands, tape, epilogue, stage.args, wanted)
            if symbolic
            else traced(tape, epilogue, stage.args, wanted)
        )

    floating = [own.is_floating_point for own in plain.result_dtypes(dtype)]
    feeds = None if place.is_last else dtype
    dtypes = checks.stage_dtypes(place.out_dtype, floating, place.others_before, feeds)
    link = Link(
        stored(plain, dtype, None, dtypes),
        joint.derivative,
        _a_places(operands),
        len(tape.numbers),
        tuple(buffer is not None for buffer in buffers),
        stage.grad is not None and stage.grad.recompute,
    )
    stand_in = None if place.is_last else link.stand_in(operands)
    return _Found(link, plain.draws, stand_in, plain.constant_slots + joint.constant_slots)
