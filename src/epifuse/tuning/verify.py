"""Checks that two routes' results agree, given that their accumulators had the same bits."""

from collections.abc import Sequence

import torch

from epifuse.ir.graph import Program, ancestors

# Covers the fast approximations and the order of a reduction. Leaving out one tile of K, even
# when K is a million, moves a typical element by several times as much.
_TOLERANCE = 2.0**-9
_DISCONTINUOUS_OPS = frozenset(
    {"cast", "floor", "ceil", "trunc", "round", "sign", "copysign"}
    | {"floor_divide", "trunc_divide", "remainder", "fmod"}
)
_CHUNK_ELEMENTS = 2**24
_SAMPLE_ELEMENTS = 2**16


def disagreement(
    program: Program, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> str | None:
    """Describe the first result that differs by more than the tolerance, or return None."""
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if not program.results[index].pieces:
            continue
        count = want.numel()
        # A last-bit difference in what comes before a threshold moves a rare element across it.
        allowed = (count + 900) // 1000 if _has_thresholds(program, index) else 0
        if (wrong := _count_wrong(got.flatten(), want.flatten())) > allowed:
            return f"{wrong:,} of the {count:,} elements of result {index} differ"
    return None


def _has_thresholds(program: Program, result: int) -> bool:
    """Whether a result is a discontinuous function of the accumulator.

    The rounding to a float at the store does not count, because the tolerance covers it.
    """
    nodes, stored = program.nodes, {piece.node for piece in program.results[result].pieces}
    inexact: set[int] = set()  # the nodes that depend on the accumulator
    for index in ancestors(nodes, stored):
        node = nodes[index]
        if node.op == "acc" or inexact.intersection(node.operands):
            inexact.add(index)
            at_store = node.op == "cast" and index in stored
            if not node.dtype.is_floating_point or (node.op in _DISCONTINUOUS_OPS and not at_store):
                return True
    return False


def _count_wrong(got: torch.Tensor, want: torch.Tensor) -> int:
    if not want.is_floating_point():
        return int((got != want).count_nonzero())
    # The median, because a mask's fill value or one outlier would inflate a mean.
    sizes = want[:: want.numel() // _SAMPLE_ELEMENTS | 1].float().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    typical, limits = float(sizes.median()) if len(sizes) else 0.0, torch.finfo(want.dtype)
    rtol, atol = limits.eps + _TOLERANCE, limits.eps * limits.tiny + _TOLERANCE * typical
    close = (
        torch.isclose(x.float(), y.float(), rtol, atol, equal_nan=True)
        for x, y in zip(got.split(_CHUNK_ELEMENTS), want.split(_CHUNK_ELEMENTS), strict=True)
    )
    return want.numel() - sum(int(mask.count_nonzero()) for mask in close)
