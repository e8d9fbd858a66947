"""Record each stage of a chain, and find its Link."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from epifuse.caching import Memo
from epifuse.dispatch.args import checks
from epifuse.dispatch.args.group_indices import (
    Indices,
    check_indices,
    check_per_group,
    stage_indices,
)
from epifuse.dispatch.args.operands import intermediate_dtype, paired, result_dtype, under_autocast
from epifuse.dispatch.args.stage import Stage, backward_options, buffers_of
from epifuse.dispatch.autograd.function import run_with_grad
from epifuse.dispatch.chain_op import run_as_op
from epifuse.dispatch.run.chain_forward import run_links
from epifuse.dispatch.run.matmul_op import (
    copied_out,
    graph_numbers,
    is_traced,
    run_program,
    traced_with_symbols,
)
from epifuse.dispatch.run.prepared_call import signature
from epifuse.dispatch.run.trace_call import (
    Epilogue,
    blank_seed,
    check_invariance,
    checked_trace,
    draw_seed,
    identity,
    outs_for,
    record,
    stored,
    traced,
)
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage, shares_of
from epifuse.dispatch.run.transposed_gemm import turned_if_fit
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.recorder import Surroundings, Tape
from epifuse.frontend.symbolic_sizes import example
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import Program
from epifuse.ir.passes.grouping import check_differentiable, check_groupable
from epifuse.lowering.subclass_results import FlattenSpec, assembled
from epifuse.plan.config import Config
from epifuse.torch_compat import is_transformed

DEFAULT_CONFIG = Config()


class _Place(NamedTuple):
    """Where a stage stands in its chain."""

    out_dtype: Any  # the chain's
    others_before: int  # results of the earlier stages that are returned
    feeds: torch.dtype | None  # that of the next stage's A, unless it is the last
    differentiates: bool
    keeps_groups: bool


class _Found(NamedTuple):
    link: TracedStage
    draws: bool
    stand_in: torch.Tensor | None  # for the next stage's A
    constant_slots: tuple[int, ...]  # the numbers whose values are part of the Link


_found: Memo[_Found] = Memo(4096)


class TracedChain:
    """A chain's stages so far, with all their tensors and numbers.

    A chain is split after a quantised intermediate. Each piece then has the one `before` it.
    """

    def __init__(
        self,
        out_dtype: Any,
        symbolic: bool,
        draws: bool = True,
        before: "TracedChain | None" = None,
    ) -> None:
        self.out_dtype = tuple(out_dtype) if type(out_dtype) is list else out_dtype
        self.symbolic, self.draws, self.before = symbolic, draws, before
        self.links: list[TracedStage] = []
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.assemblies: list[tuple[FlattenSpec, ...]] = []
        self.others: int = before.others if before else 0
        self.differentiates: bool = before.differentiates if before else False
        self.single = True
        self._offsets: torch.Tensor | None = None  # of the last stage's results

    def add(
        self,
        operands: list[torch.Tensor],
        tape: Tape,
        stage: Stage,
        feeds: torch.dtype | None,
        indices: Indices | None = None,
    ) -> Any:
        """Returns a stand-in for the next stage's A, which is of the dtype `feeds`."""
        buffers = buffers_of(stage.grad, len(operands) // 2)
        if torch.is_grad_enabled() and not self.differentiates:
            accumulates = any(own is not None for own in buffers)
            self.differentiates = accumulates or requires_grad(operands + tape.tensors)
        keeps_groups = bool(indices and indices.offsets is self._offsets and indices.gather is None)
        self._offsets = indices.offsets if indices and indices.scatter is None else None
        place = _Place(self.out_dtype, self.others, feeds, self.differentiates, keeps_groups)
        find = _find if self.symbolic else _remembered
        link, draws, stand_in, _ = find(
            operands, tape, stage, buffers, indices, place, self.symbolic
        )

        if not self.links:
            self.tensors += {id(a): a for a in operands[::2]}.values()
        self.tensors += operands[1::2] + tape.tensors
        if draws:
            self.tensors.append((draw_seed if self.draws else blank_seed)(operands[0].device))
        self.tensors += [own for own in (*buffers, *(indices or ())) if own is not None]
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
        others: list[torch.Tensor] = []
        if self.before:
            self.tensors[0], *others = self.before.run(config)
        results = self._run(config)
        if not (others or any(self.assemblies)):
            return results
        first, *rest = results
        for link, assemblies in zip(self.links, self.assemblies, strict=True):
            count = len(link.program.results) - 1
            last, *own = assembled([first, *rest[:count]], assemblies)
            rest, others = rest[count:], others + own
        return [last, *others]

    def lone_call(self, out: Any) -> tuple[Program, list[Any], list[Any], tuple[Any, ...]]:
        """What `run_program` takes for a chain of one stage, with its `outs`."""
        (link,), (share,) = self.links, shares_of(self.links, self.tensors)
        outs = outs_for(out, self.others + 1, len(link.program.results), self.assemblies[0])
        return *link.bound(link.program, share.lefts, share), outs

    def run_into(self, out: Any, config: Config | None) -> list[torch.Tensor]:
        program, operands, tensors, outs = self.lone_call(out)
        if torch.is_grad_enabled() and requires_grad(outs):
            checks.refuse_out_with_grad()
        for tensor in (own for own in outs if own is not None):
            checks.check_memory(tensor)
        config = config or DEFAULT_CONFIG
        results = run_program(program, operands, tensors, self.numbers, config, outs)
        return assembled(results, self.assemblies[0])

    def _run(self, config: Config | None) -> list[torch.Tensor]:
        chain = self.links, self.tensors, self.numbers, config or DEFAULT_CONFIG
        differentiates = self.differentiates and requires_grad(self.tensors)
        if self.differentiates != differentiates and any(
            any(own.accumulates) for own in self.links
        ):
            raise ValueError(
                "`b_into` was given, but no tensor of the call requires grad, so no backward pass "
                "would reach it. Make `b` require grad, or make the call under torch.no_grad()."
            )
        # An exported graph may later be run with grad, which only this operator notices.
        whole = len(self.links) > 1 or differentiates or torch.compiler.is_exporting()
        if self.symbolic and whole:
            return run_as_op(*chain)
        return run_with_grad(*chain) if differentiates else run_links(*chain)


def requires_grad(tensors: Sequence[Any]) -> bool:
    """What is not a tensor is refused later, with a better message."""
    for tensor in tensors:  # noqa: SIM110 (every call runs this, and `any` takes twice as long)
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def linked(
    a: Any,
    stages: Sequence[Stage],
    out_dtype: Any,
    config: Config | None,
    symbolic: bool = False,
    draws: bool = True,
) -> TracedChain:
    """Unless it `draws` its seeds, the chain can only be planned."""
    checks.check_stages(stages)
    found = TracedChain(out_dtype, symbolic or is_traced(paired(a, stages[0].b)[:1]), draws)
    tape = None
    for position, stage in enumerate(stages, 1):
        checks.check_options(stage.f, stage.args, stage.grad, config)
        operands = under_autocast(paired(a, stage.b))
        rows = None
        if indices := stage_indices(stage):
            check_indices(indices, operands)
            rows = indices.row_count(operands[0])
        buffers = buffers_of(stage.grad, len(operands) // 2)
        surroundings = Surroundings(tape, buffers, indices or ())
        tape = record(operands, _epilogue(stage), stage.args, rows, stage.window, surroundings)
        check_invariance(tape, config)
        if tape.crosses_rows and len(stages) == 1 and not (indices or stage.window):
            operands, tape, f = turned_if_fit(
                operands, tape, _epilogue(stage), stage.args, stage.grad
            )
            stage = Stage(operands[1::2], f, *stage.args, grad=stage.grad)
        feeds = intermediate_dtype(operands, stages[position].b) if stages[position:] else None
        a = found.add(operands, tape, stage, feeds, indices)
        if isinstance(a, QTensor):
            found = TracedChain(out_dtype, found.symbolic, draws, before=found)
    if isinstance(out_dtype, tuple | list):
        checks.for_each_result("out_dtype", out_dtype, found.others + 1)
    return found


def linked_alone(
    a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None, draws: bool = True
) -> TracedChain:
    """A chain of one stage, whose results have the dtypes of any `out`."""
    if out is not None:
        with torch.no_grad():
            plain = linked(a, [stage], out_dtype, config, draws=False)
        program, *_, outs = plain.lone_call(out)
        visible = plain.others + 1
        out_dtype = checks.chosen_dtypes(
            outs[:visible], program.result_dtypes[:visible], [True] * visible
        )
    return linked(a, [stage], out_dtype, config, draws=draws)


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
        program = stored(plain, result_dtype(operands, plain), out, out_dtype)
        out_dtype = program.result_dtypes[: tape.visible]
    found = TracedChain(out_dtype, symbolic)
    found.add(operands, tape, stage, feeds=None)
    results = copied_out(found.run(config), out)
    return results[0] if tape.single else tuple(results)


def _remembered(
    operands: list[torch.Tensor],
    tape: Tape,
    stage: Stage,
    buffers: Sequence[Any],
    indices: Indices | None,
    *rest: Any,
) -> _Found:
    try:
        key: Any = (
            tuple(tape.steps),
            tape.results,
            tape.per_group,
            _a_places(operands),
            rest,
            backward_options(stage.grad),
            stage.window,
            *[own.build for own in tape.assemblies],
            torch.get_default_dtype(),
            *map(signature, [*operands, *tape.tensors, *buffers, *(indices or ())]),
        )
        known = _found.get(key)
    except (TypeError, RuntimeError):
        _find(operands, tape, stage, buffers, indices, *rest)  # for a better message
        raise

    def variant(found: _Found) -> Any:
        return key, *(repr(tape.numbers[slot]) for slot in found.constant_slots)

    if known and known.constant_slots:
        known = _found.get(variant(known))
    if known is None or is_transformed():
        known = _found.put(key, _find(operands, tape, stage, buffers, indices, *rest))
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
    indices: Indices | None,
    place: _Place,
    symbolic: bool,
) -> _Found:
    epilogue = _epilogue(stage)
    if indices:
        check_per_group(tape.tensors, tape.per_group, indices.offsets.shape[0])
    plain = (traced_with_symbols if symbolic else checked_trace)(
        operands, tape, epilogue, stage.args
    )
    for b, buffer in zip(operands[1::2], buffers, strict=True):
        if buffer is not None:
            checks.check_buffer(buffer, b)
    joint = Trace(plain.program)
    if place.differentiates:
        if stage.window and stage.window.along_k:
            raise NotImplementedError(
                "A tensor of the call requires grad, but ef.conv2d_weight_grad has no gradient. "
                "Detach it, or make the call under torch.no_grad()."
            )
        wanted = tuple(tensor.requires_grad for tensor in tape.tensors)
        joint = (
            traced_with_symbols(operands, tape, epilogue, stage.args, wanted)
            if symbolic
            else traced(tape, epilogue, stage.args, wanted)
        )

    dtype = result_dtype(operands, plain)
    floating = [own.is_floating_point for own in plain.result_dtypes(dtype)]
    dtypes = checks.stage_dtypes(place.out_dtype, floating, place.others_before, place.feeds)
    link = TracedStage(
        stored(plain, dtype, None, dtypes),
        joint.derivative,
        _a_places(operands),
        len(tape.numbers),
        tuple(buffer is not None for buffer in buffers),
        *backward_options(stage.grad),
        tuple(own is not None for own in indices or ()),
        tape.per_group,
        place.keeps_groups,
        stage.window,
    )
    if indices:
        _check_grouped(link, example(indices.row_count(operands[0])), indices.scatter is not None)
    tensors = tape.tensors + [blank_seed(operands[0].device)] * plain.draws
    share = StageArgs([], operands[1::2], tensors, [], indices)
    lefts = [*{id(a): a for a in operands[::2]}.values()]
    stand_in = link.stand_in(lefts, share) if place.feeds else None
    if stand_in is not None and tape.assemblies and tape.assemblies[0].place == 0:
        stand_in = tape.assemblies[0].build.stand_in(stand_in)
    return _Found(link, plain.draws, stand_in, plain.constant_slots + joint.constant_slots)


def _check_grouped(link: TracedStage, rows: int, scatters: bool) -> None:
    check_groupable(link.program, link.per_group, rows, scatters)
    if link.derivative is None:
        return
    if link.narrowing:
        raise NotImplementedError(
            "A grouped product's backward pass runs in the operands' dtype, since fp8 needs each "
            "group to start on a whole block. Leave `format` out of its ef.Grad."
        )
    if link.derivative.fixes_rows:
        raise NotImplementedError(
            "PyTorch's gradient of `var`, `std` or a mean loss over rows would count the rows past "
            "the last group. Write it with `mean`, as in `loss(..., reduction='none').mean()`."
        )
    if link.per_group:
        check_differentiable(link.derivative)
