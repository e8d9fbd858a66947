"""Turns a recorded `Script` into a `Program`, and caches it across sizes and scalar values.

Lowering takes milliseconds, and a new Program means a new kernel. So `trace` finds out which
scalars and sizes the Program really depends on, by lowering again with probe values, and keys the
cache by those alone.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from epifuse.autodiff.differentiate import differentiate
from epifuse.caching import Memo
from epifuse.errors import StepError, refuse
from epifuse.frontend.one_row import with_many_rows, with_rowless_marked
from epifuse.frontend.scalar_probing import probe_values, run_time_slots
from epifuse.ir.graph import ANY_SIZE, Dims, Program, TensorType
from epifuse.ir.joint_graph import JointGraph
from epifuse.ir.passes.align_splits import cut_results
from epifuse.ir.passes.topk_values_only import without_unread_keys
from epifuse.lowering.aten import Lowering, replay
from epifuse.lowering.results import returned, tensor_dims
from epifuse.lowering.steps import (
    Script,
    is_cast,
    may_clamp_or_wrap,
    probe_rows,
    probe_size,
    viewed,
)
from epifuse.lowering.values.inputs import SEED_WORDS

MAX_STEPS = 2000
MAX_TENSORS = 16
MAX_RESULTS = 8
# The default result dtypes for raw int8 operands: of a call, and of a stage that gives the next
# stage its A.
_INT8_DEFAULTS = (torch.int32, torch.int8)


@dataclass(frozen=True)
class Trace:
    """A lowered epilogue: its Program, and what a caller must know to run it."""

    program: Program
    # For each result, whether it keeps the dtype that it was traced in. The other results take the
    # call's default dtype.
    keeps_traced_dtype: tuple[bool, ...] = ()
    draws: bool = False  # the Program's last tensor is a seed, which the caller must draw
    joint_graph: JointGraph | None = None  # set if `program` is a joint forward and backward graph
    constant_slots: tuple[int, ...] = ()  # the scalars whose values are part of the Program
    any_rows: bool = False  # the Program holds for any sizes of the leading axes
    # The number of results that the caller sees, if the rest are parts of QTensors.
    visible: int | None = None
    quantized: tuple[int, ...] = ()  # the indices of the results that are QTensors

    def constants(self, scalars: Sequence[Any]) -> tuple[str, ...]:
        """Return the values of the scalars in `constant_slots`, in the form of a cache key."""
        return tuple([repr(scalars[slot]) for slot in self.constant_slots])

    def result_dtypes(self, default: torch.dtype) -> tuple[torch.dtype, ...]:
        """Return the dtypes of the results that the caller sees, given the call's `default`."""
        pairs = zip(self.program.result_dtypes, self.keeps_traced_dtype, strict=True)
        return self.floating_if_quantized([dtype if keeps else default for dtype, keeps in pairs])

    def floating_if_quantized(self, dtypes: Sequence[torch.dtype]) -> tuple[torch.dtype, ...]:
        """Return the visible results' `dtypes`, with bf16 for a QTensor whose dtype is an integer.

        Raw int8 operands make the default dtype an integer, but a QTensor's dtype must be floating.
        """
        return tuple(
            torch.bfloat16 if index in self.quantized and dtype in _INT8_DEFAULTS else dtype
            for index, dtype in enumerate(dtypes[: self.visible])
        )


# The cache has two levels. The first trace for a key says which scalars are constants. The key for
# `_traces` adds those scalars' values, and the sizes that the Program depends on.
_first_traces: Memo[Trace] = Memo(1024)
_traces: Memo[Trace] = Memo(1024)


