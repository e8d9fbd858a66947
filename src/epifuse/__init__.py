"""Write what should happen to a matrix product as PyTorch, and run it inside the GEMM kernel."""

from epifuse import fusions
from epifuse.casts import cast, pack_bits, unpack_bits
from epifuse.errors import UnsupportedEpilogue
from epifuse.formats.k_blocked import KBlocked, block_k
from epifuse.ops.explain import explain
from epifuse.ops.matmul import matmul
from epifuse.ops.tune import tune
from epifuse.plan.config import Config
from epifuse.routes.plan import Plan

__all__ = [
    "Config",
    "KBlocked",
    "Plan",
    "UnsupportedEpilogue",
    "block_k",
    "cast",
    "explain",
    "fusions",
    "matmul",
    "pack_bits",
    "tune",
    "unpack_bits",
]
__version__ = "0.1.0"
