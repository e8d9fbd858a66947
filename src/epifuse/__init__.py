"""Fuse a PyTorch function into the GEMM kernel that computes its input.

`ef.matmul(a, b, epilogue, *args)` traces the epilogue, plans a kernel, generates CUDA, and compiles
it at run time. Each entry below imports only from the entries above it.

- `errors`, `caching`, `progress`, `torch_compat`, `arch`: small utilities, PyTorch's private names,
  and the description of a GPU.
- `formats`: quantized, sparse and blocked tensors, and their files.
- `ir`: `Program`, the graph of an epilogue, and the passes over it.
- `lowering`, `autodiff`, `frontend`: turn a Python function into a `Program`, and derive its
  gradient.
- `plan`: chooses kernels, tiles and schedules.
- `codegen`: writes a plan as CUDA, which includes the headers in `kernels`.
- `runtime`: compiles, caches, launches and times kernels.
- `routes`: the ways to run a call: generated kernels, library matmuls, or plain PyTorch.
- `tuning`: checks and times candidate kernels for `ef.tune`.
- `dispatch`, `compile`: the path of a call through autograd and `torch.compile`.
- `api`, `casts`, `fusions`, `moe`, `loss`, `matmul_ops`: the public functions.
- `backend`: the `torch.compile` backend, and `ef.explain`.
- `nn`, `distributed`: modules, and tensor parallelism.
- `hf`: `ef.accelerate` and `ef.from_pretrained`, for Hugging Face models.
- `bench`, `cli`: the benchmarks and the `epifuse` command.
"""

from epifuse import distributed, fusions, moe, nn
from epifuse.api.chain import chain
from epifuse.api.conv2d import conv2d, conv2d_weight_grad
from epifuse.api.grouped_matmul import grouped_matmul
from epifuse.api.matmul import matmul
from epifuse.api.quantize import quantize
from epifuse.api.sparsify import sparsify
from epifuse.api.tune import tune
from epifuse.api.warm_up import warm_up
from epifuse.backend.explain import explain
from epifuse.casts import cast, pack_bits, unpack_bits
from epifuse.dispatch.args.conv_stage import ConvStage
from epifuse.dispatch.args.stage import Grad, Stage, per_group
from epifuse.errors import UnsupportedEpilogue
from epifuse.formats.k_blocked import KBlocked, block_k
from epifuse.formats.qtensor import QTensor, _unpickle_qtensor  # noqa: F401 (pickles name it)
from epifuse.formats.safetensors_io import load_file, save_file
from epifuse.hf.accelerate import accelerate
from epifuse.hf.folders.load import from_pretrained
from epifuse.loss.api import linear_cross_entropy, token_log_probs
from epifuse.matmul_ops import MATMUL_OPS
from epifuse.plan.config import Config
from epifuse.routes.bind.report import Plan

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
    "from_pretrained",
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
    "token_log_probs",
    "tune",
    "unpack_bits",
    "warm_up",
]
__version__ = "0.1.0"
