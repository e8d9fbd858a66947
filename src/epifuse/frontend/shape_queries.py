"""What an epilogue may ask of its values while it runs: shapes, dtypes, counts, `requires_grad`."""

import contextlib
from typing import Any, NamedTuple

import torch

from epifuse.autodiff.differentiate import values_requiring_grad
from epifuse.caching import Memo
from epifuse.errors import StepError
from epifuse.ir.graph import Dims, TensorType, is_axis
from epifuse.lowering.aten import Lowering, replay
from epifuse.lowering.steps import Script, may_clamp_or_wrap, vast_rows
from epifuse.torch_compat import tree_map_only


class Description(NamedTuple):
    dims: Dims
    dtype: torch.dtype


_for_any_rows: Memo[Any] = Memo(1024)
_requiring_grad: Memo[frozenset[int]] = Memo(1024)


def describe(script: Script, step: int) -> tuple[Any, bool]:
    """A Description, or a list of them, and whether it holds for any sizes of the leading axes."""
    if may_clamp_or_wrap(script):
        return _described(script, step), False
    axes = {size: axis - len(script.rows) - 1 for axis, size in enumerate(script.rows) if size > 1}
    rows = vast_rows(script.rows)
    vast = script._replace(
        rows=rows,
        tensors=tuple(
            TensorType(
                tuple(rows[axes[size] + 1] if size in axes else size for size in shape), dtype
            )
            for shape, dtype in script.tensors
        ),
    )
    key = vast, step, torch.get_default_dtype()
    if (known := _for_any_rows.get(key)) is not None:
        return known, True
    found = _described(script, step)
    with contextlib.suppress(StepError):
        if _described(vast, step) == found:
            return _for_any_rows.put(key, found), True
    return found, False


def requires_grad(script: Script, flags: tuple[bool, ...], step: int) -> bool:
    """Whether a step's value requires grad, given a flag for each product and then each tensor."""
    key = script.steps, flags, tuple(tensor.dtype for tensor in script.tensors)
    steps = _requiring_grad.get(key)
    if steps is None:
        steps = _requiring_grad.put(key, values_requiring_grad(script, flags))
    return step in steps


def _described(script: Script, step: int) -> Any:
    def finish(lowering: Lowering) -> Any:
        def description(tensor: torch.Tensor) -> Description:
            value = lowering.value(tensor)
            pairs = zip(value.roles, value.shape, strict=True)
            dims = (role if role and is_axis(role) else size for role, size in pairs)
            return Description(tuple(dims), value.dtype)

        outcome = lowering.outcomes[step]
        return tree_map_only(
            torch.Tensor, description, list(outcome) if isinstance(outcome, tuple) else outcome
        )

    return replay(Lowering(script, {}), finish)
