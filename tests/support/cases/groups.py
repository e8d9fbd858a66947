"""Inputs for grouped matmuls, and a float64 reference that loops over the groups."""

import itertools

import torch
import torch._dynamo.testing
import torch.nn.functional as F
from helpers import as_tuple, assert_rounded

import epifuse as ef
from epifuse.ir.passes.grouping import PerGroup

COUNTS = (0, 5, 0, 130, 64, 1, 77, 0)
SPARE_ROWS = 9  # rows past the last group


def offsets_of(target, counts, dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(counts)], dtype=dtype).to(target.device)


def grouped_operands(target, counts=COUNTS, n=88, k=72, spare=SPARE_ROWS, dtype=torch.bfloat16):
    a = target.grid(sum(counts) + spare, k, dtype=dtype)
    return a, target.grid(len(counts), n, k, dtype=dtype).mT, offsets_of(target, counts)


def gather_of(target, rows, tokens, dtype=torch.int32):
    """Return random gather indices. Some repeat, and some are -1, which reads a row of zeros."""
    return torch.randint(-1, tokens, (rows,), dtype=dtype).to(target.device)


def scatter_of(target, rows, out_rows, dtype=torch.int32):
    """Return distinct random scatter indices. Some are -1, which drops the row."""
    places = torch.randperm(max(rows, out_rows), dtype=dtype)[:rows]
    return places.masked_fill((places >= out_rows) | (torch.rand(rows) < 0.1), -1).to(target.device)


def _wide(item):
    if not torch.is_tensor(item):
        return item
    return item.double() if item.is_floating_point() else item


def grouped_in_float64(
    a, b, offsets, epilogue=None, *args, gather=None, scatter=None, out_rows=None
):
    """Compute a grouped matmul in float64, for epilogues whose results keep their rows.

    Each group's epilogue runs on all the rows, and only that group's rows are kept.
    """
    lefts = [left.double() for left in (a if isinstance(a, tuple) else (a,) * len(as_tuple(b)))]
    if gather is not None:
        lefts = [
            torch.cat([left, left.new_zeros(1, left.shape[1])])[gather.long()] for left in lefts
        ]
    rights, pieces = [right.double() for right in as_tuple(b)], []
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        seen = (_wide(arg.tensor)[group] if type(arg) is PerGroup else _wide(arg) for arg in args)
        products = [x @ w[group] for x, w in zip(lefts, rights, strict=True)]
        outcome = epilogue(*products, *seen) if epilogue else products[0]
        pieces.append([result[start:end] for result in as_tuple(outcome)])
    results = []
    for parts in zip(*pieces, strict=True):
        live = torch.cat(parts)
        places = (
            torch.arange(len(live)).to(live.device) if scatter is None else scatter[: len(live)]
        )
        whole = live.new_zeros(len(lefts[0]) if out_rows is None else out_rows, *live.shape[1:])
        results.append(whole.index_put((places[places >= 0].long(),), live[places >= 0]))
    return tuple(results) if isinstance(outcome, tuple) else results[0]


def check_grouped(target, *call, config=None, out=None, out_dtype=None, **indices):
    """Run `ef.grouped_matmul`, compare every element with float64, and return the result."""
    expected = grouped_in_float64(*call, **indices)
    target.poison_free_memory(expected)
    options = {"config": config or target.config(), "out": out, "out_dtype": out_dtype}
    actual = ef.grouped_matmul(*call, **indices, **options)
    assert_rounded(actual, expected)
    return actual


def clamped_swiglu(acc, bias, limit, weight):
    gate, up = (acc + bias).chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) * weight
