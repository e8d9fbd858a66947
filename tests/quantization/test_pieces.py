"""Large tensors are quantized, dequantized, pruned and imported in pieces.

Working in pieces must give the same bits, and take little memory.
"""

import itertools
import math
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from cases.checkpoints import AWQ, COMPRESSED, GPTQ, assert_dequantizes_to, from_gptq, layer_tensors
from cases.low_precision import operand
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import epifuse as ef
from epifuse.api.quantize import quantize_with
from epifuse.formats.numerics import pieces

BF16, F16, F32, U8 = torch.bfloat16, torch.float16, torch.float32, torch.uint8
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
ELEMENTS = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8", "int4", "uint4", "nf4"]
NAMED = ["mxfp8", "mxfp6", "mxfp4", "nvfp4"]
BLOCKS = [None, (-1, -1), (1, -1), (-1, 1), 1, 7, 33, (4, 16), (3, 1), (-1, 5), (2, -1), (64, 64)]
# These cut a (2, 7, 45) tensor within a row (and within a byte), between rows and between matrices.
PIECE_SIZES = [19, 100, 400]


@contextmanager
def pieces_of(elements):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "CPU_PIECE_ELEMENTS", elements)
        patch.setattr(pieces, "GPU_PIECE_ELEMENTS", elements)
        yield


def bits_of(tensor):
    if isinstance(tensor, ef.QTensor):
        parts = {name: bits_of(part) for name, part in tensor._raw_parts.present().items()}
        return tensor._quant_spec, tensor.shape, tensor.dtype, parts
    if tensor.is_floating_point():  # a NaN's sign and payload depend on the vector instructions
        return tensor.dtype, tensor.shape, repr(tensor.double().tolist())
    return tensor.dtype, tensor.shape, tensor.tolist()


def assert_same_in_pieces(compute, sizes=PIECE_SIZES):
    expected = bits_of(compute())
    for elements in sizes:
        with pieces_of(elements):
            assert bits_of(compute()) == expected


def varied(*shape):
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(BF16)


@pytest.mark.parametrize(
    ("format", "block"),
    [
        *itertools.product(["e4m3", "e2m3", "uint4"], BLOCKS),
        *((format, 16) for format in ELEMENTS),
        *((format, None) for format in NAMED),
    ],
    ids=str,
)
def test_pieces_give_the_same_bits(format, block):
    x = varied(2, 7, 45)
    for axis in (-1, -2):
        quantize = partial(ef.quantize, x, format, block, axis=axis)
        assert_same_in_pieces(quantize)
        assert_same_in_pieces(quantize().dequantize)


@pytest.mark.parametrize(
    ("format", "block", "options"),
    [
        ("nvfp4", None, {"global_scale": 0.01, "swizzle": True}),
        ("nvfp4", None, {}),
        ("mxfp6", None, {"scale_rounding": "even", "swizzle": True}),
        ("mxfp4", None, {"scale": torch.arange(120, 148, dtype=U8).view(2, 7, 2)}),
        ("int4", (2, 30), {"scale_dtype": F16, "scale_rounding": "rceil"}),
        ("int8", None, {"scale": 0.03, "scale_dtype": E8M0}),
        ("uint4", (4, -1), {"scale": torch.tensor([0.1, 0.2, 0.3, 0.4]).view(2, 2, 1)}),
        ("e2m1", (-1, 2), {"scale_dtype": E4M3}),
    ],
)
def test_pieces_follow_every_option_and_spread_a_nan(format, block, options):
    x = varied(2, 7, 45)
    x[0, 1, 2], x[1, 6, 44], x[1, :4] = torch.nan, torch.inf, 0
    quantize = partial(ef.quantize, x, format, block, **options)
    assert_same_in_pieces(quantize)
    assert_same_in_pieces(partial(quantize().dequantize, F32))


@pytest.mark.parametrize("format", ["e4m3", "uint4"])
def test_pieces_follow_a_scale_that_is_relative_to_each_block(format):
    x, ratio = varied(2, 7, 45), torch.tensor(0.01)
    options = format, (2, 32), -1, ratio, None, None, None, False, True
    assert_same_in_pieces(partial(quantize_with, x, *options))


STORED_FORMS = [
    ("uint4", 16, F16, {"zero": U8, "shuffled": True}),
    ("e3m2", (2, 7), {"shuffled": True}),
    ("e4m3", (1, -1), {"shuffled": True}),
    ("2:4", BF16),
    ("2:4", "int4", (2, 12)),
]


@pytest.mark.parametrize("kind", STORED_FORMS, ids=str)
def test_any_qtensor_is_read_in_pieces(cpu, kind):
    weight = operand(cpu, (2, 7, 45), kind)
    for view in (weight, weight.mT):
        assert_same_in_pieces(view.dequantize)
        assert_same_in_pieces(partial(ef.quantize, view, "int4", (3, 5)))
        assert_same_in_pieces(partial(ef.quantize, view, "nvfp4"))


def test_a_gpu_works_in_pieces_too(target):
    x = varied(2, 7, 45).to(target.device)
    quantize = partial(ef.quantize, x, "uint4", (4, 16))  # no kernel takes these partial tiles
    assert_same_in_pieces(quantize, sizes=[100])
    assert_same_in_pieces(quantize().dequantize, sizes=[100])
    assert_same_in_pieces(partial(ef.sparsify, x, prune=True), sizes=[100])


