"""Benchmarks of grouped matmuls and whole mixture-of-experts layers, under uneven routing."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse as ef
from epifuse.bench import optional_peers
from epifuse.bench.gemm.epilogues import swiglu
from epifuse.bench.layers.training import FP8_ROW_TOLERANCE, check_rows, compared
from epifuse.bench.operands import STREAM_BYTES, label, normal, streamer
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.dispatch.args.precision import Precision
from epifuse.runtime.timing import Benchmark
from epifuse.torch_compat import grouped_mm

TITLE = (
    "Speed relative to the peer, sustained. PyTorch is torch._grouped_mm with compiled glue. "
    "Tokens, and hidden x expert width x experts x top-k"
)
SUMMARISED = True
FLAGS = ("--shape",)

_MANY_TOKENS, _FEW_TOKENS = 8192, 16
_SKEW = 0.3  # the standard deviation of the experts' mean logits; a token's noise has 1
_FP8_GROUPS, _FP8_SHAPE, _FP8_BLOCK = 32, (512, 3072, 4096), 128
_ROUTINGS = 8  # batches of few tokens that are rotated, so that no expert stays in L2


class Layer(NamedTuple):
    """The sizes of an MoE layer: the model's hidden size, and one expert's intermediate width."""

    hidden: int
    width: int
    experts: int
    top_k: int


LAYERS = [Layer(2048, 768, 128, 8), Layer(4096, 14336, 8, 2), Layer(2880, 2880, 32, 4)]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A `--shape` gives one group's rows x N x K, and runs only the fp8 benchmark."""
    if options.shapes:
        return [partial(block_fp8, shape, options) for shape in options.shapes]
    layer_cases = itertools.product((gate_up, whole_layer, whole_layer_fp8, few_tokens), LAYERS)
    return [
        *(partial(measure, layer, options) for measure, layer in layer_cases),
        # Small experts need more tokens to pay for quantizing their weights.
        partial(whole_layer_fp8, LAYERS[0], options, 4 * _MANY_TOKENS),
        partial(block_fp8, _FP8_SHAPE, options),
    ]


def _module(layer: Layer, options: Options) -> Any:
    """Build an MoE layer whose router favours some experts, given inputs from `_tokens`."""
    module: Any = ef.nn.MoE(*layer, device="cuda", dtype=options.dtype)
    module.gate.weight.data = normal(options, layer.experts, layer.hidden, fan_in=layer.hidden)
    module.gate.weight.data[:, 0] = _SKEW * normal(options, layer.experts)
    return module


def _tokens(count: int, layer: Layer, options: Options) -> Tensor:
    """Return random tokens whose first feature is 1, which gives the router a bias."""
    return F.pad(normal(options, count, layer.hidden - 1), (1, 0), value=1.0)


def _experts(module: Any, x: Tensor) -> Tensor:
    experts: Tensor = module.gate(x).topk(module.top_k).indices
    return experts


def _gate_up(x: Tensor, weights: Tensor, offsets: Tensor, gather: Tensor) -> Tensor:
    return swiglu(grouped_mm(x[gather], weights.mT, offsets))


@torch.no_grad()
def gate_up(layer: Layer, options: Options) -> list[Measurement]:
    torch.compiler.reset()
    module, x = _module(layer, options), _tokens(_MANY_TOKENS, layer, options)
    offsets, gather, *_ = ef.moe.sort(_experts(module, x), layer.experts)
    weights, rows = module.experts.gate_up_proj, x[gather]
    calls = {
        "ours": partial(ef.grouped_matmul, x, weights.mT, offsets, swiglu, gather=gather),
        "PyTorch": partial(torch.compile(_gate_up, dynamic=False), x, weights, offsets, gather),
        "our dense call": partial(ef.matmul, rows, weights[0].T, swiglu),
    }
    case = f"Gather + gate/up + SwiGLU, {_MANY_TOKENS}, {label(layer)}"
    check_rows(case, [calls["ours"]()], [calls["PyTorch"]()])
    ours_us, *others = Benchmark(calls).sustained().values()
    pairs = zip([*calls][1:], others, strict=True)
    return [Measurement(case, f"gate/up / {name}", ours_us, peer_us) for name, peer_us in pairs]


