"""From a script to a Program, remembered across sizes and across values of its numbers."""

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
from epifuse.ir.graph import Program, TensorType
from epifuse.ir.joint_graph import JointGraph
from epifuse.ir.passes.align_splits import cut_results
from epifuse.ir.passes.topk_values_only import without_unread_keys
from epifuse.lowering.aten import Lowering, replay
from epifuse.lowering.results import returned, tensor_dims
from epifuse.lowering.steps import Script, is_cast, may_clamp_or_wrap, vast_rows, vast_size, viewed
from epifuse.lowering.values.inputs import SEED_WORDS

MAX_STEPS = 2000
MAX_TENSORS = 16
MAX_RESULTS = 8
_INT8_DEFAULTS = (torch.int32, torch.int8)  # of a call, and of a stage that feeds another


@dataclass(frozen=True)
class Trace:
    program: Program
    own_dtypes: tuple[bool, ...] = ()  # whether each result keeps the dtype it was traced in
    draws: bool = False  # the Program's last tensor is a seed, which the caller must draw
    derivative: JointGraph | None = None  # if that is what the Program is
    constant_slots: tuple[int, ...] = ()  # the numbers whose values are part of the Program
    any_rows: bool = False  # the Program holds for any sizes of the leading axes
    visible: int | None = None  # if the results after so many are parts of those
    quantized: tuple[int, ...] = ()  # the results that stand for QTensors

    def constants(self, numbers: Sequence[Any]) -> tuple[str, ...]:
        return tuple([repr(numbers[slot]) for slot in self.constant_slots])

    def result_dtypes(self, default: torch.dtype) -> tuple[torch.dtype, ...]:
        """Of those that the caller sees."""
        pairs = zip(self.program.result_dtypes, self.own_dtypes, strict=True)
        return self.floating_if_quantized([dtype if own else default for dtype, own in pairs])

    def floating_if_quantized(self, dtypes: Sequence[torch.dtype]) -> tuple[torch.dtype, ...]:
        """Raw int8 operands make integers the default, which no QTensor stands for."""
        return tuple(
            torch.bfloat16 if place in self.quantized and own in _INT8_DEFAULTS else own
            for place, own in enumerate(dtypes[: self.visible])
        )


# The first trace of each key says which numbers are constants. Their values complete the key,
# with the sizes that the Program depends on.
_first_traces: Memo[Trace] = Memo(1024)
_traces: Memo[Trace] = Memo(1024)


