"""Epilogues that reduce, select, index or rearrange columns, with their kernel counts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import epifuse as ef


class Case(NamedTuple):
    """An epilogue for weights with `n` columns.

    `arguments` builds the epilogue's arguments from a `Target` and the leading shape. `kernels` is
    the number of generated kernels that the call takes on Hopper.
    """

    n: int | tuple[int, ...]
    epilogue: Callable
    arguments: Callable = lambda make, rows: []
    kernels: int = 1

    def call(self, make, rows=(150,), k=40):
        widths = self.n if isinstance(self.n, tuple) else (self.n,)
        weights = tuple(make.grid(n, k).T for n in widths)
        b = weights if isinstance(self.n, tuple) else weights[0]
        return make.grid(*rows, k), b, self.epilogue, *self.arguments(make, rows)


def columns(*widths):
    return lambda make, rows: [make.grid(n) for n in widths]


def full(*widths):
    return lambda make, rows: [make.grid(*rows, n) for n in widths]


def untied(n):
    """Make a bias that breaks every tie within a row, and keeps the values exact in fp32."""
    return lambda make, rows: [torch.randperm(n, device=make.device) / 2**15]


def tables(width, *others):
    return lambda make, rows: (
        [make.grid(rows[-1], 1, width) for _ in "cs"] + columns(*others)(make, rows)
    )


def picks(n, count):
    return lambda make, rows: [torch.randint(n, (*rows, count), device=make.device)]


def heads(x, width):
    return x.unflatten(-1, (-1, width))


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def rope_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope_rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def rope_pairs(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def rope_assigned(x, cos, sin):
    out = torch.empty_like(x)
    out[..., ::2] = x[..., ::2] * cos[..., ::2] - x[..., 1::2] * sin[..., ::2]
    out[..., 1::2] = x[..., 1::2] * cos[..., 1::2] + x[..., ::2] * sin[..., 1::2]
    return out


def attention_inputs(q, k, v, cos, sin, q_weight, k_weight):
    width = q_weight.shape[0]
    q, k = (
        rope_halves(rms(heads(x, width), w), cos, sin) for x, w in ((q, q_weight), (k, k_weight))
    )
    return q, k, heads(v, width)


def swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def router(k):
    def epilogue(acc, bias):
        top = (acc + bias).topk(k)
        return top.values.softmax(-1), top.indices

    return epilogue


def dense_router(acc, bias):
    values, indices = (acc + bias).topk(3)
    return torch.zeros_like(acc).scatter(-1, indices, values.softmax(-1))


def grouped_router(acc, bias):
    """Pick the best experts of the best groups, weighted by their scores without the bias."""
    choice = heads(acc + bias, 32)
    groups = choice.topk(2).values.sum(-1)
    allowed = torch.zeros_like(groups).scatter(-1, groups.topk(3).indices, 1.0)
    chosen = choice.masked_fill(allowed.unsqueeze(-1) == 0, -math.inf).flatten(-2).topk(4).indices
    weights = acc.sigmoid().gather(-1, chosen)
    return weights / weights.sum(-1, keepdim=True), chosen


def causal(acc):
    rows, cols = (torch.arange(size, device=acc.device) for size in acc.shape[-2:])
    return acc.masked_fill(cols > rows[:, None], -math.inf)


def add_and_norm(acc, residual, weight):
    hidden = acc + residual
    return hidden, rms(hidden, weight)


def each_reduction(dim):
    return lambda x: (
        x.sum(dim),
        x.mean(dim),
        x.amax(dim),
        x.amin(dim),
        x.logsumexp(dim),
        x.argmax(dim),
    )


def positions(make, rows):
    return [torch.randint(-9, 9, rows, device=make.device), make.grid(9, 32), make.grid(9, 32)]


REDUCTIONS = {
    "rows_in_a_tile": Case(93, each_reduction(-1)),
    "rows_over_tiles": Case(1100, each_reduction(-1), kernels=2),
    "columns": Case(300, each_reduction(-2), kernels=2),
    "everything": Case(
        300,
        lambda x: (x.sum(), x.mean(), x.amax(), x.amin(), x.logsumexp((-2, -1)).amax()),
        kernels=2,
    ),
    "argmax_of_everything": Case(90, lambda x: (x.argmax(), x.argmin(keepdim=True)), kernels=3),
    "amax_beside_the_result": Case(600, lambda x: (x, x.abs().amax()), kernels=2),
    "groups": Case(384, lambda x: each_reduction(-1)(heads(x, 48))),
    "pairs_in_groups_of_12": Case(96, lambda x: heads(x[..., ::2] + x[..., 1::2], 12).sum(-1)),
    "group_amax_over_rows": Case(256, lambda x: heads(x, 64).amax((-3, -1)), kernels=2),
    "values_and_indices": Case(
        72, lambda x: (*x.max(-1), *x.min(-1, keepdim=True), x.int().argmin(-1))
    ),
    "flags_and_counts": Case(
        72, lambda x: ((x > 2).any(-1), (x > -3).all(-1), (x > 0).sum(-1), x.sign().prod(-1))
    ),
    "moments": Case(
        72, lambda x: (x.var(-1), x.std(-1, correction=0), x.norm(dim=-1), x.norm(1, -1))
    ),
    "residual_and_squares": Case(700, lambda x, r: (x + r, (x + r).square().sum(-1)), full(700), 2),
    "of_joined_columns": Case(64, lambda x, r: torch.cat([x, r], -1).amax(-1), full(24), 2),
    "of_an_argument": Case(
        200, lambda x, r: x * r.square().mean(-1, keepdim=True).rsqrt(), full(40), 2
    ),
}

FEEDBACK = {
    "softmax_in_a_tile": Case(100, lambda x: x.softmax(-1)),
    "softmax_in_a_cluster": Case(500, lambda x, bias: (x + bias).softmax(-1), columns(500)),
    "log_softmax_in_a_large_cluster": Case(1900, lambda x: x.log_softmax(-1)),
    "softmax_of_a_wide_row": Case(2100, lambda x: x.softmax(-1), kernels=2),
    "layer_norm": Case(768, lambda x, w, b: F.layer_norm(x, (768,), w, b), columns(768, 768)),
    "wide_layer_norm": Case(
        2560, lambda x, w, b: F.layer_norm(x, (2560,), w, b), columns(2560, 2560), 2
    ),
    "add_and_norm": Case(
        320, add_and_norm, lambda make, rows: [make.grid(*rows, 320), make.grid(320)]
    ),
    "head_norm": Case(640, lambda x, w: rms(heads(x, 128), w).flatten(-2), columns(128)),
    "head_norm_beside_a_slice": Case(256, lambda x: (rms(heads(x, 128)), x[..., :128])),
    "head_norm_of_80": Case(400, lambda x, w: rms(heads(x, 80), w), columns(80)),
    "head_norm_of_256": Case(512, lambda x: F.normalize(heads(x, 256), dim=-1)),
    "group_softmax_of_8": Case(200, lambda x: heads(x, 8).softmax(-1)),
    "groups_of_5": Case(200, lambda x: heads(x, 5).softmax(-1), kernels=2),
    "norm_of_a_gated_row": Case(256, lambda x: rms(swiglu(x))),
    "centred_columns": Case(72, lambda x: x - x.mean(-2, keepdim=True), kernels=3),
    "scaled_by_the_total": Case(72, lambda x: x / x.abs().amax(), kernels=3),
}

RANKING = {
    "router": Case(128, router(8), untied(128)),
    "ragged_router": Case(60, router(3), untied(60)),
    "largest_router": Case(512, router(16), untied(512)),
    "wide_router": Case(1000, router(5), untied(1000), 2),
    "dense_router": Case(200, dense_router, untied(200)),
    "grouped_router": Case(256, grouped_router, untied(256)),
    "top_of_each_group": Case(320, lambda x, bias: heads(x + bias, 32).topk(2), untied(320)),
    "smallest": Case(40, lambda x, bias: (x + bias).topk(4, largest=False), untied(40)),
}

COLUMNS = {
    "gate_then_up": Case(2 * 200, swiglu),
    "odd_halves": Case(2 * 77, lambda x, bias: swiglu(x + bias), columns(2 * 77), 1),
    "gate_and_its_input": Case(
        2 * 208, lambda x, bias: (swiglu(x + bias), x + bias), columns(2 * 208)
    ),
    "interleaved": Case(2 * 200, lambda x, r: F.gelu(x[..., 1::2]) * x[..., ::2] + r, full(200)),
    "interleaved_by_unflatten": Case(144, lambda x: torch.mul(*heads(x, 2).unbind(-1))),
    "two_weights": Case((200, 200), lambda gate, up: F.silu(gate) * up),
    "glu": Case(96, F.glu),
    "qkv_of_one_weight": Case(
        448, lambda x, bias: (x + bias).split([256, 96, 96], -1), columns(448)
    ),
    "qkv_of_three": Case((256, 72, 40), lambda q, k, v: (q * 0.125, k, v)),
    "qkv_by_head": Case(3 * 192, lambda x: x.unflatten(-1, (-1, 3, 64)).unbind(-2)),
    "heads_first": Case(192, lambda x: heads(x, 64).transpose(-3, -2)),
    "rope_halves": Case(384, lambda x, *t: rope_halves(heads(x, 128), *t), tables(64)),
    "rope_rotated": Case(320, lambda x, *t: rope_rotated(heads(x, 80), *t).flatten(-2), tables(80)),
    "rope_pairs": Case(320, lambda x, *t: rope_pairs(heads(x, 64), *t), tables(32)),
    "rope_assigned": Case(320, lambda x, *t: rope_assigned(heads(x, 64), *t), tables(64)),
    "attention_of_three": Case((512, 256, 256), attention_inputs, tables(64, 128, 128)),
    "attention_of_one": Case(
        512,
        lambda x, *rest: torch.cat(attention_inputs(*x.split([256, 128, 128], -1), *rest), -2),
        tables(32, 64, 64),
    ),
    "slices": Case(200, lambda x: (x[..., 3:50], x[..., -7:], x[..., 5])),
    "neighbours": Case(100, lambda x: x[..., 1:] - x[..., :-1]),
    "swapped_halves": Case(160, lambda x: x.roll(80, -1)),
    "stacked": Case((64, 64), lambda x, y: (torch.stack([x, y], -1), torch.stack([x, y], -2))),
    "padded": Case(64, lambda x: F.pad(x, (8, 3), value=2.0), kernels=2),
    "repeated_heads": Case(128, lambda x: heads(x, 64).repeat_interleave(2, -2)),
    "every_third": Case(99, lambda x: x[..., ::3] + x[..., 1::3], kernels=2),
    "reversed": Case(72, lambda x: x + x.flip(-1), kernels=2),
    "transposed": Case(72, lambda x: x.mT),
    "views_of_arguments": Case(
        64,
        lambda x, r, w: x * r[..., 64:] + r[..., :128:2] + w.flip(0).repeat(4),
        lambda make, rows: [make.grid(*rows, 128), make.grid(16)],
    ),
}

INDEXING = {
    "causal_mask": Case(200, causal),
    "sliding_window": Case(200, lambda x: x.tril(50) - x.triu(-7) * 2),
    "scale_by_step": Case(
        72,
        lambda x, i, table: x * table[i],
        lambda make, rows: [torch.tensor(3, device=make.device), make.grid(5, 72)],
    ),
    "triangles": Case(72, lambda x: (x.tril(3), x.triu())),
    "causal_softmax": Case(150, lambda x: causal(x).softmax(-1)),
    "slopes": Case(72, lambda x: x + torch.arange(2, 146, 2, device=x.device).float().sqrt()),
    "gather_one": Case(900, lambda x, i: x.gather(-1, i), picks(900, 1), 2),
    "gather_several": Case(100, lambda x, i: x.take_along_dim(i, -1), picks(100, 3)),
    "token_losses": Case(
        900, lambda x, i: x.logsumexp(-1, True) - x.gather(-1, i), picks(900, 1), 2
    ),
    "one_hot": Case(72, lambda x, i: x - F.one_hot(i[..., 0], 72), picks(72, 1)),
    "rope_by_position": Case(
        192,
        lambda x, at, cos, sin: rope_halves(
            heads(x, 64), cos[at].unsqueeze(-2), sin[at].unsqueeze(-2)
        ),
        positions,
    ),
    "scale_by_row": Case(
        72,
        lambda x, i, table: x * table[i],
        lambda make, rows: [*picks(5, 1)(make, rows), make.grid(5)],
    ),
    "embedding": Case(
        72,
        lambda x, i, table: x + F.embedding(i[..., 0], table),
        lambda make, rows: [*picks(5, 1)(make, rows), make.grid(5, 72)],
    ),
    "table_of_values": Case(72, lambda x, table: table[x.abs().long()], columns(64)),
    "bits": Case(208, lambda x: (x.relu(), ef.pack_bits(x > 0))),
    "ragged_bits": Case(77, lambda x: ef.pack_bits(x > 0)),
    "unpacked_bits": Case(
        208,
        lambda x, bits: x * ef.unpack_bits(bits),
        lambda make, rows: [torch.randint(256, (*rows, 26), device=make.device).byte()],
    ),
}

CASES = REDUCTIONS | FEEDBACK | RANKING | COLUMNS | INDEXING
