"""A result that is stored as several plain tensors.

Its own place among the results is taken by an *unstored* one, which has its shape and dtype and
receives its gradient, but has no memory. Its parts follow all the results that the caller sees.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Builder(Protocol):
    """Makes a result of what was stored in its place, and of its parts. Equal ones do alike."""

    @property
    def later_step(self) -> str:
        """What it runs after the call's kernels, for `explain`, or else nothing."""

    def __call__(self, outer: Tensor, *stored: Tensor) -> Tensor: ...

    def stand_in(self, outer: Tensor) -> Tensor:
        """Laid out as the result would be, with no values."""


class Compound:
    def taken_apart(self) -> tuple[Tensor, list[Tensor], Builder]:
        """What stands in its place, its parts, and what makes it of the results for those."""
        raise NotImplementedError


class FlattenSpec(NamedTuple):
    place: int
    parts: slice
    build: Builder


def unstored(x: Tensor) -> Tensor:
    """As a step, it marks a result."""
    return x.clone()


def to_be_swizzled(x: Tensor) -> Tensor:
    """As a step, it marks a result whose matrices lie along the product's rows."""
    return x.clone()


def taken_apart(results: Sequence[Any]) -> tuple[list[Any], tuple[FlattenSpec, ...]]:
    flat, assemblies = list(results), []
    for place, result in enumerate(results):
        if isinstance(result, Compound):
            flat[place], parts, build = result.taken_apart()
            assemblies.append(FlattenSpec(place, slice(len(flat), len(flat) + len(parts)), build))
            flat += parts
    return flat, tuple(assemblies)


def assembled(flat: Sequence[Any], assemblies: Sequence[FlattenSpec]) -> list[Any]:
    results = list(flat[: assemblies[0].parts.start] if assemblies else flat)
    for place, parts, build in assemblies:
        results[place] = build(flat[place], *flat[parts])
    return results
