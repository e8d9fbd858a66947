"""Benchmarks of the block-scaled fp8 matmuls of a training step, dense and grouped."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import epifuse as ef
from epifuse.autodiff.specialize import matmul_program
from epifuse.bench import optional_peers
from epifuse.bench.operands import normal
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.dispatch.args.group_indices import grouped
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.runtime.timing import Benchmark

TITLE = (
    "Speed relative to DeepGEMM, sustained and (burst). Rows, and a layer's input and output widths"
)
SUMMARISED = True
FLAGS = ("--shape",)

_BLOCK = 128
_ROWS, _SQUARES = (1, _BLOCK), (_BLOCK, _BLOCK)
_CHECKED_ROWS = 64
_RTOL, _ATOL = 2**-7, 2**-6  # for sums with a standard deviation of 1


class Layer(NamedTuple):
    """A linear layer, or `experts` of them that each get `rows` rows."""

    rows: int
    in_features: int
    out_features: int
    experts: int = 0

    def __str__(self) -> str:
        experts = f"{self.experts} experts of " if self.experts else ""
        return f"{experts}{self.rows}, {self.in_features} to {self.out_features}"


class Contest(NamedTuple):
    """Two calls that compute one matrix, or one for each group, and that matrix's last rows."""

    ours: Callable[[], Any]
    peer: Callable[[], Any] | None
    expected: Tensor


# The projections of Llama-3-8B and the MLP of Qwen2.5-1.5B, and the experts of OLMoE and Mixtral.
LAYERS = [
    Layer(8192, 4096, 6144),
    Layer(8192, 4096, 28672),
    Layer(8192, 14336, 4096),
    Layer(8192, 1536, 17920),
    Layer(8192, 8960, 1536),
    Layer(1024, 2048, 2048, experts=64),
    Layer(2048, 4096, 28672, experts=8),
]


def _operands(
    options: Options, shape: Shape, blocks: tuple[tuple[int, int], ...], experts: int = 0
) -> tuple[Any, Any]:
    """Return an A of M x K and a weight of N x K, which `experts` multiply in number."""
    m, n, k = shape
    a = normal(options, m * max(experts, 1), k)
    w = normal(options, *([experts] if experts else []), n, k, fan_in=k)
    return ef.quantize(a, "e4m3", blocks[0]), ef.quantize(w, "e4m3", blocks[1])


def _last_rows(a: Any, w: Any, depth: int = 0) -> Tensor:
    """Return the last rows of `a @ w.T` for the last weight, over the last `depth` or all of K."""
    left, right = (x.dequantize(torch.float32)[..., -depth:] for x in (a, w))
    product: Tensor = left[-_CHECKED_ROWS:] @ right.view(-1, *right.shape[-2:])[-1].T
    return product


def _offsets(experts: int, rows: int, device: torch.device) -> Tensor:
    return rows * torch.arange(1, experts + 1, dtype=torch.int32, device=device)


def _by_weights(shape: Shape, experts: int, options: Options) -> Contest:
    a, w = _operands(options, shape, (_ROWS, _SQUARES), experts)
    if not experts:
        return Contest(partial(ef.matmul, a, w.T), optional_peers.deep_gemm(a, w), _last_rows(a, w))
    ours = partial(ef.grouped_matmul, a, w.mT, _offsets(experts, shape[0], a.device))
    return Contest(ours, optional_peers.deep_gemm_grouped(a, w), _last_rows(a, w))


def forward(layer: Layer, options: Options) -> Contest:
    return _by_weights((layer.rows, layer.out_features, layer.in_features), layer.experts, options)


def input_gradient(layer: Layer, options: Options) -> Contest:
    return _by_weights((layer.rows, layer.in_features, layer.out_features), layer.experts, options)


def weight_gradient(layer: Layer, options: Options) -> Contest:
    """Both operands have 128 x 128 blocks. DeepGEMM's grouped kernel must add to fp32 totals."""
    rows, n, m, experts = layer
    a, b = _operands(options, (m, n, rows * max(experts, 1)), (_SQUARES, _SQUARES))
    if not experts:
        return Contest(partial(ef.matmul, a, b.T), optional_peers.deep_gemm(a, b), _last_rows(a, b))
    total = torch.zeros(experts, m, n, device=a.device)
    adding = matmul_program(2, n, torch.float32, adds=True)
    program, tensors = grouped(adding, [total], _offsets(experts, rows, a.device), along_k=True)

    def ours() -> Tensor:
        return run_program(program, [a, b.T], tensors, [], ef.Config(), [total])[0]

    return Contest(ours, optional_peers.deep_gemm_adding(a, b, experts), _last_rows(a, b, rows))


def weight_gradient_by_rows(layer: Layer, options: Options) -> Contest:
    """Both operands have 1 x 128 blocks, and both sides add to fp32 totals, as DeepGEMM must."""
    rows, n, m, _ = layer
    a, b = _operands(options, (m, n, rows), (_ROWS, _ROWS))
    total = torch.zeros(m, n, device=a.device)
    ours = partial(ef.matmul, a, b.T, torch.add, total, out=total)
    return Contest(ours, optional_peers.deep_gemm_adding(a, b), _last_rows(a, b))


Pass = Callable[[Layer, Options], Contest]
DENSE_PASSES: dict[str, Pass] = {
    "forward": forward,
    "input gradient": input_gradient,
    "weight gradient": weight_gradient,
    "the same, 1 x 128 blocks": weight_gradient_by_rows,
}
GROUPED_PASSES = dict([*DENSE_PASSES.items()][:3])


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A `--shape` is that of the forward pass."""
    layers = [Layer(m, k, n) for m, n, k in options.shapes] or LAYERS
    return [
        partial(measure, layer, name, options)
        for layer in layers
        for name in (GROUPED_PASSES if layer.experts else DENSE_PASSES)
    ]


def check(result: Tensor, expected: Tensor) -> None:
    """Raise unless the last rows of `result` are `expected`."""
    last = result.flatten(0, -2)[-len(expected) :].float()
    torch.testing.assert_close(last, expected, rtol=_RTOL, atol=_ATOL)


def measure(layer: Layer, name: str, options: Options) -> list[Measurement]:
    ours, peer, expected = DENSE_PASSES[name](layer, options)
    if peer is None:
        return []
    check(ours(), expected)
    check(peer(), expected)
    benchmark = Benchmark({"ours": ours, "peer": peer})
    hot, rested = benchmark.sustained(), benchmark.bursts()
    times = hot["ours"], hot["peer"], rested["ours"], rested["peer"]
    return [Measurement(str(layer), name, *times)]
