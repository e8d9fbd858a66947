"""A result that is stored as several plain tensors.

Its own place among the results is taken by an *unstored* one, which has its shape and dtype and
receives its gradient, but has no memory. Its parts follow all the results that the caller sees.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Compound:
    def taken_apart(self) -> tuple[Tensor, list[Tensor], Callable[..., Tensor]]:
        """What stands in its place, its parts, and what makes it of the results for those."""
        raise NotImplementedError


class Assembly(NamedTuple):
    place: int
    parts: slice
    build: Callable[..., Tensor]


def unstored(x: Tensor) -> Tensor:
    """As a step, it marks a result."""
    return x.clone()


def taken_apart(results: Sequence[Any]) -> tuple[list[Any], tuple[Assembly, ...]]:
    flat, assemblies = list(results), []
    for place, result in enumerate(results):
        if isinstance(result, Compound):
            flat[place], parts, build = result.taken_apart()
            assemblies.append(Assembly(place, slice(len(flat), len(flat) + len(parts)), build))
            flat += parts
    return flat, tuple(assemblies)


def assembled(flat: Sequence[Any], assemblies: Sequence[Assembly]) -> list[Any]:
    results = list(flat[: assemblies[0].parts.start] if assemblies else flat)
    for place, parts, build in assemblies:
        results[place] = build(flat[place], *flat[parts])
    return results
