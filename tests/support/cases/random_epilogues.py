"""Seeded random epilogues, built from exact steps and one final inexact operation."""

import random
from functools import partial

import torch

from cases.elementwise import ACTIVATIONS, ARITHMETIC
from cases.structures import heads
from cases.views import VIEWS
from epifuse.ir.op_table import OPS

EXACT_UNARY = ["neg", "abs", "sign", "floor", "ceil", "trunc", "round"]

EXACT_BINARY = ["add", "sub", "maximum", "minimum"]

COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def group_size(rng, width):
    return rng.choice([size for size in (2, 3, 8, 16, 24, 32, 64, width) if width % size == 0])


def random_step(rng, x, other, argument):
    """Apply a random operation that is exact in fp32 to `x`.

    `other` is an earlier value of the same width, and `argument(width)` returns an epilogue
    argument of that width.
    """
    width, kind = x.shape[-1], rng.randrange(11)
    if kind == 0:
        return OPS[rng.choice(EXACT_UNARY)].evaluate(x)
    if kind in (1, 2):
        return OPS[rng.choice(EXACT_BINARY)].evaluate(x, argument(width) if kind == 1 else other)
    if kind == 3:
        return torch.where(OPS[rng.choice(COMPARISONS)].evaluate(x, argument(width)), x, -other)
    if kind == 4:
        start = rng.choice([0, 1, 8, 16, rng.randrange(width)]) % width
        return x[..., start : rng.choice([None, start + 32, start + 5]) : rng.choice([1, 1, 2, 3])]
    if kind == 5 and width % 2 == 0:
        parts = rng.choice([x.chunk(2, -1), (x[..., ::2], x[..., 1::2])])
        return OPS[rng.choice(EXACT_BINARY)].evaluate(*parts)
    if kind == 6:
        return rng.choice([torch.cat([other, x], -1), torch.stack([x, other], -1).flatten(-2)])
    if kind == 7:
        groups = heads(x, group_size(rng, width))
        return (groups - rng.choice([torch.amax, torch.amin])(groups, -1, keepdim=True)).flatten(-2)
    if kind == 8:
        groups = heads(x, group_size(rng, width))
        return groups.roll(groups.shape[-1] // 2, -1).flatten(-2)
    if kind == 9:
        return x - x.amax(rng.randrange(x.dim()), keepdim=True)
    return x + torch.arange(width, device=x.device) % 5


def random_ending(rng, x, y):
    """Apply a random final operation, which may round. `y` holds multiples of 1/4."""
    kind, width = rng.randrange(7), x.shape[-1]
    if kind == 0:
        return rng.choice(list(ACTIVATIONS.values()))(x.clamp(-6, 6))
    if kind == 1:
        return rng.choice(
            rng.choice(list(ARITHMETIC.values()))(x.clamp(-6, 6) + 0.0, y.expand_as(x) + 0.0)
        )
    if kind == 2:
        return rng.choice([torch.sum, torch.amax, torch.argmin, torch.logsumexp])(
            x, rng.randrange(x.dim())
        )
    if kind == 3:
        return heads(x, group_size(rng, width)).sum(-1)
    return x.softmax(-1) if kind == 4 else x.amin() if kind == 5 else x


def random_view(rng, make, rows, cols):
    return rng.choice(list(VIEWS.values()))(make, rows, cols)


def random_program(target, rng, seed, batch, m):
    """Return a random epilogue and its arguments.

    The arguments are wider than any value, and the epilogue slices the columns that it needs.
    """
    view = partial(random_view, rng, target.grid)
    arguments = [view(m, 4096), view(1, 4096), view(m, 1), target.grid(*batch, 1, 4096)]

    def epilogue(acc, *arguments):
        choices = random.Random(seed)

        def argument(width):
            return choices.choice(arguments)[..., :width]

        values = [acc]
        for _ in range(choices.randint(1, 3)):
            x = values[-1]
            values.append(
                random_step(
                    choices, x, choices.choice([v for v in values if v.shape == x.shape]), argument
                )
            )
        ends = [values[-1], *choices.sample(values, choices.randint(0, 2))]
        return tuple(random_ending(choices, x, argument(x.shape[-1])) for x in ends)

    return epilogue, *arguments
