"""Bad input gets a clear error before any launch, and the next call works."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import epifuse as ef


def branches_on_data(acc):
    return acc if acc > 0 else -acc


def writes_through_a_view(acc):
    acc[:, :1].expand_as(acc).add_(1)
    return acc


def changes_what_it_captured(acc):
    scale = torch.ones(88)
    product = acc * scale
    scale *= 2
    return product + scale


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda acc: acc.cumsum(-1), r"`cumsum`.*\n.*test_errors.py.*\n.*acc.cumsum\(-1\)"),
        (lambda acc: F.relu(acc + 1).sort(-1)[0], r"`sort`.*\n.*test_errors.py"),
        (lambda acc: acc @ torch.ones(88, 88), "`matmul`"),
        (lambda acc: acc[:, :70] + acc[:, :70].T, "pairs one row"),
        (lambda acc: acc[1:], r"`getitem`: it slices rows.*\n.*\n.*acc\[1:\]"),
        (lambda acc: torch.cat([acc, acc]), "`cat`: it joins rows"),
        (lambda acc: acc.topk(2, 0), "ranks rows"),
        (lambda acc: acc.topk(40), "limit is 32"),
        (lambda acc: acc[:, torch.arange(88)], "limit is 32"),
        (lambda acc: acc[torch.arange(3)], "picks rows"),
        (lambda acc: torch.cat([acc] * 300, 1), "separate pieces"),
        (lambda acc: acc.flip(0), "`flip`"),
        (lambda acc: acc.reshape(88, 70), r"\(70, 88\) into \(88, 70\)"),
        (lambda acc: acc[acc > 0], "`getitem`"),
        (lambda acc: acc.double(), "float64"),
        (lambda acc: acc.view(torch.int16), "`view`"),
        (lambda acc: acc * acc.item(), "`item`"),
        (lambda acc: np.tanh(np.asarray(acc)), r"`array\(\)`"),
        (lambda acc: acc.to("meta"), "a move to meta"),
        (lambda acc: acc * 1j, "type complex"),
        (lambda acc: acc.cumsum(0).shape, "`cumsum`"),
        (lambda acc: acc.median(-1).values + 1, "`median`"),
        (lambda acc: torch.cummax(acc, -1).values + 1, "`cummax`"),
        (lambda acc: acc.kthvalue(2).values, "`kthvalue`"),
        (lambda acc: acc.mode(-1).indices, "`mode`"),
        (lambda acc: torch.ones(70, 88).add_(acc), "must be pure"),
        (lambda acc: None, "returned None"),
        (lambda acc: (), r"returned \(\)"),
        (lambda acc: (acc,) * 9, "limits are 2000 and 8"),
        (lambda acc: sum((torch.ones(88) for _ in range(17)), acc), "limit is 16"),
        (branches_on_data, r"`bool\(\)`.*torch.where.*\n.*\n.*if acc > 0"),
        (writes_through_a_view, "expanded"),
        (changes_what_it_captured, "changed in place after"),
    ],
)
def test_what_cannot_be_compiled(cpu, epilogue, message):
    with pytest.raises(ef.UnsupportedEpilogue, match=message):
        ef.matmul(*cpu.operands(), epilogue)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc: F.interpolate(acc[:, None], scale_factor=2.0),
        lambda acc: F.interpolate(acc[:, None], scale_factor=0.25, mode="linear"),
        lambda acc: F.interpolate(acc[None, None], scale_factor=2.0, mode="bilinear"),
        lambda acc: acc.normal_(),
        lambda acc: torch.complex(acc, acc).real,
        lambda acc: torch.polar(acc, acc).real,
        lambda acc: acc.tensor_split(torch.tensor([8, 40]), 1),
        lambda acc: acc.sum().argmax(0),
        lambda acc: acc.sum().index_select(0, torch.tensor([0])),
        lambda acc: torch.cat([acc.new_empty(0), acc], 1),
        lambda acc: torch.zeros_like(acc, dtype=torch.float64),
        lambda acc: acc.normal_().shape,
    ],
)
def test_valid_pytorch_that_cannot_be_fused(cpu, epilogue):
    a, b = cpu.operands()
    epilogue(a.float() @ b.float())
    with pytest.raises(ef.UnsupportedEpilogue, match=r"Cannot fuse.*\n.*test_errors.py"):
        ef.matmul(a, b, epilogue)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc: acc.sum(2),
        lambda acc: acc.view(70, 89),
        lambda acc: acc & acc,
        lambda acc: (acc > 0) - (acc > 1),
        lambda acc: acc.int().add_(0.5),
        lambda acc: acc.int().mean(),
        lambda acc: acc.topk(89),
        lambda acc: acc + acc[:, :5],
        lambda acc: acc.clamp(),
        lambda acc: acc.relu(1),
        lambda acc: F.gelu(acc, approximate="fast"),
        lambda acc: F.layer_norm(acc, [87]),
        lambda acc: F.interpolate(acc, scale_factor=2.0),
        lambda acc: F.dropout(acc.int()),
    ],
)
def test_invalid_pytorch_is_a_value_error(cpu, epilogue):
    a, b = cpu.operands()
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)):
        epilogue(a.float() @ b.float())
    with pytest.raises(ValueError, match=r"Cannot fuse(.|\n)*test_errors.py"):
        ef.matmul(a, b, epilogue)


def test_a_changed_capture_is_noticed_without_a_version_counter(cpu):
    with torch.inference_mode(), pytest.raises(ef.UnsupportedEpilogue, match="changed in place"):
        ef.matmul(*cpu.operands(), changes_what_it_captured)


def test_a_value_kept_from_another_call(cpu):
    kept = []
    ef.matmul(*cpu.operands(), lambda acc: kept.append(acc) or acc)
    with pytest.raises(ef.UnsupportedEpilogue, match="another call"):
        ef.matmul(*cpu.operands(), lambda acc: acc + kept[0])


class Subclass(torch.Tensor):
    pass


class Sharded(torch.Tensor):
    def to_local(self):
        return self.as_subclass(torch.Tensor)


BAD_CALLS = {
    "inner": (lambda a, b: ef.matmul(a, b.T), ValueError, r"\(70, 40\).*\(88, 40\).*weight.T"),
    "vector": (lambda a, b: ef.matmul(a[0], b), ValueError, r"\(40,\).*two dimensions"),
    "batch": (
        lambda a, b: ef.matmul(a.expand(2, -1, -1), b.expand(3, -1, -1)),
        ValueError,
        "do not broadcast",
    ),
    "huge": (lambda a, b: ef.matmul(a[:1].expand(2**31, -1), b), ValueError, "2,147,483,648"),
    "mixed": (lambda a, b: ef.matmul(a, b.half()), TypeError, "bfloat16 and `b` is float16"),
    "double": (lambda a, b: ef.matmul(a.double(), b.double()), TypeError, "float64. Convert"),
    "list": (lambda a, b: ef.matmul([[1.0]], b), TypeError, "`a` is a list"),
    "none": (lambda a, b: ef.matmul(a, None), TypeError, "`b` is a NoneType"),
    "sparse": (lambda a, b: ef.matmul(a.to_sparse(), b), TypeError, "sparse"),
    "subclass": (lambda a, b: ef.matmul(a.as_subclass(Subclass), b), TypeError, "Subclass"),
    "sharded": (
        lambda a, b: ef.matmul(a, b, torch.add, b[0].as_subclass(Sharded)),
        TypeError,
        r"to_local\(\)",
    ),
    "negated": (lambda a, b: ef.matmul(torch._neg_view(a), b), TypeError, "resolve_neg"),
    "devices": (lambda a, b: ef.matmul(a, b.to("meta")), ValueError, "on meta"),
    "argument_device": (
        lambda a, b: ef.matmul(a, b, torch.add, b[0].to("meta")),
        ValueError,
        "is on meta",
    ),
    "argument_shape": (
        lambda a, b: ef.matmul(a, b, torch.add, a[:, 0]),
        ValueError,
        r"\(70, 88\) and \(70,\).*\(M, 1\)",
    ),
    "argument_dtype": (
        lambda a, b: ef.matmul(a, b, torch.add, b[0].cfloat()),
        TypeError,
        "complex64",
    ),
    "bias_as_epilogue": (lambda a, b: ef.matmul(a, b, b[0]), TypeError, "must be a function"),
    "no_epilogue": (lambda a, b: ef.matmul(a, b, None, b[0]), TypeError, "no epilogue"),
    "out_shape": (
        lambda a, b: ef.matmul(a, b, out=a.clone()),
        ValueError,
        r"\(70, 40\).*never resized",
    ),
    "out_count": (lambda a, b: ef.matmul(a, b, out=(None, None)), ValueError, "2 entries"),
    "out_expanded": (
        lambda a, b: ef.matmul(a, b, out=b[:1].clone().expand(70, 88)),
        ValueError,
        "expanded",
    ),
    "out_dtype": (lambda a, b: ef.matmul(a, b, out_dtype="bf16"), TypeError, "'bf16'"),
    "config": (lambda a, b: ef.matmul(a, b, config={}), TypeError, "ef.Config"),
    "arch": (
        lambda a, b: ef.matmul(a, b, config=ef.Config(arch="sm_86")),
        ValueError,
        "Only ef.explain",
    ),
    "tile": (lambda a, b: ef.matmul(a, b, config=ef.Config(tile=(100, 64))), ValueError, "rows"),
    "func.grad": (
        lambda a, b: torch.func.grad(lambda a: ef.matmul(a, b).sum())(a),
        NotImplementedError,
        "torch.func",
    ),
    "functionalize": (
        lambda a, b: torch.func.functionalize(ef.matmul)(a, b),
        NotImplementedError,
        "torch.func",
    ),
    "jit_trace": (
        lambda a, b: torch.jit.trace(lambda a: ef.matmul(a, b), a),
        NotImplementedError,
        "torch.export",
    ),
    "unpaired": (lambda a, b: ef.matmul((a, a), (b, b, b)), ValueError, "2 of `a` and 3 of `b`"),
    "other_rows": (lambda a, b: ef.matmul((a, a[1:]), (b, b)), ValueError, "69 rows"),
    "blocked_a": (lambda a, b: ef.matmul(ef.block_k(a), b), TypeError, "`a` is a K-blocked"),
    "blocked_untransposed": (
        lambda a, b: ef.matmul(a, ef.block_k(b)),
        ValueError,
        r"\(40, 88\), which is \(..., N, K\).*`.T`",
    ),
    "blocked_argument": (
        lambda a, b: ef.matmul(a, b, torch.add, ef.block_k(a @ b)),
        TypeError,
        r"tensor 0 is a K-blocked.*unblocked\(\)",
    ),
    "blocked_out": (
        lambda a, b: ef.matmul(a, b, out=ef.block_k(a @ b)),
        TypeError,
        "`out` is a K-blocked",
    ),
    "block_vector": (lambda a, b: ef.block_k(a[0]), ValueError, r"\(40,\)"),
    "block_dtype": (lambda a, b: ef.block_k(a).double(), TypeError, "cannot be torch.float64"),
    "block_list": (lambda a, b: ef.block_k([[1.0]]), TypeError, "is a list"),
    "tune_function": (lambda a, b: ef.tune(a, b), TypeError, "tune takes ef.matmul"),
    "tune_tile": (
        lambda a, b: ef.tune(ef.matmul, a, b, config=ef.Config(tile=(100, 64))),
        ValueError,
        "rows",
    ),
    "vmap": (
        lambda a, b: torch.vmap(ef.matmul)(a[None], b[None]),
        NotImplementedError,
        "torch.func",
    ),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls(target, name):
    call, kind, message = BAD_CALLS[name]
    a, b = target.operands()
    ef.matmul(a, b)
    with pytest.raises(kind, match=message):
        call(a, b)
    target.check(a, b)


def test_nothing_is_silently_detached(target):
    a, b = target.operands()
    bias = target.grid(88).requires_grad_()
    with torch.no_grad():
        target.check(a, b, lambda acc: acc + bias)
    assert target.matmul(a, b, lambda acc: acc + bias).requires_grad
    with pytest.raises(ValueError, match="requires grad"):
        target.matmul(a, b, out=target.grid(70, 88).requires_grad_())
    target.check(a, b)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="tangent"):
        target.matmul(forward_ad.make_dual(a, a), b)


def test_a_host_tensor_never_reaches_a_launch(hopper):
    with pytest.raises(ValueError, match="is on cpu"):
        hopper.matmul(*hopper.operands(), torch.add, torch.ones(88))


@pytest.mark.parametrize(
    "options",
    [
        {"route": "fast"},
        {"arch": "hopper"},
        {"tile": 128},
        {"cluster": (0, 1)},
        {"stages": 2.5},
        {"consumers": 2},
    ],
)
def test_malformed_configs(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ef.Config(**options)
