"""From a tape to a Program, remembered across sizes and across values of its numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from epifuse.memo import Memo
from epifuse.program.graph import Program
from epifuse.program.lower import Script, replay
from epifuse.program.steps import StepError, is_cast_step, refuse
from epifuse.program.values import Shape, natural_axes

MAX_STEPS = 2000
MAX_TENSOR_READS = 16
MAX_RESULTS = 8


@dataclass(frozen=True)
class Trace:
    program: Program
    casts: tuple[bool, ...]  # for each result, whether its last step was an explicit cast
    constant_slots: tuple[int, ...]  # the numbers whose values are part of the Program

    def constants(self, numbers: Sequence[Any]) -> tuple[str, ...]:
        return tuple([repr(numbers[slot]) for slot in self.constant_slots])

    def result_dtypes(self, default: torch.dtype) -> tuple[torch.dtype, ...]:
        pairs = zip(self.program.result_dtypes, self.casts, strict=True)
        return tuple(result_dtype(dtype, cast, default) for dtype, cast in pairs)


def result_dtype(traced: torch.dtype, cast: bool, default: torch.dtype) -> torch.dtype:
    return traced if cast or not traced.is_floating_point else default


# The first trace of each key says which numbers are constants. Their values complete the key.
_first_traces: Memo[Trace] = Memo(1024)
_traces: Memo[Trace] = Memo(1024)


def trace(script: Script, results: tuple[int, ...]) -> Trace:
    """Raises `StepError` for an epilogue that cannot be compiled."""
    key = (
        script.steps,
        results,
        natural_axes(script.acc_shape),
        script.acc_shape[-1],
        tuple((natural_axes(tensor.shape), tensor.dtype) for tensor in script.tensors),
        torch.get_default_dtype(),
    )
    first = _first_traces.get(key)
    known = _traces.get((key, first.constants(script.numbers))) if first else None
    if known and fits(known.program, script.acc_shape, [tensor.shape for tensor in script.tensors]):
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
        free = _followed_slots(lambda chosen: _follows(script, results, chosen), [], list(slots))
    fresh = _lower(script, results, free, _STAND_IN_STARTS[0])
    _first_traces.put(key, first or fresh)
    return _traces.put((key, fresh.constants(script.numbers)), fresh)


def fits(program: Program, acc_shape: Shape, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether each dimension that the Program reads has the size of the axis it runs along."""
    return all(
        len(node.axes) == len(shapes[node.source])
        and all(
            size == 1 or (axis is not None and size == acc_shape[axis])
            for axis, size in zip(node.axes, shapes[node.source], strict=True)
        )
        for _, node in program.find("input")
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


def _lower(script: Script, results: tuple[int, ...], free: list[int], start: float) -> Trace:
    lowering = replay(script, {slot: start + slot * _STAND_IN_GAP for slot in free})
    nodes = []
    for step in results:
        outcome = lowering.outcomes[step]
        if not isinstance(outcome, torch.Tensor):
            raise refuse("it returns something other than a tensor")
        if outcome.shape != script.acc_shape:
            raise refuse(
                f"a result has shape {tuple(outcome.shape)}, and must have the product's shape, "
                f"{script.acc_shape}. Check that each argument broadcasts to that"
            )
        nodes.append(lowering.value(outcome).node)
    program = lowering.builder.finish(nodes)
    if (reads := len(list(program.find("input")))) > MAX_TENSOR_READS:
        raise refuse(
            f"it reads {reads} tensors, and the limit is {MAX_TENSOR_READS}. Combine some first"
        )
    constant = set(range(len(script.numbers))).difference(free) | lowering.refused_slots
    casts = tuple(is_cast_step(script.steps[step]) for step in results)
    return Trace(program, casts, tuple(sorted(constant)))
