"""Write what should happen to a matrix product as PyTorch, and run it inside the GEMM kernel."""

from epifuse import distributed, fusions, moe, nn
from epifuse.casts import cast, pack_bits, unpack_bits
from epifuse.errors import UnsupportedEpilogue
from epifuse.formats.files import load_file, save_file
from epifuse.formats.k_blocked import KBlocked, block_k
from epifuse.formats.qtensor import QTensor, _unpickle_qtensor  # noqa: F401 (pickles name it)
from epifuse.loss.call import linear_cross_entropy
from epifuse.matmul_ops import MATMUL_OPS
from epifuse.models.call import accelerate
from epifuse.ops.chain import chain
from epifuse.ops.conv_stage import ConvStage
from epifuse.ops.convolution import conv2d, conv2d_weight_grad
from epifuse.ops.explain import explain
from epifuse.ops.grouped import grouped_matmul
from epifuse.ops.matmul import matmul
from epifuse.ops.quantize import quantize
from epifuse.ops.sparsify import sparsify
from epifuse.ops.stage import Grad, Stage, per_group
from epifuse.ops.tune import tune
from epifuse.ops.warm_up import warm_up
from epifuse.plan.config import Config
from epifuse.routes.plan import Plan

__all__ = [
    "MATMUL_OPS",
    "Config",
    "ConvStage",
    "Grad",
    "KBlocked",
    "Plan",
    "QTensor",
    "Stage",
    "UnsupportedEpilogue",
    "accelerate",
    "block_k",
    "cast",
    "chain",
    "conv2d",
    "conv2d_weight_grad",
    "distributed",
    "explain",
    "fusions",
    "grouped_matmul",
    "linear_cross_entropy",
    "load_file",
    "matmul",
    "moe",
    "nn",
    "pack_bits",
    "per_group",
    "quantize",
    "save_file",
    "sparsify",
    "tune",
    "unpack_bits",
    "warm_up",
]
__version__ = "0.1.0"
