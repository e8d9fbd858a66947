"""Which results of a product with a single row have that row as their first dimension.

A trace cannot tell, since `acc` and `acc.sum(0, keepdim=True)` then have the same shape. But a
grouped call must scatter only the former. So the script is traced again as if it had two rows.
"""

import itertools
from collections.abc import Callable

from epifuse.program.graph import ROWS, Program
from epifuse.program.steps import Script, Step, StepError, TensorType, step_name, with_integers


def rowless_results(script: Script, lower: Callable[[Script], Program]) -> list[int]:
    """The places of the results whose first dimension is 1, however many rows there are."""
    # A tensor's leading 1 may be the row or a broadcast. The likeliest reading comes first.
    readings = (
        tuple(_with_two_rows(t) if _may_be_per_row(t) else t for t in script.tensors),
        tuple(map(_with_two_rows, script.tensors)),
        script.tensors,
    )
    for tensors in dict.fromkeys(readings):
        if program := _lower_taller(script._replace(rows=(2,), tensors=tensors), lower):
            dims = enumerate(result.dims for result in program.results)
            return [place for place, each in dims if each[:1] == (1,) and ROWS not in each]
    return []


def _lower_taller(script: Script, lower: Callable[[Script], Program]) -> Program | None:
    """A step that asks for a leading size of 1 gets 2 instead, unless that makes the step fail."""
    steps = [*map(_asking_for_two_rows, script.steps)]
    while True:
        try:
            return lower(script._replace(steps=tuple(steps)))
        except StepError as error:
            if error.step < 0 or steps[error.step] == script.steps[error.step]:
                return None
            steps[error.step] = script.steps[error.step]


def _may_be_per_row(tensor: TensorType) -> bool:
    """A float of shape (1,) is more likely a scale, and an integer a row's target."""
    return len(tensor.shape) > 1 or not tensor.dtype.is_floating_point


def _with_two_rows(tensor: TensorType) -> TensorType:
    return tensor._replace(shape=(2, *tensor.shape[1:])) if tensor.shape[:1] == (1,) else tensor


def _asking_for_two_rows(step: Step) -> Step:
    if step_name(step) not in ("view", "reshape", "expand", "arange"):
        return step
    places = itertools.count()
    return with_integers([step], lambda size: 2 if next(places) == 0 and size == 1 else size)[0]
