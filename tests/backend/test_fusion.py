"""What the backend fuses, forward and backward, and that the results stay as accurate."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen

B, S, D, H = 2, 80, 64, 16


class Case(NamedTuple):
    function: object
    shapes: list
    forward_calls: int
    fused: tuple = ()  # operators that must be in a forward call
    backward: tuple = ()  # and in a backward one


def heads(x):
    return x.unflatten(-1, (-1, H)).transpose(1, 2)


def rope(x, cos, sin):
    return x * cos + torch.cat([-x[..., H // 2 :], x[..., : H // 2]], -1) * sin


def attention(x, q, k, v, gain, cos, sin):
    angles = cos.detach(), sin.detach()
    q, k = (rope(F.rms_norm(heads(x @ w.T), (H,), gain, 1e-6), *angles) for w in (q, k))
    return F.scaled_dot_product_attention(q, k, heads(x @ v.T))


def packed_attention(x, qkv, bias):
    q, k, v = F.linear(x, qkv, bias).reshape(B, S, 3, -1, H).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v)


def chunked_attention(x, qkv):
    return F.scaled_dot_product_attention(*map(heads, (x @ qkv).chunk(3, -1)))


def partly_rotated(x, qkv, cos, sin):
    q, k, v = map(heads, (x @ qkv.T).split([D, D, D], -1))
    return F.scaled_dot_product_attention(rope(q, cos, sin), rope(k, cos, sin), v)


def post_norm(x, w, bias, gain, shift, after):
    return F.layer_norm(x + F.linear(x, w, bias), (D,), gain, shift) @ after.T


X, W, WIDE, NARROW = (B, S, D), (D, D), (2 * D, D), (D, 2 * D)
CASES = {
    "mlp": Case(
        lambda x, up, bias, down: x + F.linear(F.gelu(F.linear(x, up, bias)), down),
        [X, WIDE, (2 * D,), NARROW],
        forward_calls=2,
        fused=("gelu", "add"),
        backward=("gelu_backward", "sum"),
    ),
    "gated": Case(
        lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T,
        [X, WIDE, WIDE, NARROW],
        forward_calls=2,
        fused=("silu", "mul"),
        backward=("silu_backward", "add"),
    ),
    "packed_gate": Case(
        lambda x, both, down: F.glu(x @ both.T) @ down.T, [X, WIDE, W], forward_calls=2
    ),
    "attention": Case(
        attention,
        [X, W, W, W, (H,), (S, H), (S, H)],
        forward_calls=1,
        fused=("rsqrt", "cat"),
        backward=("add",),
    ),
    "packed_attention": Case(packed_attention, [X, (3 * D, D), (3 * D,)], 1, backward=("add",)),
    "chunked_attention": Case(chunked_attention, [X, (D, 3 * D)], 1, backward=("add", "cat")),
    "partly_rotated": Case(partly_rotated, [X, (3 * D, D), (S, H), (S, H)], 1, fused=("cat",)),
    "post_norm": Case(
        post_norm, [X, W, (D,), (D,), (D,), W], 2, fused=("var_mean",), backward=("sum",)
    ),
    "modulation": Case(
        lambda x, w, gate, scale: x + gate * (x @ w.T) * (1 + scale),
        [X, W, (B, 1, D), (B, 1, D)],
        forward_calls=1,
        fused=("mul", "add"),
    ),
    "lora": Case(
        lambda x, w, a, b: x @ w.T + (x @ a.T @ b.T) * 0.25,
        [X, W, (8, D), (D, 8)],
        forward_calls=2,
        fused=("mul", "add"),
        backward=("add",),
    ),
    "joined_inputs": Case(
        lambda x, y, w, bias: F.linear(torch.cat([x, y.tanh()], -1), w.detach(), bias),
        [X, X, NARROW, (D,)],
        forward_calls=1,
        fused=("add",),
    ),
    "batched": Case(
        lambda a, b, c: torch.baddbmm(c, a, b, beta=0.5, alpha=0.125).softmax(-1),
        [X, (B, D, S), (B, 1, S)],
        forward_calls=1,
        fused=("exp",),
    ),
    "one_row": Case(lambda x, w: F.silu(x @ w.T) + x, [(1, 1, D), W], 1, fused=("silu",)),
}


def inputs_of(shapes, target, dtype=torch.bfloat16):
    scales = [D**-0.5 if len(shape) == 2 and D in shape else 1 for shape in shapes]
    return [target.normal(*s, dtype=dtype) * scale for s, scale in zip(shapes, scales, strict=True)]


def names_in(calls):
    return {name.split(".")[1] for call in calls for name in call if "." in name}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_fused_forward_and_backward(target, name):
    case = CASES[name]
    compiled = compiled_without_codegen(case.function, target.config(), fullgraph=True)
    assert_as_accurate(compiled, case.function, inputs_of(case.shapes, target))
    assert not compiled.left
    assert names_in(compiled.fused[: case.forward_calls]) >= {*case.fused}
    assert names_in(compiled.fused[case.forward_calls :]) >= {*case.backward}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_fused_for_inference(target, name):
    case = CASES[name]
    compiled = compiled_without_codegen(case.function, target.config(), fullgraph=True)
    assert_as_accurate(compiled, case.function, inputs_of(case.shapes, target, torch.half), False)
    assert len(compiled.fused) == case.forward_calls
    assert names_in(compiled.fused) >= {*case.fused}


def test_a_stored_value_is_rounded_before_its_other_uses(target):
    def peaks(x, w):
        logits = x @ w.T
        return logits, logits - logits.amax(-1, keepdim=True)

    compiled = compiled_without_codegen(peaks, target.config())
    logits, distances = compiled(*inputs_of([X, W], target))
    assert "amax" in names_in(compiled.fused)
    assert torch.equal(distances, logits - logits.amax(-1, keepdim=True))


def test_comparisons_and_roundings_see_what_eager_pytorch_does(target):
    def steps(x, w, product):
        y = (x @ w.T) * 1
        return (y == product) & (y * 0 + 0.1 == 0.1) | (y > 1e9), y.floor() + y.int()

    x, w = target.grid(B, S, 16 * D) * 16, target.grid(D, 16 * D) * 3
    compiled = compiled_without_codegen(steps, target.config())
    matches, whole = compiled(x, w, x @ w.T)
    assert names_in(compiled.fused) >= {"eq", "floor"}
    assert matches.all()
    assert torch.equal(whole, steps(x, w, x @ w.T)[1])


def test_results_keep_their_strides_and_their_aliases(target):
    def views(x, w):
        y = (x @ w.T).tanh()
        return y, y[..., :8], y.mT.contiguous(), heads(y * 2).contiguous(), y.as_strided([9], [7])

    compiled, inputs = compiled_without_codegen(views, target.config()), inputs_of([X, W], target)
    ours, theirs = compiled(*inputs), views(*inputs)
    assert compiled.fused
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    torch.testing.assert_close(ours, theirs, atol=2**-6, rtol=2**-6)
    ours[0].zero_()
    assert not ours[1].any()


def test_an_input_that_is_written_in_place_is_read_in_time(target):
    def step(x, w, total):
        before = x @ w.T + total
        total.add_(before)
        return before, total @ w

    ours, theirs = inputs_of([X, W, X], target), []
    theirs += [tensor.clone() for tensor in ours]
    results = compiled_without_codegen(step, target.config())(*ours)
    torch.testing.assert_close([results, ours], [step(*theirs), theirs], atol=2**-4, rtol=2**-6)


def test_a_bias_is_ignored_where_beta_is_zero(target):
    x, w = inputs_of([(S, D), W], target)
    compiled = compiled_without_codegen(torch.addmm, target.config())
    result = compiled(torch.full_like(x, torch.nan), x, w, beta=0)
    torch.testing.assert_close(result, x @ w)


def test_a_product_of_two_numbers_is_no_scale_to_move(target):
    def by_rows(x, w):
        return x @ w * torch.mul(len(x), 0.5)

    compiled = compiled_without_codegen(by_rows, target.config(), dynamic=True)
    assert_as_accurate(compiled, by_rows, inputs_of([(S, D), W], target), trains=False)


def test_what_an_epilogue_cannot_express_stays_outside(target):
    def awkward(x, w, index):
        y = x @ w.T
        return y.flip(-1) * y, y.digamma().nan_to_num().tanh(), y[:, index], y.cumsum(1), y.sum(0)

    inputs = [*inputs_of([X, W], target), torch.tensor([3, 1], device=target.device)]
    compiled = compiled_without_codegen(awkward, target.config())
    assert_as_accurate(compiled, awkward, inputs, trains=False)
    assert len(compiled.fused) == 1


@pytest.mark.parametrize(
    ("dtype", "rows", "reason"),
    [(torch.float32, 8, "TF32"), (torch.float64, 8, "float64"), (torch.bfloat16, 0, "empty")],
)
def test_a_matmul_without_a_kernel_is_left(target, dtype, rows, reason):
    def layer(x, w):
        return F.gelu(x @ w.T)

    compiled = compiled_without_codegen(layer, target.config())
    inputs = inputs_of([(rows, D), W], target, dtype)
    torch.testing.assert_close(compiled(*inputs), layer(*inputs))
    assert not compiled.fused
    assert all(reason in why for why in compiled.left)