def trace(
    script: Script, results: tuple[int, ...], wanted: tuple[bool, ...] | None = None
) -> Trace:
    """Return the Trace for `script`, lowering it only if no cached Program fits.

    `results` are the steps whose values the epilogue returned. With `wanted`, which has a flag for
    each of the script's tensors, the Program is the joint graph. It then also computes the
    gradients of the accumulators and of the flagged tensors.

    Raises `StepError` for an epilogue that cannot be compiled.
    """
    shapes = (script.rows, script.widths, *(tensor.shape for tensor in script.tensors))
    key = (
        script.steps,
        results,
        wanted,
        tuple(tuple(min(size, 2) for size in shape) for shape in shapes),
        tuple(tensor.dtype for tensor in script.tensors),
        torch.get_default_dtype(),
        script.per_group if script.rows == (1,) else None,
    )
    first = _first_traces.get(key)
    # Try the most general Program first: for any sizes, for any rows, and for these shapes only.
    for sizes in ((), script.widths, shapes) if first else ():
        cached = _traces.get((key, first and first.constants(script.scalars), sizes))
        if cached and fits(cached.program, script.rows, script.widths, shapes[2:]):
            if cached.program.resizable:
                return replace(cached, program=cached.program.resized(script.widths[0]))
            return cached
    if len(script.steps) > MAX_STEPS or len(results) > MAX_RESULTS:
        raise refuse(
            f"it has {len(script.steps)} steps and {len(results)} results, and the limits are "
            f"{MAX_STEPS} and {MAX_RESULTS}. Split it"
        )
    lower = partial(_lower, results) if wanted is None else partial(_lower_joint, results, wanted)
    slots = range(len(script.scalars))
    if first:
        run_time = [slot for slot in slots if slot not in first.constant_slots]
    else:
        run_time = run_time_slots(lower, script)
    fresh = _generalized(script, lambda variant: lower(variant, probe_values(run_time)))
    if script.rows == (1,) and script.per_group is not None:
        fresh = _for_one_row(
            fresh, script, results, lambda variant: lower(variant, probe_values(run_time))
        )
    fresh = replace(fresh, constant_slots=tuple(slot for slot in slots if slot not in run_time))
    _first_traces.put(key, first or fresh)
    sizes = () if fresh.program.resizable else script.widths if fresh.any_rows else shapes
    return _traces.put((key, fresh.constants(script.scalars), sizes), fresh)


def lower_exactly(script: Script, results: tuple[int, ...]) -> Program:
    """Return the Program for a `script` that has no run-time scalars, without cache or probes."""
    return _lower(results, script, {}).program


def fits(
    program: Program, rows: Sequence[int], widths: Sequence[int], shapes: Sequence[Sequence[int]]
) -> bool:
    """Whether the accumulators and the tensors have the shapes that `program` expects."""

    def has_shape(dims: Dims, shape: Sequence[int]) -> bool:
        first = dims[:1] == (ANY_SIZE,)
        return program.shape(dims[first:], rows, widths) == tuple(shape[first:])

    return has_shape(program.widths, widths) and all(map(has_shape, program.tensors, shapes))


def _generalized(script: Script, lower: Callable[[Script], Trace]) -> Trace:
    """Lower `script`, and mark the Trace as valid for other sizes where that is so.

    The test is to lower again with huge probe sizes. If the Program is the same, it does not depend
    on the leading axes. If it is the same apart from N, it is also resizable.
    """
    traced = lower(script)
    if may_clamp_or_wrap(script):
        return traced
    program = traced.program
    rows, probe_width = probe_rows(script.rows), probe_size(len(script.rows))
    attempts = [(program, script.widths)]
    if _treats_columns_alike(program) and not traced.joint_graph:
        attempts.insert(0, (program.resized(probe_width - 1), (probe_width - 1,)))
    for expected, widths in attempts:
        tensors = tuple(
            TensorType(expected.shape(dims, rows, widths), tensor.dtype)
            for dims, tensor in zip(expected.tensors, script.tensors, strict=False)
        )
        with contextlib.suppress(StepError):
            probed = lower(script._replace(rows=rows, widths=widths, tensors=tensors))
            if (probed.program, probed.joint_graph) == (expected, traced.joint_graph):
                program = replace(program, resizable=expected is not program)
                return replace(traced, program=program, any_rows=True)
    return traced


