"""Calls whose epilogue adds up several matmuls, with the accumulators that each takes on Hopper."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cases.kernel_families import operands_with_majors


class Sum(NamedTuple):
    """An epilogue of several matmuls and then a bias.

    `depths` has each matmul's K, and `lefts` the first matmul that has the same A. `sums` lists the
    matmuls that share an accumulator, and `phases` counts the accumulators.
    """

    epilogue: Callable
    depths: tuple[int, ...]
    sums: tuple[tuple[int, ...], ...]
    phases: int = 1
    lefts: tuple[int, ...] = ()

    def call(self, make, m=333, n=208, majors="KK"):
        a, b = zip(*(operands_with_majors(make, m, n, k, majors) for k in self.depths), strict=True)
        lefts = tuple(a[first] for first in self.lefts or range(len(a)))
        return lefts, b, self.epilogue, make(n)


def _swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _rotated(x):
    first, second = x.unflatten(-1, (-1, 16)).chunk(2, -1)
    return x + torch.cat([-second, first], -1).flatten(-2) / 2


SUMS = {
    "three": Sum(lambda p, q, r, bias: p + (q + r), (264, 64, 77), ((0, 2, 1),)),
    "four": Sum(lambda p, q, r, s, _: (p + s) + (r + q), (200, 136, 8, 1), ((0, 1, 2, 3),)),
    "around a bias": Sum(lambda p, q, bias: (p + bias) + q, (520, 8), ((0, 1),)),
    "short first": Sum(lambda p, q, bias: ((p + bias) + q, p + q), (16, 520), ((1, 0),)),
    "empty": Sum(lambda p, q, r, _: p + q + r, (520, 0, 0), ((0, 1, 2),)),
    "twice": Sum(lambda p, q, _: p + q + p + q, (264, 264), ((0, 1),), lefts=(0, 0)),
    "halves": Sum(lambda p, q, bias: _swiglu(p + q + bias), (520, 16), ((0, 1),)),
    "rotated": Sum(lambda p, q, _: _rotated(p + q), (520, 16), ((0, 1),)),
    "reduced": Sum(
        lambda p, q, _: ((s := p + q) - s.amax(-1, keepdim=True), s.sum(0)), (264, 200), ((0, 1),)
    ),
    "one apart": Sum(lambda p, q, r, _: (p + r) * q, (520, 72, 16), ((0, 2),), phases=2),
    "shared tails": Sum(
        lambda p, q, r, s, _: torch.maximum(p + r, q + s),
        (520, 520, 16, 16),
        ((0, 2), (1, 3)),
        lefts=(0, 0, 2, 2),
    ),
    "own tails": Sum(
        lambda p, q, r, s, _: torch.maximum(p + r, q + s),
        (520, 520, 16, 72),
        ((0, 2), (1, 3)),
        phases=2,
        lefts=(0, 0, 2, 3),
    ),
    "own tails and tiles": Sum(
        lambda p, q, r, s, _: (p + r, q + s),
        (520, 520, 16, 72),
        ((0, 2), (1, 3)),
        lefts=(0, 0, 2, 3),
    ),
    "one tail": Sum(lambda p, q, r, _: (p, q + r), (520, 520, 16), ((1, 2),), lefts=(0, 0, 2)),
    "also alone": Sum(lambda p, q, _: (p + q, p), (264, 264), (), phases=2),
    "scaled": Sum(lambda p, q, _: p + 2 * q, (264, 264), (), phases=2),
    "unequal counts": Sum(lambda p, q, _: p + q + p, (264, 264), (), phases=2),
    "other columns": Sum(lambda p, q, _: p[:, :96] + q[:, 96:192], (264, 264), (), phases=2),
}
