"""Record the stages of a chain, trace each to a `TracedStage`, and choose how the chain runs.

A chain runs as an operator if a tracer is active, as an autograd node if a tensor requires grad,
and otherwise as plain launches. A call is *symbolic* if a tracer or dispatch mode sees it. Its
sizes and scalars may then be symbols, so its stages are not cached here.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.group_indices import (
    Indices,
    check_indices,
    check_per_group,
    stage_indices,
)
from epifuse.dispatch.args.operands import (
    fp8_stage_dtype,
    intermediate_dtype,
    paired,
    result_dtype,
    under_autocast,
)
from epifuse.dispatch.args.precision import Precision
from epifuse.dispatch.args.stage import Grad, Stage, backward_options, buffers_of
from epifuse.dispatch.autograd.function import run_with_grad
from epifuse.dispatch.chain_op import run_as_op
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.chain_forward import run_chain_forward
from epifuse.dispatch.run.launch_replay import Launcher, Replay
from epifuse.dispatch.run.matmul_op import (
    copied_out,
    graph_scalars,
    is_traced,
    run_program,
    traced_with_symbols,
)
from epifuse.dispatch.run.prepared_call import DEFAULT_CONFIG
from epifuse.dispatch.run.trace_call import (
    Epilogue,
    blank_seed,
    check_invariance,
    checked_trace,
    draw_seed,
    outs_for,
    outs_of,
    record,
    stored,
    traced,
)
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage, split_by_stage
from epifuse.dispatch.run.transposed_gemm import transposed_if_useful
from epifuse.formats.qtensor import QTensor
from epifuse.frontend.recorder import NO_STAGE_CONTEXT, StageContext, Tape
from epifuse.frontend.self_contained import identity
from epifuse.frontend.symbolic_sizes import example
from epifuse.frontend.trace import Trace
from epifuse.ir.graph import ConvParams, Program
from epifuse.ir.passes.grouping import check_differentiable, check_groupable
from epifuse.lowering.subclass_results import FlattenSpec, unflatten_results
from epifuse.plan.config import Config
from epifuse.torch_compat import is_transformed

# Stages compare by identity. Calls that differ only in their rows get the same object, and so share
# all that is cached for a stage, such as the partition of its joint graph.
_shared_stage = functools.lru_cache(maxsize=4096)(TracedStage)


class StageOptions(NamedTuple):
    """What a stage has besides its operands and indices."""

    epilogue: Epilogue
    args: tuple[Any, ...]
    grad: Grad | None
    conv_params: ConvParams | None
    precision: Precision | None = None


class _Position(NamedTuple):
    """What the trace of a stage depends on in the rest of its chain."""

    out_dtype: Any  # of the whole chain
    others_before: int  # how many results of earlier stages the chain returns
    next_a_dtype: torch.dtype | None  # None for the last stage
    differentiates: bool  # some tensor of this stage, or of an earlier one, needs a gradient
    keeps_groups: bool  # see `TracedStage.keeps_groups`


class StageTrace(NamedTuple):
    """The cached outcome of tracing one stage."""

    stage: TracedStage
    draws: bool  # the epilogue uses random numbers, and so needs a seed
    placeholder: torch.Tensor | None  # for the next stage's A
    constant_slots: tuple[int, ...]  # the scalars whose values are compiled into the stage
    replay: Replay  # the launches of a chain that ends with this stage


class TracedChain:
    """The traced stages of a chain, with all their tensors and scalars in two flat lists.

    A chain is split after a quantized intermediate. Each piece then refers to the piece `before`
    it. With `draws=False`, the seeds are left uninitialized, so the chain can only be planned.
    """

    def __init__(
        self,
        out_dtype: Any,
        config: Config | None,
        symbolic: bool,
        draws: bool = True,
        before: "TracedChain | None" = None,
    ) -> None:
        self.out_dtype = tuple(out_dtype) if type(out_dtype) is list else out_dtype
        self.config, self.symbolic, self.draws, self.before = config, symbolic, draws, before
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
        # That of the last stage's entry in the cache. The key of each entry has the `Replay` of the
        # entry before it, so the last entry vouches for every stage and every layout.
        self._replay: Replay | None = before._replay if before else None

    def add(
        self,
        operands: list[torch.Tensor],
        tape: Tape,
        options: StageOptions,
        next_a_dtype: torch.dtype | None,
        indices: Indices | None = None,
    ) -> Any:
        """Trace a recorded stage, and append it.

        Returns a placeholder for the next stage's A, or None if `next_a_dtype` is None.
        """
        buffers = []
        if options.grad is not None:
            b_into = buffers_of(options.grad, len(operands) // 2)
            buffers = [buffer for buffer in b_into if buffer is not None]
        if not self.differentiates and torch.is_grad_enabled():
            self.differentiates = bool(buffers) or requires_grad(operands + tape.tensors)
        keeps_groups, previous_offsets, self._offsets = False, self._offsets, None
        if indices:
            keeps_groups = indices.offsets is previous_offsets and indices.gather is None
            self._offsets = indices.offsets if indices.scatter is None else None
        position = self.out_dtype, self.others, next_a_dtype, self.differentiates, keeps_groups
        if self.symbolic:
            stage_trace = _trace_stage(operands, tape, options, indices, position, symbolic=True)
        else:
            chain_key = self.config, self._replay
            stage_trace = _cached_trace_stage(operands, tape, options, indices, position, chain_key)
            self._replay = stage_trace.replay
        traced_stage, draws, placeholder, _, _ = stage_trace

        if not self.stages:
            self.tensors += operands[:1] if len(operands) == 2 else _distinct_lefts(operands)
        self.tensors += operands[1::2] + tape.tensors
        if draws:
            self.tensors.append((draw_seed if self.draws else blank_seed)(operands[0].device))
        self.tensors += buffers
        if indices:
            self.tensors += indices.present()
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

    def replace_stages(self, stages: Sequence[TracedStage]) -> None:
        """Run `stages`, which take the same tensors, in place of those that were traced."""
        self.stages, self._replay = [*stages], None

    def run(self) -> list[torch.Tensor]:
        """Return the last stage's first result, and then the other results of every stage."""
        others: list[torch.Tensor] = []
        if self.before:
            self.tensors[0], *others = self.before.run()
        results = self._run()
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

    def run_into(self, out: Any) -> list[torch.Tensor]:
        """Run a chain of one stage without autograd, and write its results straight to `out`."""
        program, operands, tensors, outs = self.lone_call(out)
        if torch.is_grad_enabled() and requires_grad(outs):
            checks.refuse_out_with_grad()
        for tensor in (target for target in outs if target is not None):
            checks.check_memory(tensor)
        config = self.config or DEFAULT_CONFIG
        results = run_program(program, operands, tensors, self.scalars, config, outs)
        return unflatten_results(results, self.flatten_specs[0])

    def _run(self) -> list[torch.Tensor]:
        """Run this piece of the chain. Quantized results are still separate plain tensors."""
        chain = self.stages, self.tensors, self.scalars, self.config or DEFAULT_CONFIG
        differentiates = self.differentiates and requires_grad(self.tensors)
        if self.differentiates != differentiates and any(
            any(stage.accumulates) for stage in self.stages
        ):
            raise ValueError(
                "`b_into` was given, but no tensor of the call requires grad, so no backward pass "
                "would reach it. Make `b` require grad, or make the call under torch.no_grad()."
            )
        # An exported graph may later be run with grad, which only `epifuse::chain` notices.
        if self.symbolic and (
            len(self.stages) > 1 or differentiates or torch.compiler.is_exporting()
        ):
            return run_as_op(*chain)
        return (run_with_grad if differentiates else run_chain_forward)(*chain, self._replay)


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
    symbolic = symbolic or is_traced(paired(a, stages[0].b)[:1])
    chain = TracedChain(out_dtype, config, symbolic, draws)
    tape = None
    for position, stage in enumerate(stages, 1):
        epilogue, args, grad, conv_params = stage.f, stage.args, stage.grad, stage.conv_params
        checks.check_options(epilogue, args, grad, config)
        epilogue = identity if epilogue is None else epilogue
        operands, precision = paired(a, stage.b), stage.precision
        operands = operands if precision else under_autocast(operands)
        rows = None
        if indices := stage_indices(stage):
            check_indices(indices, operands)
            rows = indices.row_count(operands[0])
        stage_context = NO_STAGE_CONTEXT
        if tape or indices or grad is not None:
            stage_context = StageContext(tape, buffers_of(grad, len(operands) // 2), indices or ())
        tape = record(operands, epilogue, args, rows, conv_params, stage_context, precision)
        check_invariance(tape, config)
        if tape.crosses_rows and len(stages) == 1 and not (indices or conv_params or precision):
            operands, tape, epilogue = transposed_if_useful(operands, tape, epilogue, args, grad)
        next_a_dtype = None
        if position < len(stages):
            next_a_dtype = intermediate_dtype(operands, stages[position].b, precision)
        options = StageOptions(epilogue, args, grad, conv_params, precision)
        a = chain.add(operands, tape, options, next_a_dtype, indices)
        if type(a) is QTensor:
            chain = TracedChain(out_dtype, config, symbolic, draws, before=chain)
    if isinstance(out_dtype, (tuple, list)):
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
    options: StageOptions,
    out: Any,
    out_dtype: Any,
    config: Config | None,
    symbolic: bool,
) -> Any:
    """Run a single stage that `run_eagerly` has already recorded. `out` is filled by a copy."""
    outs = outs_of(tape, out)
    accumulates = options.grad is not None and options.grad.b_into is not None
    differentiates = accumulates or requires_grad([*operands, *tape.tensors, *outs])
    _check_recorded_stage(tape, outs, out_dtype, config, differentiates and torch.is_grad_enabled())
    if out is not None:
        plain = traced_with_symbols(operands, tape, options.epilogue, options.args)
        program = stored(plain, result_dtype(operands, plain), out, out_dtype)
        out_dtype = program.result_dtypes[: tape.visible]
    chain = TracedChain(out_dtype, config, symbolic)
    chain.add(operands, tape, options, next_a_dtype=None)
    results = copied_out(chain.run(), out)
    return results[0] if tape.single else tuple(results)


def launcher_with_grad(
    operands: list[torch.Tensor],
    tape: Tape,
    options: StageOptions,
    out: Any,
    out_dtype: Any,
    config: Config | None,
) -> tuple[Launcher, StageTrace]:
    """Trace a recorded stage that has no `b_into`. Return what runs it as a node of autograd.

    The launcher takes the operands, the epilogue's tensors and any seed, in the same layouts.
    """
    _check_recorded_stage(tape, outs_of(tape, out), out_dtype, config, differentiates=True)
    position = _Position(out_dtype, 0, next_a_dtype=None, differentiates=True, keeps_groups=False)
    stage_trace = _trace_stage(operands, tape, options, None, position, symbolic=False)
    stages, replay, count = [stage_trace.stage], stage_trace.replay, len(operands)
    chain_config = config or DEFAULT_CONFIG

    def launcher(tensors: list[torch.Tensor], scalars: Sequence[Any], _: Any) -> list[torch.Tensor]:
        if count > 2:
            tensors[:count] = _distinct_lefts(tensors[:count]) + tensors[1:count:2]
        return run_with_grad(stages, tensors, scalars, chain_config, replay)

    return launcher, stage_trace


def _check_recorded_stage(
    tape: Tape, outs: Sequence[Any], out_dtype: Any, config: Config | None, differentiates: bool
) -> None:
    if differentiates and any(tensor is not None for tensor in outs):
        checks.refuse_out_with_grad()
    check_invariance(tape, config)
    if isinstance(out_dtype, (tuple, list)):
        checks.for_each_result("out_dtype", out_dtype, tape.visible)


def _cached_trace_stage(
    operands: list[torch.Tensor],
    tape: Tape,
    options: StageOptions,
    indices: Indices | None,
    position: tuple[Any, ...],
    chain_key: Hashable,
) -> StageTrace:
    """`_trace_stage`, cached by the recording, the tensors' layouts and `chain_key`."""
    tensors, grad = operands + tape.tensors, options.grad
    if grad is not None:
        tensors += buffers_of(grad, len(operands) // 2)
    if indices:
        tensors += indices
    try:
        work: Any = (
            tuple(tape.steps),
            tape.results,
            tape.per_group,
            position,
            chain_key,
            grad and backward_options(grad),
            options.conv_params,
            options.precision and fp8_stage_dtype(operands),
            tuple(spec.build for spec in tape.flatten_specs) if tape.flatten_specs else None,
            torch.get_default_dtype(),
            operands[0].numel(),
            operands[1].shape,
        )
        stage_trace: StageTrace | None = call_cache.find(work, tensors, tape.scalars)
    except (AttributeError, TypeError, RuntimeError):
        # The look-up fails on an invalid argument, for which tracing raises a better message.
        _trace_stage(operands, tape, options, indices, position, symbolic=False)
        raise
    if stage_trace is None or is_transformed():
        stage_trace = _trace_stage(operands, tape, options, indices, position, symbolic=False)
        call_cache.store(work, tensors, stage_trace, tape.scalars, stage_trace.constant_slots)
    return stage_trace


def _distinct_lefts(operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """The A's among `operands`, each of them once."""
    lefts = operands[::2]
    return [*dict(zip(map(id, lefts), lefts, strict=True)).values()]


def _a_indices(operands: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """For each matmul, the index of its A among the distinct A's."""
    index_by_id: dict[int, int] = {}
    return tuple([index_by_id.setdefault(id(a), len(index_by_id)) for a in operands[::2]])


def _trace_stage(
    operands: list[torch.Tensor],
    tape: Tape,
    options: StageOptions,
    indices: Indices | None,
    position_fields: tuple[Any, ...],
    symbolic: bool,
) -> StageTrace:
    """Check a recorded stage, lower it to a Program, and differentiate it if that is needed.

    `position_fields` are those of a `_Position`, which would be slow to build on every call.
    """
    (epilogue, args, grad, conv_params, precision), position = options, _Position(*position_fields)
    buffers = buffers_of(grad, len(operands) // 2)
    if indices:
        check_per_group(tape.tensors, tape.per_group, indices.offsets.shape[0])
    plain = (traced_with_symbols if symbolic else checked_trace)(operands, tape, epilogue, args)
    for b, buffer in zip(operands[1::2], buffers, strict=True):
        if buffer is not None:
            checks.check_buffer(buffer, b)
    joint = Trace(plain.program)
    if position.differentiates:
        if conv_params and conv_params.along_k:
            raise NotImplementedError(
                "A tensor of the call requires grad, but ef.conv2d_weight_grad has no gradient. "
                "Detach it, or make the call under torch.no_grad()."
            )
        wanted = tuple(tensor.requires_grad for tensor in tape.tensors)
        joint = (
            traced_with_symbols(operands, tape, epilogue, args, wanted)
            if symbolic
            else traced(tape, epilogue, args, wanted)
        )

    dtype = fp8_stage_dtype(operands) if precision else result_dtype(operands, plain)
    floating = [result_type.is_floating_point for result_type in plain.result_dtypes(dtype)]
    dtypes = checks.stage_dtypes(
        position.out_dtype, floating, position.others_before, position.next_a_dtype
    )
    traced_stage = _shared_stage(
        stored(plain, dtype, out=None, out_dtype=dtypes),
        joint.joint_graph,
        _a_indices(operands),
        len(tape.scalars),
        tuple(buffer is not None for buffer in buffers),
        *backward_options(grad),
        tuple(index is not None for index in indices or ()),
        tape.per_group,
        position.keeps_groups,
        conv_params,
        precision,
    )
    if indices:
        _check_grouped(
            traced_stage, example(indices.row_count(operands[0])), indices.scatter is not None
        )
    tensors = [*tape.tensors, blank_seed(operands[0].device)] if plain.draws else [*tape.tensors]
    stage_args = StageArgs([], operands[1::2], tensors, [], indices)
    lefts = _distinct_lefts(operands)
    placeholder = traced_stage.placeholder(lefts, stage_args) if position.next_a_dtype else None
    if placeholder is not None and tape.flatten_specs and tape.flatten_specs[0].place == 0:
        placeholder = tape.flatten_specs[0].build.placeholder(placeholder)
    constant_slots = plain.constant_slots + joint.constant_slots
    return StageTrace(traced_stage, plain.draws, placeholder, constant_slots, Replay())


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
