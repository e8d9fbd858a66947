"""`ef.quantize` on ordinary tensors, and how a `QTensor` behaves in the rest of PyTorch."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_quantized

import epifuse as ef

# Each entry has the largest error, as a fraction of the block's largest element, and the bit width.
ELEMENTS = {
    "e4m3": (1 / 28, 8),
    "e5m2": (1 / 14, 8),
    "e3m2": (1 / 14, 6),
    "e2m3": (1 / 30, 6),
    "e2m1": (1 / 6, 4),
    "int8": (1 / 254, 8),
    "int4": (1 / 14, 4),
    "uint4": (1 / 15, 4),
    "nf4": (0.152, 4),
}
FORMATS = [*ELEMENTS, "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
BLOCKS = [None, (1, -1), (-1, 1), (-1, -1), (1, 16), (8, 8), (4, 1), (128, 128)]
FP32 = torch.float32


def uneven(*shape, dtype=FP32):
    rows, columns = (torch.randint(-4, 4, s).exp2() for s in ((*shape[:-1], 1), shape[-1:]))
    return (torch.randn(shape) * rows * columns).to(dtype)


def blocks_of(shape, block):
    """Yield the index of each block's scale, and the index of that block's elements."""
    if block is None:
        yield (), ...
        return
    sizes = [length if size == -1 else size for length, size in zip(shape[-2:], block, strict=True)]
    starts = (range(0, length, size) for length, size in zip(shape[-2:], sizes, strict=True))
    for *batch, row, col in itertools.product(*map(range, shape[:-2]), *starts):
        inside = slice(row, row + sizes[0]), slice(col, col + sizes[1])
        yield (*batch, row // sizes[0], col // sizes[1]), (*batch, *inside)


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_each_block_has_its_own_scale(format, block, axis):
    x, (share, bits) = uneven(2, 13, 37), ELEMENTS[format]
    q = ef.quantize(x, format, block, axis=axis)
    assert (q.shape, q.dtype, q.format, q.block, q.axis) == (x.shape, FP32, format, block, axis)
    assert q.codes.nbytes == x.numel() // x.shape[axis] * -(-x.shape[axis] * bits // 8)
    errors, count = (q.dequantize() - x).abs(), 0
    for place, inside in blocks_of(x.shape, block):
        assert errors[inside].max() <= share * 1.001 * x[inside].abs().max()
        alone = ef.quantize(x[inside].reshape(1, -1), format)
        assert q.scale[place] == alone.scale
        count += 1
    assert q.scale.numel() == count


def test_the_value_follows_from_the_parts():
    x = uneven(5, 48)
    q = ef.quantize(x, "e4m3", (2, 16), scale_dtype=torch.float16, global_scale=0.25).T
    scale = q.scale.float().repeat_interleave(16, 0).repeat_interleave(2, 1)[:, :5]
    assert (q.block, q.scale.dtype) == ((16, 2), torch.float16)
    assert torch.equal(q.dequantize(), q.codes.float() * scale * q.global_scale)
    torch.testing.assert_close(q.dequantize(), x.T, rtol=0, atol=x.abs().max() / 27)


@pytest.mark.parametrize(
    ("scale_dtype", "expected"),
    [
        (torch.float8_e8m0fnu, [2**-127, 2**-127, 1, 2, 2**127]),
        (torch.float8_e4m3fn, [0, 0, 1, 1, 448]),
    ],
)
def test_given_scales_are_rounded_to_the_type_that_is_asked_for(scale_dtype, expected):
    scale = torch.tensor([0, 2**-127, 1, 1.01, torch.inf])[:, None]
    q = ef.quantize(torch.ones(5, 4), "e2m1", scale=scale, scale_dtype=scale_dtype)
    assert (q.scale.dtype, q.scale.float().flatten().tolist()) == (scale_dtype, expected)


def test_a_scale_that_was_computed_takes_no_gradient():
    x = uneven(3, 8).requires_grad_()
    ef.quantize(x, "e4m3", scale=x.abs().amax() / 448).dequantize().sum().backward()
    assert torch.equal(x.grad, torch.ones(3, 8))


def test_a_zero_point_spends_every_code_on_the_range():
    x = torch.tensor([[-2.0, 0.0, 5.5, 1.0], [3.0, 7.5, 0.5, 1.0], [-7.5, -1.0, -2.0, -3.0]])
    q = ef.quantize(x, "uint4", (1, -1))
    assert (q.scale.tolist(), q.zero.tolist()) == ([[0.5]] * 3, [[4], [0], [15]])
    assert torch.equal(q.dequantize(), x)


def relative_error(q, x):
    return (q.dequantize(FP32).double() - x).norm() / x.double().norm()


@pytest.mark.parametrize("deviation", [1e-37, 1e-20, 0.002, 3000, 1e20, 5e37])
@pytest.mark.parametrize("format", ["nvfp4", *ELEMENTS])
def test_e4m3_scales_are_as_good_at_any_magnitude(format, deviation):
    x = torch.randn(64, 256)
    errors = [
        relative_error(ef.quantize(values, format, 16, scale_dtype=torch.float8_e4m3fn), values)
        for values in (x, x * deviation)
    ]
    # Values this near fp32's subnormals reach the smallest global scale, and cannot fill 8 bits.
    assert errors[1] < (0.1 if deviation == 1e-37 else 1.001 * errors[0])
    assert errors[0] < 0.1


def test_nvfp4_holds_the_largest_float():
    x = torch.full((1, 16), torch.finfo(FP32).max)
    torch.testing.assert_close(ef.quantize(x, "nvfp4").dequantize(), x, rtol=2**-23, atol=0)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_the_global_scale_ignores_what_is_not_finite(fault):
    x = torch.randn(3, 64) * 0.002
    x[1, 5], x[1, 6] = 0, 1
    expected = ef.quantize(x, "nvfp4")
    x[1, 5] = fault
    actual = ef.quantize(x, "nvfp4")
    assert actual.global_scale == expected.global_scale
    differs = actual.dequantize() != expected.dequantize()
    differs[1, :16] = False
    assert not differs.any()


def test_when_there_is_a_global_scale():
    for x in (torch.zeros(3, 32), torch.ones(0, 32), torch.full((1, 16), torch.nan)):
        assert ef.quantize(x, "nvfp4").global_scale == 1
    x = uneven(3, 32)
    assert ef.quantize(x, "nvfp4", scale=torch.ones(3, 2)).global_scale is None
    plain, by_one = (ef.quantize(x, "nvfp4", global_scale=one) for one in (1.0, torch.ones(())))
    assert (plain.global_scale, by_one.global_scale) == (None, 1)
    assert torch.equal(plain.dequantize(), by_one.dequantize())


def test_a_subnormal_fp16_scale_does_not_clip():
    x = torch.tensor([[190 * 2.0**-24]], dtype=torch.float16)
    assert torch.equal(ef.quantize(x, "int8", scale_dtype=torch.float16).dequantize(), x)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_nan_and_empty_tensors(format):
    block = 32 if format in ELEMENTS else None
    x = torch.ones(3, 64)
    x[0], x[1, 5] = 0, torch.nan
    values = ef.quantize(x, format, block).dequantize()
    assert not values[0].any()
    assert values[1, :16].isnan().all()
    assert not values[1:, 32:].isnan().any()
    for shape, scale_block in itertools.product([(0, 64), (3, 0), (0, 2, 5)], (None, block)):
        assert ef.quantize(torch.ones(shape), format, scale_block).dequantize().shape == shape


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, FP32])
def test_small_weights_keep_their_precision_under_any_scale(scale_dtype):
    x = torch.randn(4, 64) * 1e-3
    values = ef.quantize(x, "int8", (1, -1), scale_dtype=scale_dtype).dequantize()
    assert ((values - x).abs() <= x.abs().amax(1, True) / 200).all()


def test_a_power_of_two_in_fp32():
    x = torch.tensor([[448.0, 1.0], [449.0, 1.0], [3.0, 1.0]])
    q = ef.quantize(x, "e4m3", (1, -1), scale_rounding="rceil")
    assert (q.scale.dtype, q.scale.flatten().tolist()) == (FP32, [1, 2, 2**-7])


@pytest.mark.parametrize("axis", [-1, -2])
def test_given_scales_are_used_and_copied(axis):
    x, scale = torch.tensor([[1.0, 2.0, 900.0], [1.0, 2.0, 3.0]]), torch.tensor([[2.0], [0.5]])
    q = ef.quantize(x, "e4m3", scale=scale, axis=axis)
    scale.zero_()
    assert q.block == (1, -1)
    assert q.codes.float().tolist() == [[0.5, 1, 448], [2, 4, 6]]
    assert q.dequantize().tolist() == [[1, 2, 896], [1, 2, 3]]


@pytest.mark.parametrize("format", FORMATS)
def test_from_its_own_parts(format):
    named = format not in ELEMENTS
    q = ef.quantize(uneven(2, 5, 71), format, None if named else 16, swizzle=named, global_scale=2)
    names = {name: getattr(q, name) for name in ("scale", "zero", "global_scale")}
    rebuilt = ef.QTensor.from_parts(
        q.codes, format, q.block, **names, columns=71, swizzle=named, dtype=FP32
    )
    assert_same_quantized(rebuilt, q)
    assert rebuilt.codes.data_ptr() == q.codes.data_ptr()
    assert torch.equal(rebuilt.dequantize(), q.dequantize())


def permuted():
    codes, perm = torch.arange(24, dtype=torch.int8).view(2, 3, 4), [[2, 0, 3, 1], [0, 1, 3, 2]]
    scale = torch.tensor([1.0, 2.0]).expand(2, 3, 2)
    return ef.QTensor.from_parts(codes, "int8", 2, scale=scale, zero=1, perm=torch.tensor(perm))


def test_a_permutation_places_the_stored_columns():
    assert permuted().dequantize()[:, 0].tolist() == [[0, 4, -1, 2], [11, 12, 28, 26]]


SAMPLES = {
    "uint4": lambda: ef.quantize(uneven(2, 5, 40, dtype=torch.bfloat16), "uint4", 16),
    "per_tensor": lambda: ef.quantize(uneven(2, 5, 40), "e4m3"),
    "swizzled": lambda: ef.quantize(uneven(2, 40, 5), "mxfp6", axis=-2, swizzle=True),
    "nvfp4": lambda: ef.quantize(uneven(2, 5, 40), "nvfp4", global_scale=0.5),
    "permuted": permuted,
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_and_copies(name, mode):
    q = SAMPLES[name]()
    with mode():
        for view in (lambda t: t.mT, lambda t: t[1].T, lambda t: t.mT[-1], torch.clone):
            assert type(view(q)) is ef.QTensor
            assert torch.equal(view(q).dequantize(), view(q.dequantize()))
        assert q.mT.codes.data_ptr() == q.codes.data_ptr() != q.clone().codes.data_ptr()
        assert_same_quantized(copy.deepcopy(q), q)
        assert_same_quantized(torch.empty_like(q).copy_(q), q)


def test_other_operations_read_the_value():
    q, x = ef.quantize(uneven(5, 40, dtype=torch.bfloat16), "int4", 8), torch.randn(3, 40)
    assert torch.equal(x @ q.T.float(), x @ q.dequantize(FP32).T)
    assert torch.equal(q + 1, q.dequantize() + 1)
    assert torch.equal(q.double(), q.dequantize(torch.float64))
    assert torch.equal(torch.empty(5, 40).copy_(q), q.dequantize(FP32))


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("shape", [(32,), (32, 32), (2, 32, 32), (3, 1, 32, 32)], ids=str)
def test_the_matmul_operator_takes_any_batch_axes(batch, shape):
    q, x = ef.quantize(torch.randn(*batch, 32, 32), "e4m3", (1, -1)), torch.randn(shape)
    assert torch.equal(q @ x, q.dequantize() @ x)
    assert torch.equal(x @ q, x @ q.dequantize())


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("trains", [False, True])
def test_linear_and_matmul_take_inputs_that_are_not_contiguous(trains, backend):
    q, batch = (ef.quantize(torch.randn(*sizes, 24, 32), "e4m3", (1, -1)) for sizes in [(), (3,)])

    def layers(x, weight, weights):
        linears = (F.linear(view, weight) for view in (x[:, -2:], x.transpose(0, 1)))
        return [*linears, torch.matmul(weight, x.mT), torch.matmul(x, weights.mT)]

    x = torch.randn(3, 5, 32, requires_grad=trains)
    function = torch.compile(layers, backend=backend) if backend else layers
    results, expected = function(x, q, batch), layers(x, q.dequantize(), batch.dequantize())
    torch.testing.assert_close(results, expected)
    if trains:
        ours, theirs = (sum(y.square().sum() for y in ys) for ys in (results, expected))
        torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


def test_writes_and_other_views_raise_and_change_nothing():
    q = SAMPLES["uint4"]()
    before = q.dequantize()
    for change in (
        q.zero_,
        lambda: q.mul_(2),
        lambda: torch.add(before, 1, out=q),
        lambda: torch._foreach_add_([q], 1),
        lambda: q.view(-1),
        lambda: q[0, :, 1:],
        lambda: q[0, 0],
    ):
        with pytest.raises(NotImplementedError, match="dequantize"):
            change()
    assert torch.equal(q.dequantize(), before)


class Layer(torch.nn.Module):
    def __init__(self, weight, as_parameter):
        super().__init__()
        if as_parameter:
            self.weight = torch.nn.Parameter(weight, requires_grad=False)
        else:
            self.register_buffer("weight", weight)

    def forward(self, x):
        return x @ self.weight.T.dequantize()


@pytest.mark.parametrize("as_parameter", [False, True])
def test_in_a_module(as_parameter):
    weight, x = ef.quantize(uneven(5, 40), "uint4", 16), torch.randn(3, 40)
    layer = Layer(weight.clone(), as_parameter)
    empty = Layer(ef.quantize(torch.empty(5, 40, device="meta"), "uint4", 16), as_parameter)
    empty.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert torch.equal(empty(x), layer(x))
    assert_same_quantized(layer.half().weight, weight.half())
    assert torch.equal(layer.float().weight.dequantize(), weight.dequantize())
    other = Layer(ef.quantize(uneven(5, 40), "uint4", 8), as_parameter)
    with pytest.raises(RuntimeError, match="quantized alike"):
        layer.load_state_dict(other.state_dict())
    assert_same_quantized(layer.weight, weight)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_write_through_data_changes_what_runs(backend):
    layer, x = Layer(ef.quantize(uneven(5, 32), "uint4", 16), True), torch.randn(3, 32).bfloat16()
    parameter = layer.weight

    def run(x):
        return ef.matmul(x, layer.weight.T, out_dtype=FP32)

    torch._dynamo.reset()
    run = torch.compile(run, backend=backend, fullgraph=True) if backend else run
    run(x)
    for write, source in [
        (lambda q: parameter.data.copy_(q), ef.quantize(uneven(5, 32), "uint4", 16)),
        (lambda q: setattr(parameter, "data", q), ef.quantize(uneven(5, 32), "uint4", 16)),
        (lambda q: setattr(parameter, "data", q), ef.quantize(uneven(7, 32).half(), "nvfp4")),
    ]:
        write(source)
        assert isinstance(layer.weight, torch.nn.Parameter)
        assert_same_quantized(layer.weight, source)
        assert torch.equal(run(x), ef.matmul(x, source.T, out_dtype=FP32))


def test_nbytes_counts_the_parts():
    q = ef.quantize(uneven(6, 64), "uint4", 16, scale_dtype=torch.float16)
    assert (q.nbytes, q.T[:, :3].nbytes) == (6 * (32 + 4 * 2 + 4), 3 * (32 + 4 * 2 + 4))


def test_padding_and_new_tensors_are_plain():
    q = ef.quantize(uneven(6, 64), "uint4", 16)
    assert type(q.new_zeros(3, 64)) is type(F.pad(q, (0, 0, 0, 2))) is torch.Tensor


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_gradient_goes_straight_through(axis):
    x, weights = uneven(5, 40).requires_grad_(), torch.randn(40, 5)
    for read in (ef.QTensor.dequantize, lambda q: q):
        y = read(ef.quantize(x, "int4", scale=0.1, axis=axis).T) * weights
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], weights.T)


@pytest.mark.parametrize("format", ["e4m3", "uint4", "mxfp6", "nvfp4"])
@pytest.mark.parametrize("trains", [False, True])
def test_compiled(format, trains):
    def step(x, weight):
        q = ef.quantize(x, format, 16 if format in ELEMENTS else None)
        return q.dequantize() @ weight.T.dequantize(), q.detach()

    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    weight = ef.quantize(uneven(6, 40), "mxfp4")
    for rows in (5, 9, 12):
        x = uneven(rows, 40).requires_grad_(trains)
        (actual, ours), (expected, theirs) = compiled(x, weight), step(x, weight)
        assert torch.equal(actual, expected)
        assert_same_quantized(ours, theirs)
        if trains:
            assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))


@pytest.mark.parametrize(("format", "block"), [("mxfp4", None), ("e3m2", (8, 16))])
def test_partial_blocks_under_inductor(format, block):
    def rounded(x):
        return ef.quantize(x, format, block).dequantize()

    torch._dynamo.reset()
    x = uneven(70, 37)
    assert torch.equal(torch.compile(rounded, fullgraph=True)(x), rounded(x))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_gives_the_same_bits(format):
    x, block = uneven(2, 13, 70, dtype=torch.bfloat16), (2, 16) if format in ELEMENTS else None
    ours, theirs = (ef.quantize(tensor, format, block) for tensor in (x.cuda(), x))
    assert_same_quantized(ours, theirs)
    assert torch.equal(ours.dequantize().cpu(), theirs.dequantize())
    assert torch.equal(theirs.cuda().dequantize(), ours.dequantize())


X, BYTES = torch.ones(4, 64), torch.zeros(4, 32, dtype=torch.uint8)
PARTS = ef.QTensor.from_parts


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ef.quantize(X, "fp4"), ValueError, "one of e4m3"),
        (lambda: ef.quantize(X.numpy(), "int4"), TypeError, "ndarray"),
        (lambda: ef.quantize(X.int(), "int4"), TypeError, "int32"),
        (lambda: ef.quantize(X[0], "int4"), ValueError, "two dimensions"),
        (lambda: ef.quantize(X[None], "int4", axis=0), ValueError, "last two"),
        (lambda: ef.quantize(X, "int4", (1, 0)), ValueError, "positive or -1"),
        (lambda: ef.quantize(X, "mxfp4", 16), ValueError, "format='e2m1'"),
        (lambda: ef.quantize(X, "mxfp4", scale_rounding="nearest"), ValueError, "one of floor"),
        (lambda: ef.quantize(X, "int4", scale_dtype=torch.int8), TypeError, "cannot be"),
        (lambda: ef.quantize(X, "int4", 16, swizzle=True), ValueError, "one-byte"),
        (lambda: ef.quantize(X, "int4", 16, scale=X[:, :3]), ValueError, r"needs \(4, 4\)"),
        (
            lambda: ef.quantize(X, "int4", scale=1, scale_rounding="ceil"),
            ValueError,
            "not computed",
        ),
        (lambda: ef.quantize(X, "int4", scale=X.to("meta")), ValueError, "Move it"),
        (lambda: ef.quantize(X, "nvfp4", global_scale=X), ValueError, "one float"),
        (lambda: PARTS(BYTES, "int4", scale=X.clone().requires_grad_()), RuntimeError, "Detach"),
        (lambda: PARTS(BYTES.int(), "int4"), ValueError, "needs torch.uint8"),
        (lambda: PARTS(BYTES, "int8"), ValueError, "needs torch.int8"),
        (lambda: PARTS(BYTES, "int4", columns=62), ValueError, "cannot be 62 columns"),
        (lambda: PARTS(BYTES, "e2m1", zero=1), ValueError, "no zero point"),
        (lambda: PARTS(BYTES, "uint4", 32, scale=X[:, :2], zero=X), ValueError, "not packed"),
        (lambda: PARTS(BYTES, "int4", perm=torch.zeros(64).long()), ValueError, "0 to 63 once"),
        (lambda: PARTS(BYTES, "int4").copy_(X), TypeError, "ef.quantize"),
        (lambda: setattr(PARTS(BYTES, "int4"), "data", X), TypeError, "ef.quantize"),
        (lambda: ef.matmul(X, X.T, torch.add, ef.quantize(X, "int4")), TypeError, "dequantize"),
    ],
)
def test_errors(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_sharing_memory_shares_the_parts():
    weight = torch.randn(8, 64).bfloat16()
    quantized, blocked = ef.quantize(weight, "int4", 32), ef.block_k(weight)
    assert quantized.share_memory_().codes.is_shared()
    assert quantized.scale.is_shared()
    assert blocked.share_memory_().blocks.is_shared()


@pytest.mark.parametrize("as_parameter", [False, True])
def test_a_missing_global_scale_loads_as_one(as_parameter):
    saved = Layer(ef.quantize(torch.randn(5, 32), "nvfp4", global_scale=1.0), as_parameter)
    layer = Layer(ef.quantize(torch.randn(5, 32), "nvfp4"), as_parameter)
    with pytest.raises(RuntimeError, match="nowhere to keep one"):
        saved.load_state_dict(layer.state_dict())
    layer.load_state_dict(saved.state_dict())
    assert layer.weight.global_scale == 1
    assert torch.equal(layer.weight.dequantize(), saved.weight.dequantize())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("global_scale", [None, 1.0])
def test_a_copy_into_a_slice_keeps_the_batch_global_scale(mode, global_scale):
    with mode():
        q, x = ef.quantize(torch.randn(2, 5, 32), "nvfp4"), torch.randn(5, 32)
        before, other = q.dequantize(), ef.quantize(x, "nvfp4", global_scale=global_scale)
        for view in (q[0], q[0].detach(), q[0].T.T):
            with pytest.raises(ValueError, match="shares its global scale"):
                view.copy_(other)
        assert torch.equal(q.dequantize(), before)
        assert torch.equal(q[0].clone().copy_(other).dequantize(), other.dequantize())
        alike = ef.quantize(x, "nvfp4", global_scale=q.global_scale)
        q[0].copy_(alike)
        assert torch.equal(q.dequantize(), torch.stack([alike.dequantize(), before[1]]))
