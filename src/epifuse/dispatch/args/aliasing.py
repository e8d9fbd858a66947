"""Check that `out` shares no memory with a call's other tensors, except to update one in place.

Addresses change, so the check runs on every call.
"""

import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from epifuse.plan.problem.layout import Layout


class _SlotPair(NamedTuple):
    """The slots of an `out` and of another tensor that it must be compared with."""

    out: int
    other: int
    may_coincide: bool  # the two may be the very same elements, which is an update in place


class AliasCheck:
    """The overlap tests for one prepared call."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        operand_count: int,
        first_part: int,
        is_supplied: Sequence[bool],
        conflicts: Collection[tuple[int, int]],
    ) -> None:
        """Work out which slots to compare.

        `layouts` covers the operands, the epilogue's tensors, the parts of quantized operands (from
        the slot `first_part`) and the results. `is_supplied` marks the results that the caller
        passed as `out`, since new results overlap nothing. `conflicts` holds the (result, argument)
        slots that the plan cannot update in place.
        """
        self._layouts, self._conflicts = layouts, conflicts
        self._spans = [layout.span_bytes for layout in layouts]
        first_out = len(layouts) - len(is_supplied)
        self._names = [
            *("ab"[slot % 2] for slot in range(operand_count)),
            *(f"the epilogue's tensor {index}" for index in range(first_part - operand_count)),
            *["a part of a quantized operand"] * (first_out - first_part),
            *(f"result {index}" for index in range(len(is_supplied))),
        ]
        outs = [slot for slot, supplied in enumerate(is_supplied, first_out) if supplied]
        self._pairs = []
        for out in outs:
            _check_distinct_elements(layouts[out])
            for other in (*range(first_out), *outs[: outs.index(out)]):
                alike = _footprint(layouts[out]) == _footprint(layouts[other])
                if not layouts[other].by_value:
                    self._pairs.append(
                        _SlotPair(out, other, alike and operand_count <= other < first_part)
                    )

    def separate(self, tensors: list[torch.Tensor]) -> None:
        """Raise on an overlap, and copy an argument that the plan cannot update in place."""
        for out, other, may_coincide in self._pairs:
            start, other_start = tensors[out].data_ptr(), tensors[other].data_ptr()
            if start >= other_start + self._spans[other] or other_start >= start + self._spans[out]:
                continue
            if may_coincide and start == other_start:
                if (out, other) in self._conflicts:
                    tensors[other] = _cloned(tensors[other])
            elif np.shares_memory(
                _address_view(self._layouts[out], start),
                _address_view(self._layouts[other], other_start),
            ):
                raise ValueError(
                    f"`out` for {self._names[out]} overlaps {self._names[other]}. It may be "
                    "exactly one of the epilogue's tensors, and must share memory with nothing "
                    "else. Pass a separate tensor."
                )


def _footprint(layout: Layout) -> Any:
    """A value that is equal for layouts that put the same elements at the same byte offsets."""
    dims = [dim for dim in zip(layout.shape, layout.strides, strict=True) if dim[0] != 1]
    return layout.dtype.itemsize, dims


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _address_view(layout: Layout, address: int) -> Any:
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
    """Raise if two elements of `out` could have the same address."""
    reach = 0
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in layout.shape:
            raise ValueError(
                f"`out` has shape {layout.shape} and strides {layout.strides}, so its rows overlap "
                "or interleave. Pass a tensor that is not expanded."
            )
        reach += (size - 1) * stride
