"""Record the stages of a chain, trace each to a `TracedStage`, and choose how the chain runs.

A chain runs as an operator if a tracer is active, as an autograd node if a tensor requires grad,
and otherwise as plain launches. A call is *symbolic* if a tracer or dispatch mode sees it. Its
sizes and scalars may then be symbols, so its stages are not cached here.
"""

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
from epifuse.dispatch.run.chain_forward import run_chain_forward
from epifuse.dispatch.run.matmul_op import (
    copied_out,
    graph_scalars,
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
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage, split_by_stage
from epifuse.dispatch.run.transposed_gemm import transposed_if_useful
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.recorder import StageContext, Tape
from epifuse.frontend.symbolic_sizes import example
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import Program
from epifuse.ir.passes.grouping import check_differentiable, check_groupable
from epifuse.lowering.subclass_results import FlattenSpec, unflatten_results
from epifuse.plan.config import Config
from epifuse.torch_compat import is_transformed

DEFAULT_CONFIG = Config()


class _Position(NamedTuple):
    """What the trace of a stage depends on in the rest of its chain."""

    out_dtype: Any  # of the whole chain
    others_before: int  # how many results of earlier stages the chain returns
    next_a_dtype: torch.dtype | None  # None for the last stage
    differentiates: bool  # some tensor of this stage, or of an earlier one, needs a gradient
    keeps_groups: bool  # see `TracedStage.keeps_groups`


class _StageTrace(NamedTuple):
    """The cached outcome of tracing one stage."""

    stage: TracedStage
    draws: bool  # the epilogue uses random numbers, and so needs a seed
    placeholder: torch.Tensor | None  # for the next stage's A
    constant_slots: tuple[int, ...]  # the scalars whose values are compiled into the stage


_stage_traces: Memo[_StageTrace] = Memo(4096)


class TracedChain:
    """The traced stages of a chain, with all their tensors and scalars in two flat lists.

    A chain is split after a quantized intermediate. Each piece then refers to the piece `before`
    it. With `draws=False`, the seeds are left uninitialized, so the chain can only be planned.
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
        self.stages: list[TracedStage] = []
        self.tensors: list[torch.Tensor] = []
        self.scalars: list[Any] = []
        # For each stage, how to rebuild its quantized results from plain tensors.
        self.flatten_specs: list[tuple[FlattenSpec, ...]] = []
        # How many results the chain returns besides the last stage's first one.
        self.others: int = before.others if before else 0
        self.differentiates: bool = before.differentiates if before else False
        self.single = True  # the call returns a tensor, not a tuple
        self._offsets: torch.Tensor | None = None  # the groups of the last stage's results

    def add(
        self,
        operands: list[torch.Tensor],
        tape: Tape,
        stage: Stage,
        next_a_dtype: torch.dtype | None,
        indices: Indices | None = None,
    ) -> Any:
        """Trace a recorded stage, and append it.

        Returns a placeholder for the next stage's A, or None if `next_a_dtype` is None.
        """
        buffers = buffers_of(stage.grad, len(operands) // 2)
        if torch.is_grad_enabled() and not self.differentiates:
            accumulates = any(buffer is not None for buffer in buffers)
            self.differentiates = accumulates or requires_grad(operands + tape.tensors)
        keeps_groups = bool(indices and indices.offsets is self._offsets and indices.gather is None)
        self._offsets = indices.offsets if indices and indices.scatter is None else None
        position = _Position(
            self.out_dtype, self.others, next_a_dtype, self.differentiates, keeps_groups
        )
        trace_stage = _trace_stage if self.symbolic else _cached_trace_stage
        traced_stage, draws, placeholder, _ = trace_stage(
            operands, tape, stage, buffers, indices, position, self.symbolic
        )

        if not self.stages:
            self.tensors += {id(a): a for a in operands[::2]}.values()
        self.tensors += operands[1::2] + tape.tensors
        if draws:
            self.tensors.append((draw_seed if self.draws else blank_seed)(operands[0].device))
        self.tensors += [tensor for tensor in (*buffers, *(indices or ())) if tensor is not None]
        if self.symbolic:
            programs = [
                traced_stage.program,
                *([traced_stage.joint_graph.program] if traced_stage.joint_graph else []),
            ]
            self.scalars += graph_scalars(tape.scalars, programs)
        else:
            self.scalars += tape.scalars
        self.stages.append(traced_stage)
        self.flatten_specs.append(tape.flatten_specs)
        self.others += tape.visible - 1
        self.single = tape.single and not self.others
        return placeholder

    def run(self, config: Config | None) -> list[torch.Tensor]:
        """Return the last stage's first result, and then the other results of every stage."""
        others: list[torch.Tensor] = []
        if self.before:
            self.tensors[0], *others = self.before.run(config)
        results = self._run(config)
        if not (others or any(self.flatten_specs)):
            return results
        first, *rest = results
        for traced_stage, flatten_specs in zip(self.stages, self.flatten_specs, strict=True):
            count = len(traced_stage.program.results) - 1
            last, *stage_results = unflatten_results([first, *rest[:count]], flatten_specs)
            rest, others = rest[count:], others + stage_results
        return [last, *others]

    def lone_call(self, out: Any) -> tuple[Program, list[Any], list[Any], tuple[Any, ...]]:
        """The Program, operands, tensors and `outs` for `run_program`, if there is one stage."""
        (traced_stage,), (stage_args,) = self.stages, split_by_stage(self.stages, self.tensors)
        outs = outs_for(
            out, self.others + 1, len(traced_stage.program.results), self.flatten_specs[0]
        )
        return *traced_stage.bound(traced_stage.program, stage_args.lefts, stage_args), outs

    def run_into(self, out: Any, config: Config | None) -> list[torch.Tensor]:
        """Run a chain of one stage without autograd, and write its results straight to `out`."""
        program, operands, tensors, outs = self.lone_call(out)
        if torch.is_grad_enabled() and requires_grad(outs):
            checks.refuse_out_with_grad()
        for tensor in (target for target in outs if target is not None):
            checks.check_memory(tensor)
        config = config or DEFAULT_CONFIG
        results = run_program(program, operands, tensors, self.scalars, config, outs)
        return unflatten_results(results, self.flatten_specs[0])

    def _run(self, config: Config | None) -> list[torch.Tensor]:
        """Run this piece of the chain. Quantized results are still separate plain tensors."""
        chain = self.stages, self.tensors, self.scalars, config or DEFAULT_CONFIG
        differentiates = self.differentiates and requires_grad(self.tensors)
        if self.differentiates != differentiates and any(
            any(stage.accumulates) for stage in self.stages
        ):
            raise ValueError(
                "`b_into` was given, but no tensor of the call requires grad, so no backward pass "
                "would reach it. Make `b` require grad, or make the call under torch.no_grad()."
            )
        # An exported graph may later be run with grad, which only `epifuse::chain` notices.
        needs_chain_op = len(self.stages) > 1 or differentiates or torch.compiler.is_exporting()
        if self.symbolic and needs_chain_op:
            return run_as_op(*chain)
        return run_with_grad(*chain) if differentiates else run_chain_forward(*chain)


def requires_grad(tensors: Sequence[Any]) -> bool:
    """Whether any of `tensors` requires grad. A non-tensor is refused later, by name."""
    for tensor in tensors:  # noqa: SIM110 (every call runs this, and `any` takes twice as long)
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def trace_chain(
    a: Any,
    stages: Sequence[Stage],
    out_dtype: Any,
    config: Config | None,
    symbolic: bool = False,
    draws: bool = True,
) -> TracedChain:
    """Check, record and trace `stages` in turn, without running any of them.

    Each stage after the first is traced with a placeholder for its A. With `draws=False`, no seeds
    are drawn, so the chain can only be planned.
    """
    checks.check_stages(stages)
    chain = TracedChain(out_dtype, symbolic or is_traced(paired(a, stages[0].b)[:1]), draws)
    tape = None
    for position, stage in enumerate(stages, 1):
        checks.check_options(stage.f, stage.args, stage.grad, config)
        operands = under_autocast(paired(a, stage.b))
        rows = None
        if indices := stage_indices(stage):
            check_indices(indices, operands)
            rows = indices.row_count(operands[0])
        buffers = buffers_of(stage.grad, len(operands) // 2)
        stage_context = StageContext(tape, buffers, indices or ())
        tape = record(
            operands, _epilogue(stage), stage.args, rows, stage.conv_params, stage_context
        )
        check_invariance(tape, config)
        if tape.crosses_rows and len(stages) == 1 and not (indices or stage.conv_params):
            operands, tape, f = transposed_if_useful(
                operands, tape, _epilogue(stage), stage.args, stage.grad
            )
            stage = Stage(operands[1::2], f, *stage.args, grad=stage.grad)
        next_a_dtype = (
            intermediate_dtype(operands, stages[position].b) if stages[position:] else None
        )
        a = chain.add(operands, tape, stage, next_a_dtype, indices)
        if isinstance(a, QTensor):
            chain = TracedChain(out_dtype, chain.symbolic, draws, before=chain)
    if isinstance(out_dtype, tuple | list):
        checks.for_each_result("out_dtype", out_dtype, chain.others + 1)
    return chain


def trace_single_stage(
    a: Any, stage: Stage, out: Any, out_dtype: Any, config: Config | None, draws: bool = True
) -> TracedChain:
    """Trace a chain of one stage, whose results take the dtypes of `out` if that is given."""
    if out is not None:
        with torch.no_grad():
            plain = trace_chain(a, [stage], out_dtype, config, draws=False)
        program, *_, outs = plain.lone_call(out)
        visible = plain.others + 1
        out_dtype = checks.chosen_dtypes(
            outs[:visible], program.result_dtypes[:visible], [True] * visible
        )
    return trace_chain(a, [stage], out_dtype, config, draws=draws)


def run_recorded_stage(
    operands: list[torch.Tensor],
    tape: Tape,
    stage: Stage,
    out: Any,
    out_dtype: Any,
    config: Config | None,
    symbolic: bool,
) -> Any:
    """Run a single stage that `run_eagerly` has already recorded. `out` is filled by a copy."""
    if isinstance(out_dtype, tuple | list):
        checks.for_each_result("out_dtype", out_dtype, tape.visible)
    if out is not None:
        plain = traced_with_symbols(operands, tape, _epilogue(stage), stage.args)
        program = stored(plain, result_dtype(operands, plain), out, out_dtype)
        out_dtype = program.result_dtypes[: tape.visible]
    chain = TracedChain(out_dtype, symbolic)
    chain.add(operands, tape, stage, next_a_dtype=None)
    results = copied_out(chain.run(config), out)
    return results[0] if tape.single else tuple(results)


def _cached_trace_stage(
    operands: list[torch.Tensor],
    tape: Tape,
    stage: Stage,
    buffers: Sequence[Any],
    indices: Indices | None,
    *rest: Any,
) -> _StageTrace:
    """`_trace_stage`, cached by the recording and the tensors' layouts.

    The first trace of a key says which scalars are compiled in. Their values complete the key.
    """
    try:
        key: Any = (
            tuple(tape.steps),
            tape.results,
            tape.per_group,
            _a_indices(operands),
            rest,
            backward_options(stage.grad),
            stage.conv_params,
            *[flatten_spec.build for flatten_spec in tape.flatten_specs],
            torch.get_default_dtype(),
            *map(signature, [*operands, *tape.tensors, *buffers, *(indices or ())]),
        )
        entry = _stage_traces.get(key)
    except (TypeError, RuntimeError):
        _trace_stage(operands, tape, stage, buffers, indices, *rest)  # raises a better message
        raise

    def variant(first_trace: _StageTrace) -> Any:
        return key, *(repr(tape.scalars[slot]) for slot in first_trace.constant_slots)

    if entry and entry.constant_slots:
        entry = _stage_traces.get(variant(entry))
    if entry is None or is_transformed():
        entry = _stage_traces.put(key, _trace_stage(operands, tape, stage, buffers, indices, *rest))
        if entry.constant_slots:
            _stage_traces.put(variant(entry), entry)
    return entry


def _epilogue(stage: Stage) -> Epilogue:
    return identity if stage.f is None else stage.f


def _a_indices(operands: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """For each matmul, the index of its A among the distinct A's."""
    index_by_id: dict[int, int] = {}
    return tuple([index_by_id.setdefault(id(a), len(index_by_id)) for a in operands[::2]])


def _trace_stage(
    operands: list[torch.Tensor],
    tape: Tape,
    stage: Stage,
    buffers: Sequence[Any],
    indices: Indices | None,
    position: _Position,
    symbolic: bool,
) -> _StageTrace:
    """Check a recorded stage, lower it to a Program, and differentiate it if that is needed."""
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
    if position.differentiates:
        if stage.conv_params and stage.conv_params.along_k:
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
    floating = [result_type.is_floating_point for result_type in plain.result_dtypes(dtype)]
    dtypes = checks.stage_dtypes(
        position.out_dtype, floating, position.others_before, position.next_a_dtype
    )
    traced_stage = TracedStage(
        stored(plain, dtype, out=None, out_dtype=dtypes),
        joint.joint_graph,
        _a_indices(operands),
        len(tape.scalars),
        tuple(buffer is not None for buffer in buffers),
        *backward_options(stage.grad),
        tuple(index is not None for index in indices or ()),
        tape.per_group,
        position.keeps_groups,
        stage.conv_params,
    )
    if indices:
        _check_grouped(
            traced_stage, example(indices.row_count(operands[0])), indices.scatter is not None
        )
    tensors = [*tape.tensors, blank_seed(operands[0].device)] if plain.draws else [*tape.tensors]
    stage_args = StageArgs([], operands[1::2], tensors, [], indices)
    lefts = [*{id(a): a for a in operands[::2]}.values()]
    placeholder = traced_stage.placeholder(lefts, stage_args) if position.next_a_dtype else None
    if placeholder is not None and tape.flatten_specs and tape.flatten_specs[0].place == 0:
        placeholder = tape.flatten_specs[0].build.placeholder(placeholder)
    return _StageTrace(
        traced_stage, plain.draws, placeholder, plain.constant_slots + joint.constant_slots
    )


def _check_grouped(traced_stage: TracedStage, rows: int, scatters: bool) -> None:
    """Raise if a grouped matmul cannot run this stage's epilogue or its backward pass."""
    check_groupable(traced_stage.program, traced_stage.per_group, rows, scatters)
    if traced_stage.joint_graph is None:
        return
    if traced_stage.grad_quant:
        raise NotImplementedError(
            "A grouped matmul's backward pass runs in the operands' dtype, since fp8 needs each "
            "group to start on a whole block. Leave `format` out of its ef.Grad."
        )
    if traced_stage.joint_graph.fixes_rows:
        raise NotImplementedError(
            "PyTorch's gradient of `var`, `std` or a mean loss over rows would count the rows past "
            "the last group. Write it with `mean`, as in `loss(..., reduction='none').mean()`."
        )
    if traced_stage.per_group:
        check_differentiable(traced_stage.joint_graph)
