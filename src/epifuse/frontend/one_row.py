"""Traces a grouped matmul that has a single row, and a result without rows.

With one row, a trace cannot tell `acc` from `acc.sum(0, keepdim=True)`. The difference matters: a
grouped matmul scatters only the former, and must leave a row that belongs to no group out of the
latter. So the script is traced as if it had many rows, and that Program runs on the single row.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from epifuse.errors import StepError
from epifuse.ir.graph import ROWS, Program, TensorType
from epifuse.lowering.steps import Script, Step, step_name, with_integers


def with_many_rows(script: Script, rows: int, lower: Callable[[Script], Program]) -> Script | None:
    """Return the one-row `script` rewritten for `rows` rows.

    Return None if every result has rows, or if the epilogue is valid only for one row. No other
    dimension may be a multiple of `rows`, or a view could mistake that dimension for the rows.
    """

    def taller(is_per_row: Callable[[TensorType], bool]) -> tuple[TensorType, ...]:
        return tuple(
            tensor._replace(shape=(rows, *tensor.shape[1:]))
            if tensor.shape[:1] == (1,)
            and is_per_row(tensor)
            and source not in (script.per_group or ())
            else tensor
            for source, tensor in enumerate(script.tensors)
        )

    # A tensor's leading size of 1 may be the row or a broadcast. Try the likeliest reading first.
    for tensors in dict.fromkeys([taller(_may_be_per_row), taller(lambda _: True), script.tensors]):
        if lowered := _lower_taller(script._replace(rows=(rows,), tensors=tensors), lower):
            tall_script, program = lowered
            return None if all(ROWS in result.dims for result in program.results) else tall_script
    return None


def with_rowless_marked(program: Program) -> Program:
    """Return `program` with `rowless` set on each result that has no row dimension."""
    results = (result._replace(rowless=ROWS not in result.dims) for result in program.results)
    return replace(program, results=tuple(results))


def _lower_taller(
    script: Script, lower: Callable[[Script], Program]
) -> tuple[Script, Program] | None:
    """Return `script` with its steps adapted to its rows, and its Program. None if that fails.

    A step such as `view(1, -1)` may have taken its leading 1 from the row count. Each such step
    gets the new row count, and is changed back if lowering then fails there.
    """
    steps = [_with_leading_size(script.rows[0], step) for step in script.steps]
    while True:
        try:
            adapted = script._replace(steps=tuple(steps))
            return adapted, lower(adapted)
        except StepError as error:
            if error.step < 0 or steps[error.step] == script.steps[error.step]:
                return None
            steps[error.step] = script.steps[error.step]


def _may_be_per_row(tensor: TensorType) -> bool:
    """Guess whether a leading size of 1 is the row.

    A float tensor of shape (1,) is more likely a scale, while an integer one is a row's target.
    """
    return len(tensor.shape) > 1 or not tensor.dtype.is_floating_point


def _with_leading_size(rows: int, step: Step) -> Step:
    """Return `step` with `rows` as its first size, if the step takes sizes and the first is 1."""
    if step_name(step) not in ("view", "reshape", "expand", "arange"):
        return step
    positions = itertools.count()
    return with_integers([step], lambda size: rows if next(positions) == 0 and size == 1 else size)[
        0
    ]
