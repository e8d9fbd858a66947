"""Chains of matmuls, run fused and in float64."""

import torch
import torch.nn.functional as F
from gradients import products_in_float64
from helpers import as_tuple
from structures import heads, swiglu

import epifuse as ef
from epifuse.bench.products import bias_gelu


def gated(gate, up):
    return F.silu(gate) * up


def scattered(acc, index):
    return torch.zeros_like(acc).scatter(-1, index, acc[..., :1])


def weight(make, n, k):
    return (make.grid(n, k) / 2).T


# Each stage is its b, its epilogue and that one's arguments. The input has 40 columns.
CHAINS = {
    "one_stage": lambda t: [(weight(t, 88, 40), bias_gelu, t.grid(88))],
    "gelu": lambda t: [
        (weight(t, 136, 40), bias_gelu, t.grid(136)),
        (weight(t, 48, 136), torch.add, t.grid(48)),
    ],
    "relu": lambda t: [(weight(t, 136, 40), torch.relu), (weight(t, 48, 136), None)],
    "no_epilogues": lambda t: [(weight(t, 24, 40), None), (weight(t, 48, 24), None)],
    "halves": lambda t: [
        (weight(t, 272, 40), lambda acc, bias: swiglu(acc + bias), t.grid(272)),
        (weight(t, 48, 136), None),
    ],
    "interleaved": lambda t: [
        (weight(t, 272, 40), lambda acc: gated(acc[..., ::2], acc[..., 1::2])),
        (weight(t, 48, 136), None),
    ],
    "two_weights_twice": lambda t: [
        ((weight(t, 72, 40), weight(t, 72, 40)), gated),
        ((weight(t, 56, 72), weight(t, 56, 72)), gated),
        (weight(t, 48, 56), None),
    ],
    "four_stages": lambda t: [
        (weight(t, 64, 40), torch.tanh),
        (weight(t, 77, 64), torch.relu),
        (weight(t, 64, 77), lambda acc, w: F.layer_norm(acc, (64,), w), t.grid(64)),
        (weight(t, 40, 64), torch.sigmoid),
    ],
    "other_results": lambda t: [
        (weight(t, 72, 40), lambda acc: (acc.tanh(), acc.square().mean(-1), acc.argmax(-1))),
        (weight(t, 48, 72), lambda acc: (acc * 2, acc.sum(-2))),
    ],
    "heads_become_rows": lambda t: [
        (weight(t, 96, 40), lambda acc: heads(acc.tanh(), 32)),
        (weight(t, 48, 32), None),
    ],
    "a_batch_of_weights": lambda t: [(weight(t, 72, 40), torch.tanh), (t.grid(3, 1, 72, 48), None)],
    "scattered": lambda t: [
        (weight(t, 72, 40), scattered, torch.randint(72, (2, 70, 1), device=t.device)),
        (weight(t, 48, 72), None),
    ],
}


def fused(target, grad=None, **options):
    def call(a, stages):
        each = (ef.Stage(*stage, grad=grad) for stage in stages)
        return ef.chain(a, *each, config=target.config(), **options)

    return call


def in_float64(a, stages, dtype=torch.bfloat16):
    others = []
    for position, (b, epilogue, *args) in enumerate(stages):
        a = a + (a.to(dtype) - a).detach() if position else a
        products = products_in_float64(a, b)
        a, *rest = as_tuple(epilogue(*products, *args) if epilogue else products[0])
        others += rest
    return (a, *others) if others else a