def trace(
    script: Script, results: tuple[int, ...], wanted: tuple[bool, ...] | None = None
) -> Trace:
    """Raises `StepError` for an epilogue that cannot be compiled.

    With `wanted`, it traces the Derivative, for the products and for the tensors that are marked.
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
    for sizes in ((), script.widths, shapes) if first else ():
        known = _traces.get((key, first and first.constants(script.numbers), sizes))
        if known and fits(known.program, script.rows, script.widths, shapes[2:]):
            if known.program.resizable:
                return replace(known, program=known.program.resized(script.widths[0]))
            return known
    if len(script.steps) > MAX_STEPS or len(results) > MAX_RESULTS:
        raise refuse(
            f"it has {len(script.steps)} steps and {len(results)} results, and the limits are "
            f"{MAX_STEPS} and {MAX_RESULTS}. Split it"
        )
    lower = partial(_lower, results) if wanted is None else partial(_derive, results, wanted)
    slots = range(len(script.numbers))
    if first:
        free = [slot for slot in slots if slot not in first.constant_slots]
    else:
        free = run_time_slots(lower, script)
    fresh = _generalised(script, lambda own: lower(own, probe_values(free)))
    if script.rows == (1,) and script.per_group is not None:
        fresh = _for_lone_row(fresh, script, results, lambda own: lower(own, probe_values(free)))
    fresh = replace(fresh, constant_slots=tuple(slot for slot in slots if slot not in free))
    _first_traces.put(key, first or fresh)
    sizes = () if fresh.program.resizable else script.widths if fresh.any_rows else shapes
    return _traces.put((key, fresh.constants(script.numbers), sizes), fresh)


def fits(
    program: Program, rows: Sequence[int], widths: Sequence[int], shapes: Sequence[Sequence[int]]
) -> bool:
    """Whether the products and the tensors have the shapes that the Program takes them to have."""
    return program.shape(program.widths, rows, widths) == tuple(widths) and all(
        program.shape(dims, rows, widths) == tuple(shape)
        for dims, shape in zip(program.tensors, shapes, strict=False)
    )


def _generalised(script: Script, lower: Callable[[Script], Trace]) -> Trace:
    """Find which sizes the Program depends on, by tracing again with vastly larger ones."""
    found = lower(script)
    if may_clamp_or_wrap(script):
        return found
    program = found.program
    rows, large = vast_rows(script.rows), vast_size(len(script.rows))
    attempts = [(program, script.widths)]
    if _treats_columns_alike(program) and not found.derivative:
        attempts.insert(0, (program.resized(large - 1), (large - 1,)))
    for expected, widths in attempts:
        tensors = tuple(
            TensorType(expected.shape(dims, rows, widths), tensor.dtype)
            for dims, tensor in zip(expected.tensors, script.tensors, strict=False)
        )
        with contextlib.suppress(StepError):
            other = lower(script._replace(rows=rows, widths=widths, tensors=tensors))
            if (other.program, other.derivative) == (expected, found.derivative):
                program = replace(program, resizable=expected is not program)
                return replace(found, program=program, any_rows=True)
    return found


def _for_lone_row(
    traced: Trace, script: Script, results: tuple[int, ...], lower: Callable[[Script], Trace]
) -> Trace:
    """The trace of a grouped call's many rows, if that of its one row will not do."""

    def taller(rows: int) -> Script | None:
        return with_many_rows(script, rows, lambda own: _lower(results, own, {}).program)

    def shapes(program: Program) -> list[tuple[int, ...]]:
        own = program.results[: len(results)]
        return [program.shape(result.dims, script.rows, script.widths) for result in own]

    (rows,) = vast_rows((2,))
    if not (first := taller(rows)):
        return traced
    found, second = lower(first), taller(rows + 2)
    # A gradient that holds the number of rows is refused later, as it is for more rows.
    holds_count = found.derivative and found.derivative.fixes_rows
    general = holds_count or (second and lower(second).program == found.program)
    if not general or shapes(found.program) != shapes(traced.program):
        raise refuse(
            "it has a result without rows, and treats the grouped call's single row differently "
            "from many, as `squeeze()` does. Name the dimensions, or compute that result outside "
            "the call"
        )
    program = with_rowless_marked(found.program)
    derivative = found.derivative and replace(found.derivative, program=program)
    return replace(found, program=program, derivative=derivative)


def _treats_columns_alike(program: Program) -> bool:
    (width, *others) = program.widths
    columns = [node.columns for node in program.nodes]
    columns += [piece.columns for result in program.results for piece in result.pieces]
    return (
        width > 1
        and not others
        and all(own.offset == 0 and own.modes in ((), ((width, 1),)) for own in columns)
        and not any(node.op == "top" for node in program.nodes)
    )


def _lower(results: tuple[int, ...], script: Script, stand_ins: dict[int, float]) -> Trace:
    def finish(lowering: Lowering) -> Trace:
        builder = lowering.builder
        outputs = cut_results(builder, [returned(lowering, step) for step in results])
        program = without_unread_keys(Program((), (), script.widths).holding(builder, outputs))
        sources = {node.source for _, node in program.find("input")}
        if len(sources) > MAX_TENSORS:
            raise refuse(
                f"it reads {len(sources)} tensors, and the limit is {MAX_TENSORS}. "
                "Combine some first"
            )
        draws = len(script.tensors) in sources
        own = (
            is_cast(
                script.steps[step if result.dtype == torch.float32 else viewed(script.steps, step)]
            )
            or not result.dtype.is_floating_point
            or lowering.value(lowering.outcomes[step]).is_summary
            for step, result in zip(results, program.results, strict=True)
        )
        program = replace(program, tensors=tensor_dims(program, script) + ((SEED_WORDS,),) * draws)
        return Trace(program, tuple(own), draws)

    return replay(Lowering(script, stand_ins), finish)


def _derive(
    results: tuple[int, ...], wanted: tuple[bool, ...], script: Script, stand_ins: dict[int, float]
) -> Trace:
    derivative = differentiate(script, stand_ins, results, wanted)
    return Trace(derivative.program, derivative=derivative)
