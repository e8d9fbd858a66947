"""Helpers that the benchmark families share: operands, result checks and weight rotation."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

import epifuse as ef
from epifuse.bench.report import Options, Shape

Call = Callable[[], object]

STREAM_BYTES = 2**29
_ROTATED_BYTES = 2**28
_MAX_COPIES = 64


def label(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def streamer() -> Call:
    """Return a call that moves `STREAM_BYTES` at the GPU's full memory bandwidth."""
    halves = torch.zeros(2, STREAM_BYTES // 2, dtype=torch.uint8, device="cuda")
    return partial(torch.Tensor.copy_, *halves)


def normal(options: Options, *shape: int, fan_in: int = 1) -> torch.Tensor:
    """Return a random GPU tensor of the benchmark's dtype, with variance `1 / fan_in`."""
    return torch.randn(shape, device="cuda", dtype=options.dtype).div_(fan_in**0.5)


def by_columns(matrix: torch.Tensor) -> torch.Tensor:
    """Return `matrix` in column-major layout."""
    return matrix.T.contiguous().T


def in_multiples(a: torch.Tensor, w: torch.Tensor, steps: Shape) -> bool:
    """Whether `steps` divide the M, N and K of `a @ w.T`."""
    return all(size % step == 0 for size, step in zip((len(a), *w.shape), steps, strict=True))


def end_rows(a: torch.Tensor) -> torch.Tensor:
    """Return the indices of the first and last 64 rows of `a`, on which results are checked."""
    return torch.arange(-64, 64, device=a.device) % a.shape[-2]


def rotated_copies(weight_bytes: int) -> int:
    """Return how many copies of a weight to rotate, so that each leaves L2 before its next use."""
    return min(1 + _ROTATED_BYTES // weight_bytes, _MAX_COPIES)


def rotated_weights(options: Options, n: int, k: int) -> list[torch.Tensor]:
    """Return enough random K x N weights to rotate, each laid out as a linear layer's is."""
    copies = rotated_copies(n * k * options.dtype.itemsize)
    return [normal(options, n, k, fan_in=k).T for _ in range(copies)]


def in_turn(
    matmul: Callable[..., object], a: torch.Tensor, weights: Sequence[torch.Tensor], *rest: object
) -> Call:
    """Return a call of `matmul(a, weight, *rest)` that takes the next of `weights` each time."""
    rotation = itertools.cycle(weights)
    return lambda: matmul(a, next(rotation), *rest)


def checked(
    a: torch.Tensor, weights: Sequence[torch.Tensor], config: ef.Config | None = None
) -> Call:
    """Check the first and last rows of `ef.matmul` against fp32, and return the call to time."""
    ends = end_rows(a)
    actual = ef.matmul(a, weights[0], config=config)[..., ends, :]
    expected = a[..., ends, :].float() @ weights[0].float()
    torch.testing.assert_close(actual.float(), expected, rtol=2**-7, atol=2e-3)
    return in_turn(partial(ef.matmul, config=config), a, weights)


# `epifuse demo` prints this function's source.
def bias_gelu(acc: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(acc + bias, approximate="tanh")
