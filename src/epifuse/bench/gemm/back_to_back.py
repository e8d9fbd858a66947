"""Benchmarks of the back-to-back GEMM: two small layers over many rows, with GELU between them."""

from collections.abc import Callable
from functools import partial

import torch

import epifuse as ef
from epifuse.bench.operands import bias_gelu, end_rows, normal
from epifuse.bench.report import Measurement, Options
from epifuse.runtime.timing import Benchmark
from epifuse.torch_compat import addmm_activation

TITLE = "Speed of a chain relative to the peer, sustained. Rows, and the width of each layer"
SUMMARISED = False
FLAGS = ("--shape", "--compile")
Sizes = tuple[int, int, int, int]  # rows, and the columns of the input, intermediate and output
SIZES: list[Sizes] = [
    (2**20, 64, 256, 64),
    (2**20, 128, 128, 128),
    (2**20, 32, 64, 16),
    (2**18, 96, 384, 96),
    (2**18, 128, 512, 128),
    (8192, 128, 512, 128),
    (16, 128, 512, 128),
    (16384, 768, 3072, 768),
]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A `--shape` gives the first matmul's M x N x K. The second matmul maps N back to K."""
    requested = [(m, k, n, k) for m, n, k in options.shapes]
    return [partial(_measure, sizes, options) for sizes in requested or SIZES]


def _measure(sizes: Sizes, options: Options) -> list[Measurement]:
    m, k, hidden, n = sizes
    a = normal(options, m, k)
    up, up_bias = normal(options, hidden, k, fan_in=k).T, normal(options, hidden)
    down, down_bias = normal(options, n, hidden, fan_in=hidden).T, normal(options, n)
    weights = up, up_bias, down, down_bias
    ours = partial(
        ef.chain, a, ef.Stage(up, bias_gelu, up_bias), ef.Stage(down, torch.add, down_bias)
    )

    ends = end_rows(a)
    expected = _in_pytorch(a[ends].float(), *(weight.float() for weight in weights))
    torch.testing.assert_close(ours()[ends].float(), expected, rtol=2**-7, atol=2e-2)

    peers: dict[str, Callable[[], object]] = {
        "separate": partial(ours, config=ef.Config(back_to_back=False)),
        "cuBLASLt + cuBLAS": lambda: torch.addmm(
            down_bias, addmm_activation(up_bias, a, up, use_gelu=True), down
        ),
    }
    if options.torch_compile:
        torch.compiler.reset()
        peers["compile"] = partial(torch.compile(_in_pytorch, dynamic=False), a, *weights)

    times = Benchmark({"chain": ours, **peers}).sustained()
    case = f"{m:,}: {k} to {hidden} to {n}"
    return [Measurement(case, f"chain / {peer}", times["chain"], times[peer]) for peer in peers]


def _in_pytorch(a: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    up, up_bias, down, down_bias = weights
    return bias_gelu(a @ up, up_bias) @ down + down_bias
