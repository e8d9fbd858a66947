"""Benchmarks of whole layers' forward and backward passes, against `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse as ef
from epifuse.bench.operands import label, normal
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = (
    "Forward + backward, sustained, and peak memory beyond inputs and gradients. "
    "Tokens x hidden width or classes x K"
)
SUMMARISED = False
FLAGS = ("--shape",)

FP8_SHAPES = [(16384, 8192, 2048), (16384, 14336, 4096)]
# The error that a row may have, relative to its norm. In 16 bits, a peer may round every
# intermediate. In fp8, the roundings on the way to a gated MLP's gradients add up to about 7%,
# and a row whose terms cancel has several times that, on the reference route too.
ROW_TOLERANCE, FP8_ROW_TOLERANCE = 2**-5, 2**-1
_MEAN_ROW_TOLERANCE = 0.08

Step = Callable[[], Sequence[Tensor]]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    usual = {
        mlp: [(16384, 3072, 768)],
        gated_mlp: [(16384, 14336, 4096)],
        gated_mlp_fp8: FP8_SHAPES,
        loss: [(8192, 128256, 4096), (8192, 50257, 768)],
        log_probs: [(8192, 128256, 4096)],
    }
    return [
        partial(measure, shape, options)
        for measure, shapes in usual.items()
        for shape in options.shapes or shapes
    ]


def mlp(shape: Shape, options: Options) -> list[Measurement]:
    layer: Any = ef.nn.MLP(shape[2], shape[1], device="cuda", dtype=options.dtype)
    return _of_module("MLP, GELU", shape, options, layer, lambda x: layer.fc2(F.gelu(layer.fc1(x))))


def gated_mlp(shape: Shape, options: Options) -> list[Measurement]:
    layer = ef.nn.GatedMLP(shape[2], shape[1], device="cuda", dtype=options.dtype)
    return _of_module("GatedMLP, SwiGLU", shape, options, layer, partial(_plain_gated_mlp, layer))


def gated_mlp_fp8(shape: Shape, options: Options) -> list[Measurement]:
    """Time the layer in fp8, against PyTorch in 16 bits."""
    layer = ef.nn.GatedMLP(shape[2], shape[1], precision="fp8", device="cuda", dtype=options.dtype)
    plain = partial(_plain_gated_mlp, layer)
    return _of_module("GatedMLP in fp8", shape, options, layer, plain, FP8_ROW_TOLERANCE)


def _plain_gated_mlp(layer: Any, x: Tensor) -> Tensor:
    gate, up = F.linear(x, layer.gate_proj.weight), F.linear(x, layer.up_proj.weight)
    return F.linear(F.silu(gate) * up, layer.down_proj.weight)


def loss(shape: Shape, options: Options) -> list[Measurement]:
    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    grad_output = torch.ones((), device="cuda")
    return _of_head("Cross-entropy", shape, options, ef.linear_cross_entropy, plain, grad_output)


def log_probs(shape: Shape, options: Options) -> list[Measurement]:
    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.linear(x, weight).float().log_softmax(-1).gather(-1, target[:, None])[:, 0]

    grad_output = (0.5 + torch.rand(shape[0], device="cuda")) / shape[0]
    return _of_head("Log-probabilities", shape, options, ef.token_log_probs, plain, grad_output)


def _of_head(
    name: str,
    shape: Shape,
    options: Options,
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    grad_output: Tensor,
) -> list[Measurement]:
    tokens, classes, k = shape
    x, weight = normal(options, tokens, k), normal(options, classes, k, fan_in=k)
    leaves = x.requires_grad_(), weight.requires_grad_()
    inputs = *leaves, torch.randint(classes, (tokens,), device="cuda")
    scale = 2.0**16 if options.dtype == torch.float16 else 1.0
    return compared(f"{name}, {label(shape)}", fused, plain, inputs, leaves, grad_output * scale)


def _of_module(
    name: str,
    shape: Shape,
    options: Options,
    layer: torch.nn.Module,
    plain: Callable[..., Tensor],
    tolerance: float = ROW_TOLERANCE,
) -> list[Measurement]:
    x, grad_output = (normal(options, shape[0], shape[2]) for _ in range(2))
    leaves = x.requires_grad_(), *layer.parameters()
    case = f"{name}, {label(shape)}"
    return compared(case, layer, plain, [x], leaves, grad_output, tolerance=tolerance)


def compared(
    name: str,
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    grad_output: Tensor,
    comparison: str = "speed / torch.compile",
    tolerance: float = ROW_TOLERANCE,
    compiles_plain: bool = True,
) -> list[Measurement]:
    """Check and time the forward and backward passes of `fused` against those of `plain`.

    Gradients are taken with respect to `leaves`. The measurement includes peak memory.
    """

    def step(forward: Callable[..., Tensor]) -> Sequence[Tensor]:
        result = forward(*inputs)
        return result.detach(), *torch.autograd.grad(result, leaves, grad_output)

    torch.compiler.reset()
    ours = partial(step, fused)
    peer = partial(step, torch.compile(plain, dynamic=False) if compiles_plain else plain)
    check_rows(name, ours(), peer(), tolerance)
    ours_bytes, peer_bytes = _peak_bytes(ours), _peak_bytes(peer)
    times = Benchmark({"ours": ours, "peer": peer}).sustained()
    return [
        Measurement(
            name,
            comparison,
            times["ours"],
            times["peer"],
            ours_bytes=ours_bytes,
            peer_bytes=peer_bytes,
        )
    ]


def check_rows(
    name: str,
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: float = ROW_TOLERANCE,
) -> None:
    """Compare tensors row by row."""
    norm = partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float32)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        errors, sizes = norm(ours - theirs), norm(theirs)
        is_close_on_average = errors.sum() <= _MEAN_ROW_TOLERANCE * sizes.sum()
        if not (is_close_on_average and (errors <= tolerance * sizes).all()):
            what = f"gradient {index - 1}" if index else "the result"
            raise AssertionError(f"{name}: {what} differs from the peer's.")


def _peak_bytes(step: Step) -> int:
    """Return the peak memory of `step`, beyond its inputs and the gradients that it returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, *gradients = step()
    return (
        torch.cuda.max_memory_allocated() - before - sum(gradient.nbytes for gradient in gradients)
    )
