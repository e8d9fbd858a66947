"""From a script to a Program, remembered across sizes and across values of its numbers."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from epifuse.memo import Memo
from epifuse.program.cuts import cut_results
from epifuse.program.graph import Dims, Piece, Program, Result
from epifuse.program.leaves import SEED_WORDS
from epifuse.program.lower import Lowering, replay
from epifuse.program.steps import (
    Script,
    StepError,
    TensorType,
    is_cast,
    may_clamp_or_wrap,
    refuse,
    step_name,
    vast_rows,
    vast_size,
    viewed,
)
from epifuse.program.values import is_axis, pieces, settled_roles

MAX_STEPS = 2000
MAX_TENSORS = 16
MAX_RESULTS = 8


@dataclass(frozen=True)
class Trace:
    program: Program
    own_dtypes: tuple[bool, ...]  # for each result, whether it keeps the dtype it was traced in
    constant_slots: tuple[int, ...]  # the numbers whose values are part of the Program
    draws: bool  # the Program's last tensor is a seed, which the caller must draw
    any_rows: bool = False  # the Program holds for any sizes of the leading axes

    def constants(self, numbers: Sequence[Any]) -> tuple[str, ...]:
        return tuple([repr(numbers[slot]) for slot in self.constant_slots])

    def result_dtypes(self, default: torch.dtype) -> tuple[torch.dtype, ...]:
        pairs = zip(self.program.result_dtypes, self.own_dtypes, strict=True)
        return tuple(dtype if own else default for dtype, own in pairs)


# The first trace of each key says which numbers are constants. Their values complete the key,
# with the sizes that the Program depends on.
_first_traces: Memo[Trace] = Memo(1024)
_traces: Memo[Trace] = Memo(1024)


def trace(script: Script, results: tuple[int, ...]) -> Trace:
    """Raises `StepError` for an epilogue that cannot be compiled."""
    shapes = (script.rows, script.widths, *(tensor.shape for tensor in script.tensors))
    key = (
        script.steps,
        results,
        tuple(tuple(min(size, 2) for size in shape) for shape in shapes),
        tuple(tensor.dtype for tensor in script.tensors),
        torch.get_default_dtype(),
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
    slots = range(len(script.numbers))
    if first:
        free = [slot for slot in slots if slot not in first.constant_slots]
    else:
        free = _followed_slots(partial(_follows, script, results), [], list(slots))
    fresh = _generalised(script, partial(_lower, results=results, free=free))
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
    if _treats_columns_alike(program):
        attempts.insert(0, (program.resized(large - 1), (large - 1,)))
    for expected, widths in attempts:
        tensors = tuple(
            TensorType(expected.shape(dims, rows, widths), tensor.dtype)
            for dims, tensor in zip(expected.tensors, script.tensors, strict=False)
        )
        with contextlib.suppress(StepError):
            other = script._replace(rows=rows, widths=widths, tensors=tensors)
            if lower(other).program == expected:
                program = replace(program, resizable=expected is not program)
                return replace(found, program=program, any_rows=True)
    return found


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


# Stand-ins lie between 0 and 1, which every probability and slope accepts, and rise with the slot.
_STAND_IN_STARTS = (0.1372950468, 0.5319860247)
_STAND_IN_GAP = 0.0000713


def _follows(script: Script, results: tuple[int, ...], slots: list[int]) -> bool:
    """Whether these numbers reach the Program unchanged, which two sets of stand-ins reveal."""
    try:
        one, other = (_lower(script, results, slots, start) for start in _STAND_IN_STARTS)
    except StepError:
        return False
    return one == other


def _followed_slots(
    follows: Callable[[list[int]], bool], chosen: list[int], rest: list[int]
) -> list[int]:
    if not rest or follows(chosen + rest):
        return chosen + rest
    if len(rest) == 1:
        return chosen
    half = len(rest) // 2
    return _followed_slots(follows, _followed_slots(follows, chosen, rest[:half]), rest[half:])


def _lower(
    script: Script, results: tuple[int, ...], free: list[int], start: float = _STAND_IN_STARTS[0]
) -> Trace:
    def finish(lowering: Lowering) -> Trace:
        builder = lowering.builder
        outputs = cut_results(builder, [_result(lowering, step) for step in results])
        program = Program((), (), script.widths).holding(builder, outputs)
        sources = {node.source for _, node in program.find("input")}
        if len(sources) > MAX_TENSORS:
            raise refuse(
                f"it reads {len(sources)} tensors, and the limit is {MAX_TENSORS}. "
                "Combine some first"
            )
        dims = tuple(_tensor_dims(program, script, source) for source in range(len(script.tensors)))
        draws = len(dims) in sources
        own = (
            is_cast(
                script.steps[step if result.dtype == torch.float32 else viewed(script.steps, step)]
            )
            or not result.dtype.is_floating_point
            or lowering.value(lowering.outcomes[step]).is_summary
            for step, result in zip(results, program.results, strict=True)
        )
        constant = set(range(len(script.numbers))).difference(free)
        program = replace(program, tensors=dims + ((SEED_WORDS,),) * draws)
        return Trace(program, tuple(own), tuple(sorted(constant)), draws)

    return replay(script, {slot: start + slot * _STAND_IN_GAP for slot in free}, finish)


def _result(lowering: Lowering, step: int) -> Result:
    outcome = lowering.outcomes[step]
    if not isinstance(outcome, torch.Tensor):
        raise refuse("it returns something other than a tensor")
    value = lowering.value(outcome)
    roles = settled_roles(value, lowering.script.rows)
    dims = (
        role if role and is_axis(role) else size
        for role, size in zip(roles, value.shape, strict=True)
    )
    parts = tuple(Piece(*piece) for piece in pieces(value, roles))
    contiguous = step_name(lowering.script.steps[step]) == "contiguous"
    return Result(tuple(dims), value.dtype, parts, contiguous)


def _tensor_dims(program: Program, script: Script, source: int) -> Dims:
    shape = script.tensors[source].shape
    reads = [node.axes for _, node in program.find("input") if node.source == source]
    # A tensor that only lends its shape most likely follows the axes that have its sizes.
    alike = {size: axis - len(script.rows) - 1 for axis, size in enumerate(script.rows) if size > 1}
    axes = reads[0] if reads else tuple(map(alike.get, shape))
    return tuple(
        axis if axis and is_axis(axis) else size for axis, size in zip(axes, shape, strict=True)
    )
