"""Slices of a `QTensor`, `torch.cat` and `torch.stack`, and the global scales that they lead to."""

import pickle

import pytest
import torch
from cases.low_precision import BF16, E4M3, F16, F32, operand
from helpers import assert_same_quantized

import epifuse as ef


def with_perm(x):
    q, perm = ef.quantize(x, "uint4", 16), torch.rand(*x.shape[:-2], x.shape[-1]).argsort()
    return ef.QTensor.from_parts(q.codes, "uint4", 16, scale=q.scale, zero=q.zero, perm=perm)


RECIPES = {
    "uint4": lambda x: ef.quantize(x, "uint4", 16),
    "fp6": lambda x: ef.quantize(x, "mxfp6"),
    "nvfp4": lambda x: ef.quantize(x, "nvfp4"),
    "blocks": lambda x: ef.quantize(x, "e4m3", (16, 32)),
    "per_row": lambda x: ef.quantize(x, "int8", (1, -1)),
    "per_column": lambda x: ef.quantize(x, "nf4", (-1, 1)),
    "per_tensor": lambda x: ef.quantize(x, "uint4"),
    "sparse": lambda x: ef.sparsify(ef.quantize(x, "e4m3", 32), prune=True),
    "swizzled": lambda x: ef.quantize(x, "nvfp4", swizzle=True),
    "perm": with_perm,
}


def sample(name, *shape):
    return RECIPES[name](torch.randn(shape) * torch.rand(()).add(0.1))


def assert_holds(q, values):
    assert type(q) is ef.QTensor
    assert q.dtype == values.dtype
    assert torch.equal(q.dequantize(), values)
    # Loading checks that the parts agree with each other.
    assert torch.equal(pickle.loads(pickle.dumps(q)).dequantize(), values)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_slices_are_views(name, mode):
    q = sample(name, 3, 260, 100)
    cuts = [lambda t: t[1:], lambda t: t[::2], lambda t: t[:, 128:], lambda t: t[None, 1, :128]]
    cuts += [lambda t: t.mT[..., 128:256], lambda t: t.split(128, 1)[2], lambda t: t.unbind()[2]]
    cuts += [lambda t: t[2:].squeeze(0), lambda t: t[2:].squeeze()]
    if name not in ("swizzled", "perm"):
        cuts += [lambda t: t[..., 32:], lambda t: t.narrow(-1, 32, 64), lambda t: t.mT[:, :32]]
        cuts += [lambda t: t[..., :64].chunk(2, -1)[1], lambda t: t.split([96, 4], 2)[1]]
    if name not in ("swizzled", "blocks"):
        cuts += [lambda t: t[:, 1::2], lambda t: t[:, -3:], lambda t: t[:, 5:5]]
    with mode():
        for cut in cuts:
            assert_holds(cut(q), cut(q.dequantize()))
            for part in ("codes", "scale"):
                ours, theirs = (getattr(t, part).untyped_storage() for t in (cut(q), q))
                assert ours.data_ptr() == theirs.data_ptr()


@pytest.mark.parametrize(
    ("name", "cut", "words"),
    [
        ("uint4", lambda q: q[:, 8:], "8:64 of axis 1.*multiples of 16"),
        ("uint4", lambda q: q.T[:24], "multiples of 16"),
        ("per_column", lambda q: q[:, 1:], "multiples of 2"),
        ("per_row", lambda q: q[:, ::2], "no step"),
        ("blocks", lambda q: q.chunk(2), "multiples of 16"),
        ("blocks", lambda q: q[::2], "no step"),
        ("swizzled", lambda q: q[:32], "multiples of 128"),
        ("swizzled", lambda q: q[:, :32], "swizzling"),
        ("perm", lambda q: q[:, :32], "`perm`"),
        ("uint4", lambda q: q[:, None], "a new axis"),
    ],
)
def test_a_slice_off_a_boundary_is_refused(name, cut, words):
    with pytest.raises(NotImplementedError, match=f"{words}.*dequantize"):
        cut(sample(name, 48, 64))


def test_a_copy_into_a_slice_changes_only_that_slice():
    q, other = sample("uint4", 8, 64), sample("uint4", 4, 32)
    expected = q.dequantize()
    expected[4:, 16:48] = other.dequantize()
    q[4:, 16:48] = other
    assert_holds(q, expected)


@pytest.mark.parametrize(
    ("name", "cut", "part"),
    [
        ("per_tensor", lambda q: q[0], "scale"),
        ("per_row", lambda q: q[..., :32], "scale"),
        ("nvfp4", lambda q: q[:, :4][0].detach(), "global scale"),
        ("perm", lambda q: q[:, 4:], "perm"),
    ],
)
def test_a_copy_cannot_change_what_a_slice_shares(name, cut, part):
    q = sample(name, 2, 8, 64)
    before = q.dequantize()
    with pytest.raises(ValueError, match=f"shares its {part}"):
        cut(q).copy_(cut(sample(name, 2, 8, 64)))
    assert_holds(cut(q).copy_(cut(q).clone()), cut(before))
    assert_holds(q, before)


