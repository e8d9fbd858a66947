"""Random epilogues over ragged shapes and views, on every route.

A step either keeps its values exact in fp32 or ends the epilogue. The only difference from float64
is therefore the last rounding, and no comparison or top-k can flip.
"""

import random
from functools import partial

import pytest
from cases.random_epilogues import random_program, random_view


def random_call(target, seed):
    rng = random.Random(seed)
    m, k = rng.choice([1, 7, 64, 131, 200]), rng.choice([1, 24, 77, 136])
    n = rng.choice([1, 6, 48, 77, 128, 192, 330, 512])
    batch = rng.choice([(), (), (2,)])

    view = partial(random_view, rng, target.grid)
    program = random_program(target, rng, seed, batch, m)
    return target.grid(*batch, m, k) if batch else view(m, k), view(k, n), *program


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(target, seed):
    target.check(*random_call(target, seed))