def _plain_layer(module: Any, x: Tensor) -> Tensor:
    """Run the MoE layer in PyTorch.

    The logits are in fp32, as epifuse's are. Otherwise a near tie could pick another expert.
    """
    logits = _Logits.apply(x, module.gate.weight)  # type: ignore[no-untyped-call]
    top, experts = logits.topk(module.top_k)
    in_order, order = experts.flatten().int().sort(stable=True)
    expert_ids = torch.arange(logits.shape[1], dtype=torch.int32, device=x.device)
    offsets = torch.searchsorted(in_order, expert_ids, out_int32=True, right=True)
    slots = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    hidden = _gate_up(x, module.experts.gate_up_proj, offsets, order // module.top_k)
    y = grouped_mm(hidden, module.experts.down_proj.mT, offsets)
    combined: Tensor = (y[slots.view_as(experts)] * top.softmax(-1)[..., None]).sum(1)
    return combined.to(x.dtype)


class _Logits(torch.autograd.Function):
    """A matmul of 16-bit operands with an fp32 result, for which PyTorch has no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad_output.to(x.dtype) @ weight, grad_output.to(x.dtype).T @ x


def whole_layer(layer: Layer, options: Options) -> list[Measurement]:
    module, x = _module(layer, options), _tokens(_MANY_TOKENS, layer, options)
    leaves, grad_output = (x.requires_grad_(), *module.parameters()), normal(options, *x.shape)
    case = f"Layer, forward + backward, {_MANY_TOKENS}, {label(layer)}"
    plain = partial(_plain_layer, module)
    return compared(case, module, plain, [x], leaves, grad_output, "layer / PyTorch")


def whole_layer_fp8(
    layer: Layer, options: Options, token_count: int = _MANY_TOKENS
) -> list[Measurement]:
    """Time the layer in fp8, against the same layer in 16 bits."""
    module, x = _module(layer, options), _tokens(token_count, layer, options)
    leaves, grad_output = (x.requires_grad_(), *module.parameters()), normal(options, *x.shape)

    def run(precision: Precision | None, x: Tensor) -> Any:
        module.precision = precision
        return module(x)

    return compared(
        f"Layer, forward + backward, {token_count}, {label(layer)}",
        *(partial(run, "fp8"), partial(run, None), [x], leaves, grad_output),
        comparison="fp8 layer / our 16-bit layer",
        tolerance=FP8_ROW_TOLERANCE,
        compiles_plain=False,
    )


@torch.no_grad()
def few_tokens(layer: Layer, options: Options) -> list[Measurement]:
    """Time the layer on a few tokens, against the time to stream the experts that they use."""
    module, measurements = _module(layer, options), []
    batches = [_tokens(_FEW_TOKENS, layer, options) for _ in range(_ROUTINGS)]
    touched = sum(len(_experts(module, x).unique()) for x in batches)
    for format in (None, "mxfp4"):
        weights = dict(module.experts.named_parameters())
        for name, weight in weights.items() if format else ():
            weights[name] = torch.nn.Parameter(ef.quantize(weight, "mxfp4"), requires_grad=False)
            setattr(module.experts, name, weights[name])
        expert_bytes = sum(map(_stored_bytes, weights.values())) / layer.experts
        calls = {"ours": lambda: [*map(module, batches)], "stream": streamer()}
        times = Benchmark(calls).sustained()
        stream_us = times["stream"] * touched * expert_bytes / STREAM_BYTES
        case = f"Layer, forward, {_FEW_TOKENS}, {label(layer)}"
        comparison = f"{format or '16-bit'} / streaming"
        measurements.append(
            Measurement(case, comparison, times["ours"] / _ROUTINGS, stream_us / _ROUTINGS)
        )
    return measurements


def _stored_bytes(weight: Tensor) -> int:
    parts = (weight.codes, weight.scale) if isinstance(weight, ef.QTensor) else (weight,)
    return sum(part.nbytes for part in parts)


def block_fp8(shape: Shape, options: Options) -> list[Measurement]:
    rows, n, k = shape
    a = ef.quantize(normal(options, _FP8_GROUPS * rows, k), "e4m3", _FP8_BLOCK)
    w = ef.quantize(normal(options, _FP8_GROUPS, n, k, fan_in=k), "e4m3", (_FP8_BLOCK,) * 2)
    offsets = rows * torch.arange(1, _FP8_GROUPS + 1, dtype=torch.int32, device="cuda")
    if (peer := optional_peers.deep_gemm_grouped(a, w)) is None:
        return []
    ours = partial(ef.grouped_matmul, a, w.mT, offsets)
    case = f"Block fp8, {_FP8_GROUPS} groups of {label(shape)}"
    check_rows(case, [ours()], [peer()])
    times = Benchmark({"ours": ours, "peer": peer}).sustained()
    return [Measurement(case, "fp8 / DeepGEMM", times["ours"], times["peer"])]