@pytest.mark.parametrize("name", RECIPES)
def test_joining_keeps_every_bit(name):
    qs = [sample(name, 2, 32, 64) for _ in range(3)]
    joins = [torch.stack, torch.cat, lambda ts: torch.stack([t.mT for t in ts], 1)]
    if name != "perm":
        joins += [lambda ts: torch.cat([t.mT for t in ts], -1)]
        joins += [lambda ts: torch.stack([torch.cat(ts[:2], 1), torch.cat([ts[2]] * 2, 1)])]
    if name in ("uint4", "fp6", "blocks", "per_column", "sparse", "perm"):
        joins += [lambda ts: torch.cat(ts, -1)]
    for join in joins:
        assert_holds(join(qs), join([q.dequantize() for q in qs]))


@pytest.mark.parametrize("name", RECIPES)
def test_joining_undoes_slicing(name):
    q = sample(name, 2, 160, 72)
    for dim, size in [(0, 1), (1, 128), (2, 32)][: 2 if name in ("swizzled", "perm") else 3]:
        whole = torch.cat([piece.clone() for piece in q.split(size, dim)], dim)
        assert_same_quantized(whole, q)


@pytest.mark.parametrize(
    ("tensors", "dim", "words"),
    [
        (lambda: [sample("uint4", 4, 64), torch.ones(4, 64)], 0, "not all of them are quantized"),
        (lambda: [sample("uint4", 4, 64), sample("fp6", 4, 64)], 0, "formats differ"),
        (lambda: [sample("uint4", 4, 64), sample("uint4", 4, 32)], 0, "other axes differ"),
        (lambda: [sample("uint4", 4, 4), sample("uint4", 4, 4).T], 0, "packed axes differ"),
        (lambda: [ef.quantize(torch.ones(4, 64), "int4", n) for n in (16, 32)], 0, "blocks differ"),
        (lambda: [sample("uint4", 4, 24)] * 2, 1, "multiple of 16"),
        (lambda: [sample("blocks", 8, 32)] * 2, 0, "multiple of 16"),
        (lambda: [sample("per_row", 4, 64) for _ in range(2)], 1, "scales span that whole axis"),
        (lambda: [sample("nvfp4", 4, 64) for _ in range(2)], 1, "global scales may differ"),
        (lambda: [sample("perm", 4, 64) for _ in range(2)], 0, "`perm`s may differ"),
    ],
)
def test_what_cannot_stay_quantized_is_not_joined(tensors, dim, words):
    with pytest.raises(ValueError, match=f"{words}.*dequantize"):
        torch.cat(tensors(), dim)


def test_only_a_batch_axis_can_be_stacked():
    with pytest.raises(ValueError, match=r"batch axis.*dequantize"):
        torch.stack([sample("uint4", 4, 64)] * 2, -1)


def test_slices_and_joins_compile_and_pass_gradients():
    def halves_swapped(x, other):
        first, second = ef.quantize(x, "nvfp4").chunk(2)
        return torch.cat([second, other[:3], first]).dequantize()

    x, other = torch.randn(8, 32, requires_grad=True), sample("nvfp4", 5, 32)
    compiled = torch.compile(halves_swapped, fullgraph=True, backend="aot_eager")
    cotangent = torch.randn(11, 32)
    for function in (halves_swapped, compiled):
        y = function(x, other)
        assert torch.equal(y[4:7], other.dequantize()[:3])
        assert torch.equal(y[:4], ef.quantize(x, "nvfp4").dequantize()[4:])
        (gradient,) = torch.autograd.grad(y, x, cotangent)
        assert torch.equal(gradient, torch.cat([cotangent[7:], cotangent[:4]]))


def with_global_scales(q, rows):
    """Return `q` with a power of two as the global scale of each matrix, or of each of its rows."""
    scales = torch.randint(-2, 2, (*q.shape[:-2], rows, 1), device=q.device).float().exp2()
    return ef.QTensor.from_parts(
        q.codes, q.format, q.block, scale=q.scale, global_scale=scales, dtype=q.dtype
    )


@pytest.mark.parametrize("rows", [1, 300])
def test_global_scales_multiply_their_matrices_or_rows(rows):
    plain = ef.quantize(torch.randn(2, 300, 1024), "nvfp4", global_scale=1.0)  # several pieces
    q = with_global_scales(plain, rows)
    assert (q.global_scale.shape, q.mT.global_scale.shape) == ((2, rows, 1), (2, 1, rows))
    expected = plain.dequantize() * q.global_scale
    assert_holds(q.mT, expected.mT)
    assert_holds(q[1, 7:9], expected[1, 7:9])
    assert_same_quantized(ef.quantize(q, "int8", 32), ef.quantize(expected, "int8", 32))


