"""Answers what an epilogue asks about its intermediate values while it is being recorded.

A proxy knows neither its shape, its dtype nor whether it requires grad, and a step does not know
how many tensors it returns. Finding out takes a replay of the steps so far, so answers are cached.
"""

import contextlib
from typing import Any, NamedTuple

import torch

from epifuse.autodiff.differentiate import values_requiring_grad
from epifuse.caching import Memo
from epifuse.errors import StepError
from epifuse.ir.graph import Dims, TensorType, is_axis
from epifuse.lowering.aten import Lowering, replay
from epifuse.lowering.steps import Script, may_clamp_or_wrap, probe_rows
from epifuse.torch_compat import tree_map_only


class Description(NamedTuple):
    """A tensor's dtype and dimensions, with its leading axes named instead of sized."""

    dims: Dims
    dtype: torch.dtype


_for_any_rows: Memo[Any] = Memo(1024)
_requiring_grad: Memo[frozenset[int]] = Memo(1024)


def describe(script: Script, step: int) -> tuple[Any, bool]:
    """Describe the value of `step`, and say whether that holds for any sizes of the leading axes.

    The description is a `Description`, or a list with one for each tensor that the step returns. It
    is taken to hold for any sizes if a replay with huge probe sizes gives the same answer.
    """
    if may_clamp_or_wrap(script):
        return _replay_and_describe(script, step), False
    axes = {size: axis - len(script.rows) - 1 for axis, size in enumerate(script.rows) if size > 1}
    rows = probe_rows(script.rows)
    probe_script = script._replace(
        rows=rows,
        tensors=tuple(
            TensorType(
                tuple(rows[axes[size] + 1] if size in axes else size for size in shape), dtype
            )
            for shape, dtype in script.tensors
        ),
    )
    key = probe_script, step, torch.get_default_dtype()
    if (cached := _for_any_rows.get(key)) is not None:
        return cached, True
    description = _replay_and_describe(script, step)
    with contextlib.suppress(StepError):
        if _replay_and_describe(probe_script, step) == description:
            return _for_any_rows.put(key, description), True
    return description, False


def requires_grad(script: Script, flags: tuple[bool, ...], step: int) -> bool:
    """Whether a step's value requires grad, given a flag for each matmul and then each tensor."""
    key = script.steps, flags, tuple(tensor.dtype for tensor in script.tensors)
    steps = _requiring_grad.get(key)
    if steps is None:
        steps = _requiring_grad.put(key, values_requiring_grad(script, flags))
    return step in steps


def _replay_and_describe(script: Script, step: int) -> Any:
    """Replay `script`, and describe the tensors that `step` returns."""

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
