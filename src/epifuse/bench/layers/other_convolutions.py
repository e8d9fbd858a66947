"""The convolutions that tensor cores suit less, two in a chain, and backward passes."""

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
NARROW = [
    Layer(7, 3, 64, 224, stride=2),
    Layer(3, 32, 32, 56),
    Layer(3, 256, 256, 28, groups=32),
    Layer(3, 144, 144, 56, groups=144),
    Layer(3, 576, 576, 14, groups=576),
]
CHAINED = [(Layer(3, 64, 64, 56), Layer(1, 64, 256, 56))]
TRAINED = [Layer(3, 128, 128, 28), Layer(3, 256, 256, 28, stride=2), Layer(1, 256, 1024, 14)]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """They take no shapes."""
    return [
        *(partial(convolutions.measure, layer, options) for layer in NARROW),
        *(partial(_chain, *layers, options) for layers in CHAINED),
        *(partial(_training, layer, options) for layer in TRAINED),
    ]


def _activated(acc: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (acc * scale + bias).relu()


def _chain(first: Layer, second: Layer, options: Options) -> list[Measurement]:
    (x, one, *norm, _), (_, other, *args) = first.tensors(options), second.tensors(options)
    stages = (
        ef.ConvStage(one, _activated, *norm, **first.sliding),
        ef.ConvStage(other, block_end, *args),
    )

    def plain(x: Tensor) -> Tensor:
        hidden = _activated(torch.conv2d(x, one, **first.sliding), *norm)
        return in_pytorch(second, hidden, other, *args)

    torch.compiler.reset()
    ours = partial(ef.chain, x, *stages, config=ef.Config(back_to_back=True))
    peers = {
        "torch.compile": partial(torch.compile(plain, dynamic=False), x),
        "two kernels": partial(ours, config=ef.Config(back_to_back=False)),
    }
    return _raced(f"{first}, then 1x1 to {second.cols}", ours, peers)


def _training(layer: Layer, options: Options) -> list[Measurement]:
    leaves = [own.requires_grad_() for own in layer.tensors(options)]
    incoming = torch.randn_like(leaves[-1])

    def step(forward: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(forward(*leaves), leaves, incoming)[1]

    torch.compiler.reset()
    peer = partial(step, torch.compile(partial(in_pytorch, layer), dynamic=False))
    ours = partial(step, partial(fused, layer))
    return _raced(f"{layer}, with backward", ours, {"torch.compile": peer})


def _raced(
    case: str, ours: Callable[[], Tensor], peers: dict[str, partial[Tensor]]
) -> list[Measurement]:
    """The peer rounds before its ReLU, which then passes some other elements."""
    with searching_cudnn():
        actual, expected = ours().float(), peers["torch.compile"]().float()
        if not (actual - expected).norm() <= 2**-4 * expected.norm():
            raise AssertionError(f"{case} differs from torch.compile's.")
        times = Benchmark({"ours": ours, **peers}).sustained()
    return [Measurement(case, f"/ {peer}", times["ours"], times[peer]) for peer in peers]