def test_a_copy_needs_room_for_the_global_scales():
    whole = sample("nvfp4", 2, 4, 32)
    by_matrix, by_row = with_global_scales(whole, 1), with_global_scales(whole, 4)
    by_matrix.global_scale.copy_(torch.tensor([1.0, 2.0]).view(2, 1, 1))
    for source, target in [(by_row, by_matrix), (by_row, whole), (by_matrix, whole)]:
        before = target.dequantize()
        with pytest.raises(ValueError, match="has room only"):
            target.copy_(source)
        assert_holds(target, before)
    assert_holds(by_row.copy_(by_matrix), by_matrix.dequantize())
    assert_holds(by_matrix.clone().copy_(whole).copy_(by_row), by_matrix.dequantize())
    expert = sample("nvfp4", 4, 32)
    by_matrix[0] = expert
    assert_holds(by_matrix, torch.stack([expert.dequantize(), by_row[1].dequantize()]))


def test_global_scales_of_other_shapes_are_refused():
    q = sample("nvfp4", 2, 4, 32)
    with pytest.raises(ValueError, match=r"\(2, 1, 1\) or \(2, 4, 1\)"):
        ef.QTensor.from_parts(q.codes, "nvfp4", scale=q.scale, global_scale=torch.ones(2))


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 4, 1)], ids=str)
def test_compressed_tensors_experts_keep_their_global_scales(shape):
    q = ef.quantize(torch.randn(3, 4, 32), "nvfp4", global_scale=1.0)
    divisors = torch.arange(torch.Size(shape).numel()).exp2().view(shape)
    imported = ef.QTensor.from_compressed_tensors(
        weight_packed=q.codes, weight_scale=q.scale, weight_global_scale=divisors, dtype=F32
    )
    assert_holds(imported, q.dequantize() / divisors.view(3, -1, 1))


def assert_exact(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0)


def wide(tensor):
    return tensor.double()


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(
    ("other", "kind"), [(BF16, "nvfp4"), (F16, ("e4m3", 32)), (E4M3, ("e4m3", 128))], ids=str
)
def test_matmul_applies_global_scales(target, other, kind, by_row):
    q = with_global_scales(operand(target, (2, 128, 256), kind), 128 if by_row else 1)
    x = operand(target, (2, 9, 256), other)
    assert_exact(target.matmul(x, q.mT, out_dtype=F32), wide(x) @ wide(q).mT)
    assert_exact(target.matmul(q, x.mT, out_dtype=F32), wide(q) @ wide(x).mT)
    if kind != "nvfp4":  # the stored rows are now K
        assert_exact(target.matmul(x[..., :128], q, out_dtype=F32), wide(x)[..., :128] @ wide(q))


@pytest.mark.parametrize("rows", [1, 64])
def test_grouped_matmul_applies_global_scales(target, rows):
    q = with_global_scales(operand(target, (3, 64, 256), "nvfp4"), rows)
    x = operand(target, (20, 256), BF16).requires_grad_()
    offsets = torch.tensor([5, 5, 20], dtype=torch.int32, device=target.device)
    y = ef.grouped_matmul(x, q.mT, offsets, out_dtype=F32, config=target.config())
    assert_exact(y, torch.cat([wide(x[:5]) @ wide(q[0]).T, wide(x[5:]) @ wide(q[2]).T]))
    (gradient,) = torch.autograd.grad(y[:, 7].sum(), x)
    assert_exact(gradient, wide(q)[[0] * 5 + [2] * 15, 7])


@pytest.mark.parametrize("rows", [1, 128])
def test_global_scales_cost_no_kernel(cpu, rows):
    q = with_global_scales(operand(cpu, (2, 128, 256), "nvfp4"), rows)
    x, config = operand(cpu, (2, 9, 256), BF16), ef.Config(arch="sm_90")
    assert len(ef.explain(ef.matmul, x, q.mT, config=config).kernels) == 1


@pytest.mark.parametrize("kind", [("int4", 32), "nvfp4", ("e4m3", (1, -1))], ids=str)
def test_matmul_takes_slices(target, kind):
    q = operand(target, (160, 320), kind)[3::2, 32:288]
    x = operand(target, (9, 256), BF16)
    assert_exact(target.matmul(x, q.T, out_dtype=F32), wide(x) @ wide(q).T)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("turn", [lambda t: t, lambda t: t.mT], ids=["along N", "along K"])
def test_a_view_cuts_rows_into_a_batch(name, turn):
    q = turn(sample(name, 96, 96))
    if name in ("swizzled", "perm"):
        with pytest.raises(NotImplementedError, match="a view in the shape"):
            q.view(3, 32, 96)
        return
    for sizes in (-1, 32, 96), (1, 96, 96):
        assert_holds(q.view(sizes), q.dequantize().reshape(sizes))
        assert_holds(q.view(sizes)[-1], q.dequantize().reshape(sizes)[-1])
        assert q.view(sizes).codes.data_ptr() == q.codes.data_ptr()
    if name == "blocks":
        with pytest.raises(NotImplementedError, match="multiples of"):
            q.view(12, 8, 96)