@pytest.mark.parametrize(
    "kind", [BF16, E4M3, ("int4", 8), "mxfp6", ("nvfp4", {"global_scale": 0.5})], ids=str
)
def test_pruning_in_pieces(cpu, kind):
    assert_same_in_pieces(partial(ef.sparsify, operand(cpu, (2, 7, 45), kind), prune=True))


def test_faults_of_a_2_4_weight_are_found_in_any_piece(tmp_path):
    weight = torch.zeros(2, 7, 45, dtype=BF16)
    damaged = ef.sparsify(weight)
    damaged.positions[1, 6, 5] = 0
    ef.save_file({"w": damaged}, tmp_path / "file")
    weight[1, 3, 36:39] = weight[1, 5, 4:8] = 1
    with pieces_of(19):
        with pytest.raises(ValueError, match=r"in 2 of .* first in row \[1, 3\] from column 36"):
            ef.sparsify(weight)
        with pytest.raises(ValueError, match="in rising order"):
            ef.load_file(tmp_path / "file")


@pytest.mark.parametrize(
    ("importer", "cases"),
    [
        (from_gptq, GPTQ),
        (ef.QTensor.from_awq, AWQ),
        (ef.QTensor.from_compressed_tensors, COMPRESSED),
    ],
    ids=["gptq", "awq", "compressed"],
)
def test_importing_in_pieces(importer, cases):
    with pieces_of(19):
        for case in cases.values():
            assert_dequantizes_to(importer(**layer_tensors(case)), case["values"])


def test_traced_work_is_not_cut():
    def round_trip(x):
        return ef.quantize(x, "int4", 16, scale_rounding="ceil").dequantize()

    x = varied(2, 7, 45)
    expected = round_trip(x)
    with pieces_of(19):
        graph = torch.compile(round_trip, fullgraph=True, backend="aot_eager", dynamic=True)
        assert torch.equal(graph(x), expected)
        assert round_trip(x.to("meta")).shape == x.shape


class Allocations(TorchDispatchMode):
    """Counts the bytes that operators allocate, in total and at their peak."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.total = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outcome = func(*args, **kwargs or {})
        input_ids = {id(storage) for storage in storages((args, kwargs))}
        for storage in storages(outcome):
            if id(storage) not in input_ids:
                self.alive[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return outcome


def storages(tree):
    leaves = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    parts = (
        leaf._raw_parts.present().values() if isinstance(leaf, ef.QTensor) else [leaf]
        for leaf in leaves
    )
    return [part.untyped_storage() for part in itertools.chain(*parts)]


def assert_little_memory(compute, elements):
    """Assert that `compute` needs under 1/4 byte of scratch per element, and does linear work."""
    with pieces_of(elements // 256), Allocations() as allocations:
        result = compute()
    result_bytes = sum(storage.nbytes() for storage in storages(result))
    assert result_bytes <= allocations.peak < result_bytes + elements / 4
    assert allocations.total < 400 * elements


@pytest.mark.parametrize(
    ("shape", "format", "block", "axis"),
    [
        ((512, 256), "mxfp4", None, -1),
        ((512, 256), "mxfp6", None, -2),
        ((512, 256), "nvfp4", None, -1),
        ((1, 2**17), "nf4", (1, -1), -1),
        ((2**16, 2), "uint4", (-1, 1), -1),
        ((2**11, 8, 8), "e4m3", None, -1),
        ((512, 256), "int8", (128, 128), -1),
    ],
    ids=str,
)
def test_quantizing_and_dequantizing_take_little_memory(shape, format, block, axis):
    x = varied(*shape)
    quantize = partial(ef.quantize, x, format, block, axis=axis)
    assert_little_memory(quantize, math.prod(shape))
    assert_little_memory(quantize().dequantize, math.prod(shape))


def test_pruning_and_requantizing_take_little_memory():
    x = varied(512, 256)
    sparse = ef.sparsify(x, prune=True)
    assert_little_memory(partial(ef.sparsify, sparse.dequantize()), x.numel())
    assert_little_memory(sparse.dequantize, x.numel())
    assert_little_memory(partial(ef.quantize, sparse, "int4", 128), x.numel())


def test_importing_takes_little_memory():
    rows, columns = 2048, 256
    words = torch.randint(2**31, (rows * columns // 8,), dtype=torch.int32)
    zeros, scales = words[: rows // 4].view(2, -1), torch.ones(2, rows, dtype=F16)
    g_idx = torch.randperm(columns) // 128
    gptq = partial(from_gptq, words.view(-1, rows), zeros, scales)
    for compute in (
        gptq,
        partial(gptq, g_idx),
        partial(ef.QTensor.from_awq, words.view(columns, -1), zeros, scales),
        partial(
            ef.QTensor.from_compressed_tensors,
            weight_packed=words.view(rows, -1),
            weight_scale=scales.T,
            weight_shape=(rows, columns),
            weight_g_idx=g_idx,
        ),
    ):
        assert_little_memory(compute, rows * columns)
