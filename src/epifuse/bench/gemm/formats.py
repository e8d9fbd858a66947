"""Benchmarks of fp8, int8 and 2:4 operands, against libraries that specialize in them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import epifuse as ef
from epifuse.bench import optional_peers, torch_peers
from epifuse.bench.gemm.epilogues import swiglu
from epifuse.bench.operands import Call, end_rows, label, normal, rotated_copies
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = (
    "Speed relative to the peer, sustained. PyTorch is _scaled_mm, _int_mm or its semi-structured "
    "matmul, and cuBLAS is dense in 16 bits. M x N x K"
)
SUMMARISED = False
FLAGS = ("--shape",)

# A function from (M, K) activations and an (N, K) weight to the call to time, or to None if the
# implementation cannot run them.
Implementation = Callable[[Any, Any], Call | None]

_BLOCK = 128
_MAX_ROTATED_ROWS = 256
# Tolerances as (rtol, atol), for sums with a standard deviation of 1. They allow for weights that
# are dequantized to 16 bits.
_ACCURATE = 2**-7, 2**-6
# Fast fp8 accumulation keeps about 14 bits, and Humming adds partial sums in 16-bit floats.
_ROUGH = 2**-5, 2**-4
_E4M3_RTOL = 2**-4


@dataclass(frozen=True)
class FormatCase:
    """One combination of operand formats, with its peers and the shapes at which it is timed."""

    shapes: Sequence[Shape]
    convert_a: Callable[[Tensor], Tensor]
    convert_w: Callable[[Tensor], Tensor]
    peers: Mapping[str, Implementation]
    gated: bool = False  # the epilogue is SwiGLU, with its result in block-scaled fp8
    fast: bool = False  # fp8 sums stay in the tensor cores, without promotion to fp32

    def operands(self, shape: Shape, options: Options) -> tuple[Any, Any]:
        m, n, k = shape
        return self.convert_a(normal(options, m, k)), self.convert_w(
            normal(options, n, k, fan_in=k)
        )

    def ours(self, a: Tensor, w: Tensor) -> Call:
        epilogue = swiglu_to_fp8 if self.gated else None
        config = ef.Config(fast_accumulate=True) if self.fast else None
        return partial(ef.matmul, a, w.T, epilogue, config=config)

    def check(self, name: str, result: Any, a: Any, w: Any) -> None:
        """Raise unless the first and last rows of `result` match an fp32 reference."""
        rows = end_rows(a)
        expected = _values(a)[rows] @ _values(w).T
        rtol, atol = _ACCURATE if name == "ours" and not self.fast else _ROUGH
        if self.gated:
            expected, rtol = swiglu(expected), rtol + _E4M3_RTOL
        if isinstance(result, tuple):
            result = ef.QTensor.from_parts(result[0], "e4m3", _BLOCK, scale=result[1])
        elif result.dtype == torch.int32:
            result = result * a.scale * w.scale.T
        torch.testing.assert_close(
            _values(result)[rows], expected, rtol=rtol, atol=atol, msg=lambda why: f"{name}: {why}"
        )


def _values(x: Tensor) -> Tensor:
    return x.dequantize(torch.float32) if isinstance(x, ef.QTensor) else x.float()


def swiglu_to_fp8(acc: Tensor) -> Tensor:
    return ef.quantize(swiglu(acc), "e4m3", _BLOCK)


def _unfused_epilogue(acc: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the codes and scales of `swiglu_to_fp8` in plain PyTorch."""
    blocks = swiglu(acc.float()).unflatten(-1, (-1, _BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    scale = scale.clamp_min(torch.finfo(torch.float32).tiny)
    return (blocks * scale.reciprocal()).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)


def _with_unfused_epilogue(peer: Implementation, a: Tensor, w: Tensor) -> Call | None:
    """Return a call of the peer's matmul followed by the epilogue under `torch.compile`."""
    if len(w) % (2 * _BLOCK) or (matmul := peer(a, w)) is None:
        return None
    epilogue: Callable[[Any], object] = torch.compile(
        _unfused_epilogue, dynamic=False, fullgraph=True
    )
    return lambda: epilogue(matmul())


def unquantized(x: Tensor) -> Tensor:
    return x


_fp8_rows = partial(ef.quantize, format="e4m3", block=(1, -1))
_int8_rows = partial(ef.quantize, format="int8", block=(1, -1))
_fp8_row_blocks = partial(ef.quantize, format="e4m3", block=_BLOCK)
_fp8_tiles = partial(ef.quantize, format="e4m3", block=(_BLOCK, _BLOCK))

_ROW_SHAPES = [(4096, 4096, 4096), (8192, 14336, 4096)]
_BLOCK_PEERS: dict[str, Implementation] = {
    "PyTorch": torch_peers.block_scaled,
    "DeepGEMM": optional_peers.deep_gemm,
}
FORMAT_CASES = {
    "row fp8": FormatCase(_ROW_SHAPES, _fp8_rows, _fp8_rows, {"PyTorch": torch_peers.row_scaled}),
    "row fp8, fast": FormatCase(
        _ROW_SHAPES,
        _fp8_rows,
        _fp8_rows,
        {"PyTorch": partial(torch_peers.row_scaled, fast=True)},
        fast=True,
    ),
    "row int8": FormatCase(
        _ROW_SHAPES[:1], _int8_rows, _int8_rows, {"PyTorch": torch_peers.integer}
    ),
    "block fp8": FormatCase(
        [(4096, 7168, 16384), (4096, 24576, 1536)], _fp8_row_blocks, _fp8_tiles, _BLOCK_PEERS
    ),
    "block fp8, SwiGLU, fp8 out": FormatCase(
        [(8192, 4096, 7168), (8192, 8192, 2048)],
        _fp8_row_blocks,
        _fp8_tiles,
        {name: partial(_with_unfused_epilogue, peer) for name, peer in _BLOCK_PEERS.items()},
        gated=True,
    ),
    "2:4": FormatCase(
        [(8192, 8192, 8192)],
        unquantized,
        partial(ef.sparsify, prune=True),
        {
            "PyTorch": torch_peers.semi_structured,
            "PyTorch, searched": partial(torch_peers.semi_structured, search=True),
            "cuBLAS": torch_peers.cublas,
        },
    ),
}


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [
        partial(measure, name, work, shape, options)
        for name, work in FORMAT_CASES.items()
        for shape in options.shapes or work.shapes
    ]


def measure(title: str, work: FormatCase, shape: Shape, options: Options) -> list[Measurement]:
    torch.compiler.reset()
    a, w = work.operands(shape, options)
    rotated = len(a) <= _MAX_ROTATED_ROWS
    weights = [w.clone() for _ in range(rotated_copies(w.codes.nbytes))] if rotated else [w]
    peers = {name: call for name, peer in work.peers.items() if (call := _cycled(peer, a, weights))}
    if not (peers and (ours := _cycled(work.ours, a, weights))):
        return []
    calls = {**peers, "ours": ours}
    for name, call in calls.items():
        work.check(name, call(), a, w)
    times = Benchmark(calls).sustained()
    case = f"{title}, {label(shape)}{', out of L2' if rotated else ''}"
    return [Measurement(case, f"ours / {peer}", times["ours"], times[peer]) for peer in peers]


def _cycled(implementation: Implementation, a: Tensor, weights: Sequence[Tensor]) -> Call | None:
    """Return a call that takes the next of `weights` each time, in the implementation's layout."""
    calls = [call for w in weights if (call := implementation(a, w))]
    rotation = itertools.cycle(calls)
    return (lambda: next(rotation)()) if calls else None
