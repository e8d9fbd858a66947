"""Benchmarks of 4-bit weights beside 1 to 256 rows of 16-bit activations, as in serving a model."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

import epifuse as ef
from epifuse.bench import optional_peers, torch_peers
from epifuse.bench.gemm.decode import WEIGHT_SHAPES
from epifuse.bench.gemm.formats import FormatCase, Implementation, measure, unquantized
from epifuse.bench.report import Measurement, Options, Shape

TITLE = "Speed relative to the peer, sustained, with weights rotated out of L2. M x N x K"
SUMMARISED = True
FLAGS = ("--shape",)

SHAPES: list[Shape] = [
    (m, n, k) for n, k in (*WEIGHT_SHAPES, (8192, 8192)) for m in (1, 16, 32, 64, 128, 256)
]
_PEERS: dict[str, Implementation] = {
    "Humming, PDL": partial(optional_peers.humming, pdl=True),
    "cuBLAS": torch_peers.cublas,
}


def _int4(w: Tensor) -> Tensor:
    return ef.quantize(w, "int4", 128)


FORMAT_CASES = {
    "int4": FormatCase(SHAPES, unquantized, _int4, _PEERS),
    "MXFP4": FormatCase(SHAPES, unquantized, partial(ef.quantize, format="mxfp4"), _PEERS),
}


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [
        partial(measure, name, work, shape, options)
        for name, work in FORMAT_CASES.items()
        for shape in options.shapes or work.shapes
    ]
