"""Benchmarks of convolutions with few channels per group, of chains, and of backward passes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import epifuse as ef
from epifuse.bench.layers import convolutions
from epifuse.bench.layers.convolutions import Layer, block_end, fused, in_pytorch, searching_cudnn
from epifuse.bench.report import Measurement, Options
from epifuse.runtime.timing import Benchmark

TITLE = convolutions.TITLE
SUMMARISED = False
FLAGS = ()
FEW_CHANNELS = [
    Layer(7, 3, 64, 224, stride=2),
    Layer(3, 32, 32, 56),
    Layer(3, 256, 256, 28, groups=32),
    Layer(3, 144, 144, 56, groups=144),
    Layer(3, 576, 576, 14, groups=576),
]
CHAINED = [(Layer(3, 64, 64, 56), Layer(1, 64, 256, 56))]
TRAINED = [Layer(3, 128, 128, 28), Layer(3, 256, 256, 28, stride=2), Layer(1, 256, 1024, 14)]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """The layers are fixed, so `--shape` does not apply."""
    return [
        *(partial(convolutions.measure, layer, options) for layer in FEW_CHANNELS),
        *(partial(_chain, *layers, options) for layers in CHAINED),
        *(partial(_training, layer, options) for layer in TRAINED),
    ]


def _activated(acc: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (acc * scale + bias).relu()


def _chain(first: Layer, second: Layer, options: Options) -> list[Measurement]:
    (x, first_weight, *norm, _), (_, second_weight, *args) = (
        first.tensors(options),
        second.tensors(options),
    )
    stages = (
        ef.ConvStage(first_weight, _activated, *norm, **first.geometry),
        ef.ConvStage(second_weight, block_end, *args),
    )

    def plain(x: Tensor) -> Tensor:
        hidden = _activated(torch.conv2d(x, first_weight, **first.geometry), *norm)
        return in_pytorch(second, hidden, second_weight, *args)

    torch.compiler.reset()
    ours = partial(ef.chain, x, *stages, config=ef.Config(back_to_back=True))
    peers = {
        "torch.compile": partial(torch.compile(plain, dynamic=False), x),
        "two kernels": partial(ours, config=ef.Config(back_to_back=False)),
    }
    return _check_and_time(f"{first}, then 1x1 to {second.out_channels}", ours, peers)


def _training(layer: Layer, options: Options) -> list[Measurement]:
    leaves = [tensor.requires_grad_() for tensor in layer.tensors(options)]
    grad_output = torch.randn_like(leaves[-1])

    def step(forward: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(forward(*leaves), leaves, grad_output)[1]

    torch.compiler.reset()
    peer = partial(step, torch.compile(partial(in_pytorch, layer), dynamic=False))
    ours = partial(step, partial(fused, layer))
    return _check_and_time(f"{layer}, with backward", ours, {"torch.compile": peer})


def _check_and_time(
    case: str, ours: Callable[[], Tensor], peers: dict[str, partial[Tensor]]
) -> list[Measurement]:
    """Check `ours` against `torch.compile`, and time it against each peer.

    The check is loose because the peer rounds before its ReLU, which then passes a slightly
    different set of elements.
    """
    with searching_cudnn():
        actual, expected = ours().float(), peers["torch.compile"]().float()
        if not (actual - expected).norm() <= 2**-4 * expected.norm():
            raise AssertionError(f"{case} differs from torch.compile's.")
        times = Benchmark({"ours": ours, **peers}).sustained()
    return [Measurement(case, f"/ {peer}", times["ours"], times[peer]) for peer in peers]