def _for_one_row(
    traced: Trace, script: Script, results: tuple[int, ...], lower: Callable[[Script], Trace]
) -> Trace:
    """Return the Trace for a grouped matmul with one row. See `one_row` for the problem.

    `traced`, the trace with one row, serves if every result has rows. Otherwise the script is
    traced with many rows, and the Program must not depend on how many.
    """

    def taller(rows: int) -> Script | None:
        return with_many_rows(script, rows, lambda variant: _lower(results, variant, {}).program)

    def shapes(program: Program) -> list[tuple[int, ...]]:
        forward_results = program.results[: len(results)]
        return [
            program.shape(result.dims, script.rows, script.widths) for result in forward_results
        ]

    (rows,) = probe_rows((2,))
    if not (first := taller(rows)):
        return traced
    tall_trace, second = lower(first), taller(rows + 2)
    # A gradient that has the row count as a constant is refused later, as it is for more rows.
    fixes_rows = tall_trace.joint_graph and tall_trace.joint_graph.fixes_rows
    general = fixes_rows or (second and lower(second).program == tall_trace.program)
    if not general or shapes(tall_trace.program) != shapes(traced.program):
        raise refuse(
            "it has a result without rows, and treats the grouped call's single row differently "
            "from many, as `squeeze()` does. Name the dimensions, or compute that result outside "
            "the call"
        )
    program = with_rowless_marked(tall_trace.program)
    joint_graph = tall_trace.joint_graph and replace(tall_trace.joint_graph, program=program)
    return replace(tall_trace, program=program, joint_graph=joint_graph)


def _treats_columns_alike(program: Program) -> bool:
    """Whether every node and result uses all N columns in order, or only a broadcast column."""
    (width, *others) = program.widths
    columns = [node.columns for node in program.nodes]
    columns += [piece.columns for result in program.results for piece in result.pieces]
    return (
        width > 1
        and not others
        and all(used.offset == 0 and used.modes in ((), ((width, 1),)) for used in columns)
        and not any(node.op == "top" for node in program.nodes)
    )


def _lower(results: tuple[int, ...], script: Script, probes: dict[int, float]) -> Trace:
    """Lower the forward pass of `script`, with `probes` in place of its run-time scalars."""

    def finish(lowering: Lowering) -> Trace:
        builder = lowering.builder
        outputs = cut_results(builder, [returned(lowering, step) for step in results])
        program = without_unread_keys(Program((), (), script.widths).with_results(builder, outputs))
        sources = {node.source for _, node in program.find("input")}
        if len(sources) > MAX_TENSORS:
            raise refuse(
                f"it reads {len(sources)} tensors, and the limit is {MAX_TENSORS}. "
                "Combine some first"
            )
        draws = len(script.tensors) in sources
        # A result keeps its dtype if the user cast it, if it is not floating, or if it is a
        # statistic, such as a row's sum, that needs its fp32 precision.
        keeps_dtype = (
            is_cast(
                script.steps[step if result.dtype == torch.float32 else viewed(script.steps, step)]
            )
            or not result.dtype.is_floating_point
            or lowering.value(lowering.outcomes[step]).is_summary
            for step, result in zip(results, program.results, strict=True)
        )
        seed_dims = ((SEED_WORDS,),) if draws else ()
        program = replace(program, tensors=tensor_dims(program, script) + seed_dims)
        return Trace(program, tuple(keeps_dtype), draws)

    return replay(Lowering(script, probes), finish)


def _lower_joint(
    results: tuple[int, ...], wanted: tuple[bool, ...], script: Script, probes: dict[int, float]
) -> Trace:
    """Like `_lower`, but for the joint graph of the forward and backward passes."""
    joint_graph = differentiate(script, probes, results, wanted)
    return Trace(joint_graph.program, joint_graph=joint_graph)
