"""Chains of matmuls, with functions that run a chain fused and in float64."""

import torch
import torch.nn.functional as F
from gradients import matmuls_in_float64
from helpers import as_tuple

import epifuse as ef
from cases.structures import heads, swiglu
from epifuse.bench.operands import bias_gelu


def gated(gate, up):
    return F.silu(gate) * up


def scattered(acc, index):
    return torch.zeros_like(acc).scatter(-1, index, acc[..., :1])


def transposed_weight(make, n, k):
    return (make.grid(n, k) / 2).T


# A stage is a tuple of `b`, the epilogue and the epilogue's arguments. The input has 40 columns.
CHAINS = {
    "one_stage": lambda t: [(transposed_weight(t, 88, 40), bias_gelu, t.grid(88))],
    "gelu": lambda t: [
        (transposed_weight(t, 136, 40), bias_gelu, t.grid(136)),
        (transposed_weight(t, 48, 136), torch.add, t.grid(48)),
    ],
    "relu": lambda t: [
        (transposed_weight(t, 136, 40), torch.relu),
        (transposed_weight(t, 48, 136), None),
    ],
    "no_epilogues": lambda t: [
        (transposed_weight(t, 24, 40), None),
        (transposed_weight(t, 48, 24), None),
    ],
    "halves": lambda t: [
        (transposed_weight(t, 272, 40), lambda acc, bias: swiglu(acc + bias), t.grid(272)),
        (transposed_weight(t, 48, 136), None),
    ],
    "interleaved": lambda t: [
        (transposed_weight(t, 272, 40), lambda acc: gated(acc[..., ::2], acc[..., 1::2])),
        (transposed_weight(t, 48, 136), None),
    ],
    "two_weights_twice": lambda t: [
        ((transposed_weight(t, 72, 40), transposed_weight(t, 72, 40)), gated),
        ((transposed_weight(t, 56, 72), transposed_weight(t, 56, 72)), gated),
        (transposed_weight(t, 48, 56), None),
    ],
    "four_stages": lambda t: [
        (transposed_weight(t, 64, 40), torch.tanh),
        (transposed_weight(t, 77, 64), torch.relu),
        (transposed_weight(t, 64, 77), lambda acc, w: F.layer_norm(acc, (64,), w), t.grid(64)),
        (transposed_weight(t, 40, 64), torch.sigmoid),
    ],
    "other_results": lambda t: [
        (
            transposed_weight(t, 72, 40),
            lambda acc: (acc.tanh(), acc.square().mean(-1), acc.argmax(-1)),
        ),
        (transposed_weight(t, 48, 72), lambda acc: (acc * 2, acc.sum(-2))),
    ],
    "heads_become_rows": lambda t: [
        (transposed_weight(t, 96, 40), lambda acc: heads(acc.tanh(), 32)),
        (transposed_weight(t, 48, 32), None),
    ],
    "a_batch_of_weights": lambda t: [
        (transposed_weight(t, 72, 40), torch.tanh),
        (t.grid(3, 1, 72, 48), None),
    ],
    "scattered": lambda t: [
        (transposed_weight(t, 72, 40), scattered, torch.randint(72, (2, 70, 1), device=t.device)),
        (transposed_weight(t, 48, 72), None),
    ],
}


def fused_chain(target, grad=None, **options):
    def call(a, stages):
        chain_stages = (ef.Stage(*stage, grad=grad) for stage in stages)
        return ef.chain(a, *chain_stages, config=target.config(), **options)

    return call


def chain_in_float64(a, stages, dtype=torch.bfloat16):
    """Run a chain on float64 tensors, rounding each intermediate to `dtype` as the kernels do."""
    others = []
    for position, (b, epilogue, *args) in enumerate(stages):
        a = a + (a.to(dtype) - a).detach() if position else a
        products = matmuls_in_float64(a, b)
        a, *rest = as_tuple(epilogue(*products, *args) if epilogue else products[0])
        others += rest
    return (a, *others) if others else a
