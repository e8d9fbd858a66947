"""What `out` may share memory with. Addresses change, so this is checked on every call."""

import itertools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from epifuse.plan.problem import Layout, Problem, View


class _Pair(NamedTuple):
    out: View
    other: View
    may_coincide: bool  # element for element, which is an update in place


class AliasCheck:
    def __init__(self, problem: Problem, layouts: Sequence[Layout], given: Sequence[bool]) -> None:
        """`given` marks the results that the caller supplied. New ones overlap nothing."""
        self._layouts = layouts
        self._spans = [layout.span_bytes for layout in layouts]
        outs = list(itertools.compress(problem.outputs, given))
        self._pairs = [_Pair(one, other, False) for one, other in itertools.combinations(outs, 2)]
        for out in outs:
            _check_distinct_elements(layouts[out.slot])
            self._pairs += [_Pair(out, operand, False) for operand in (problem.a, problem.b)]
            self._pairs += [
                _Pair(
                    out,
                    view,
                    view.strides == out.strides and view.dtype.itemsize == out.dtype.itemsize,
                )
                for view in problem.inputs.values()
                if not view.by_value
            ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        for out, other, may_coincide in self._pairs:
            start, other_start = tensors[out.slot].data_ptr(), tensors[other.slot].data_ptr()
            if (
                start >= other_start + self._spans[other.slot]
                or other_start >= start + self._spans[out.slot]
            ):
                continue
            if may_coincide and start == other_start:
                continue
            if np.shares_memory(
                _outline(self._layouts[out.slot], start),
                _outline(self._layouts[other.slot], other_start),
            ):
                raise ValueError(
                    f"`out` for {out.name} overlaps {other.name}. It may be exactly one of the "
                    "epilogue's full-size tensors, and must share memory with nothing else. "
                    "Pass a separate tensor."
                )


def _outline(layout: Layout, address: int) -> Any:
    """An array with a tensor's addresses, for NumPy's exact overlap test. It is never read."""
    size = layout.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"<u{size}",
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _check_distinct_elements(layout: Layout) -> None:
    reach = 0
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in layout.shape:
            raise ValueError(
                f"`out` has shape {layout.shape} and strides {layout.strides}, so its rows overlap "
                "or interleave. Pass a tensor that is not expanded."
            )
        reach += (size - 1) * stride
