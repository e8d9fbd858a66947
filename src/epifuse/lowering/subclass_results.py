"""Flattens a result that is a tensor subclass (a QTensor) into plain tensors, and rebuilds it.

A Program stores only plain tensors. The subclass's position among the results is taken by an
*unstored* result, which has the subclass's shape and dtype and receives its gradient, but has no
memory. The subclass's parts are appended after all the results that the caller sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from epifuse.ir.graph import QuantizedCopy


class Unflattener(Protocol):
    """Rebuilds a subclass from its flattened tensors. It is hashable, for use in cache keys."""

    @property
    def later_step(self) -> str:
        """What rebuilding runs after the call's kernels, in words for `ef.explain`, or ""."""

    def __call__(self, unstored_result: Tensor, *stored: Tensor) -> Tensor:
        """Return the subclass, given its unstored result and its stored parts."""

    def placeholder(self, unstored_result: Tensor) -> Tensor:
        """Return a placeholder that has the subclass's layout, but no values."""


class SubclassResult:
    """A value inside an epilogue that becomes a tensor subclass if the epilogue returns it."""

    def flatten_result(self) -> tuple[Tensor, list[Tensor], Unflattener]:
        """Return the unstored result, the parts to store, and what rebuilds the subclass."""
        raise NotImplementedError


class FlattenSpec(NamedTuple):
    """How to rebuild one subclass from a Program's flat list of results."""

    place: int  # the index of the unstored result
    parts: slice  # the indices of the stored parts
    build: Unflattener


def unstored(x: Tensor) -> Tensor:
    """The step that marks a result as unstored. `results.returned` recognizes the function."""
    return x.clone()


def to_be_swizzled(x: Tensor) -> Tensor:
    """The step that marks scales to be stored swizzled. Their rows must be the matmul's rows."""
    return x.clone()


@dataclass(frozen=True)
class ToBeCopied:
    """The step that marks an fp32 value to be stored as one part of a quantized copy.

    The part is the scales if `dtype` is fp32, and otherwise the codes.
    """

    copy: QuantizedCopy
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return x.clone()


def flatten_results(results: Sequence[Any]) -> tuple[list[Any], tuple[FlattenSpec, ...]]:
    """Return `results` as plain tensors, with a FlattenSpec for each subclass among them."""
    flat, flatten_specs = list(results), []
    for place, result in enumerate(results):
        if isinstance(result, SubclassResult):
            flat[place], parts, build = result.flatten_result()
            flatten_specs.append(
                FlattenSpec(place, slice(len(flat), len(flat) + len(parts)), build)
            )
            flat += parts
    return flat, tuple(flatten_specs)


def unflatten_results(flat: Sequence[Any], flatten_specs: Sequence[FlattenSpec]) -> list[Any]:
    """Return the results that the caller sees. This is the inverse of `flatten_results`."""
    results = list(flat[: flatten_specs[0].parts.start] if flatten_specs else flat)
    for place, parts, build in flatten_specs:
        results[place] = build(flat[place], *flat[parts])
    return results
