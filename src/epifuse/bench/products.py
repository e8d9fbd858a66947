"""What the families of plain products share."""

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
    """Moves STREAM_BYTES as fast as the card can."""
    halves = torch.zeros(2, STREAM_BYTES // 2, dtype=torch.uint8, device="cuda")
    return partial(torch.Tensor.copy_, *halves)


def normal(options: Options, *shape: int, fan_in: int = 1) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=options.dtype).div_(fan_in**0.5)


def by_columns(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T.contiguous().T


def in_multiples(a: torch.Tensor, w: torch.Tensor, steps: Shape) -> bool:
    """Whether `steps` divide the M, N and K of `a @ w.T`."""
    return all(size % step == 0 for size, step in zip((len(a), *w.shape), steps, strict=True))


def end_rows(a: torch.Tensor) -> torch.Tensor:
    """The indices of the first and last rows, which a check compares."""
    return torch.arange(-64, 64, device=a.device) % a.shape[-2]


def rotated_copies(weight_bytes: int) -> int:
    """Enough that a weight has left L2 before its next turn."""
    return min(1 + _ROTATED_BYTES // weight_bytes, _MAX_COPIES)


def in_turn(
    product: Callable[..., object], a: torch.Tensor, weights: Sequence[torch.Tensor], *rest: object
) -> Call:
    turns = itertools.cycle(weights)
    return lambda: product(a, next(turns), *rest)


def checked(
    a: torch.Tensor, weights: Sequence[torch.Tensor], config: ef.Config | None = None
) -> Call:
    """Our product, once the first and last rows have matched fp32."""
    ends = end_rows(a)
    actual = ef.matmul(a, weights[0], config=config)[..., ends, :]
    expected = a[..., ends, :].float() @ weights[0].float()
    torch.testing.assert_close(actual.float(), expected, rtol=2**-7, atol=2e-3)
    return in_turn(partial(ef.matmul, config=config), a, weights)


def bias_gelu(acc: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(acc + bias, approximate="tanh")
