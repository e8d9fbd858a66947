"""`ef.sparsify`: 2:4 pruning, the layout of its result, and saved files."""

import json
import pickle

import pytest
import safetensors.torch
import torch
from cases.low_precision import operand
from helpers import assert_same_quantized

import epifuse as ef

KINDS = [
    *(torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8),
    *(("e4m3", (1, -1)), ("e5m2", (128, 128)), "e3m2", "e2m3", "mxfp4", "nvfp4", ("int4", 32)),
]


def pruned(values):
    """Prune independently of epifuse: an element stays if fewer than two of its four outrank it."""
    columns = values.shape[-1]
    sizes = torch.nn.functional.pad(values.abs(), (0, -columns % 4)).unflatten(-1, (-1, 4))
    size, other = sizes[..., :, None], sizes[..., None, :]
    ahead = (other > size) | ((other == size) & torch.ones(4, 4, dtype=torch.bool).tril(-1))
    return values * (ahead.sum(-1) < 2).flatten(-2)[..., :columns]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 37), (3, 0), (0, 8)])
def test_pruning_keeps_the_two_largest_of_each_four(cpu, kind, shape):
    w = operand(cpu, shape, kind)
    sparse = ef.sparsify(w, prune=True)
    assert sparse.shape == w.shape
    assert sparse.codes.shape[-1] == (shape[-1] + 3) // 4 * 2
    assert torch.equal(sparse.double(), pruned(w.double()))
    assert torch.equal(sparse.mT.double(), sparse.double().mT)


def test_the_layout_is_the_documented_one():
    w = torch.tensor([[0, 1, 0, 2, 3, 0, 4, 0, 0, 0, 0, 5]], dtype=torch.bfloat16)
    sparse = ef.sparsify(w)
    assert sparse.codes.tolist() == [[1, 2, 3, 4, 0, 5]]
    assert sparse.positions.tolist() == [[(1 + 4 * 3) + 16 * (0 + 4 * 2), (0 + 4 * 3) + 16 * 4]]
    assert (sparse.format, sparse.dtype) == ("bfloat16", torch.bfloat16)


def test_a_denser_weight_is_refused_and_nan_is_not_a_zero():
    w = torch.zeros(3, 8, dtype=torch.float16)
    w[2, 4:7] = torch.tensor([1, torch.nan, 2])
    with pytest.raises(ValueError, match=r"in 1 of its groups.*row \[2\] from column 4.*prune"):
        ef.sparsify(w)
    assert ef.sparsify(w, prune=True).dequantize()[2, 5].isnan()


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        (torch.float32, TypeError, "Convert it"),
        (("uint4", 32, {"zero": torch.uint8}), ValueError, "zero point"),
        (("int4", 32, {"shuffled": True}), ValueError, "perm"),
        (("nf4", 32), ValueError, "No 8-bit type"),
        (("e4m3", 6), ValueError, "multiple of 4"),
    ],
)
def test_what_no_sparse_matmul_takes_is_refused(cpu, kind, error, words):
    with pytest.raises(error, match=words):
        ef.sparsify(operand(cpu, (4, 64), kind), prune=True)


def test_no_dense_qtensor_has_16_bit_codes():
    w = torch.ones(2, 8, dtype=torch.bfloat16)
    for make in (ef.quantize, ef.QTensor.from_parts):
        with pytest.raises(ValueError, match="must be one of e4m3"):
            make(w, "bfloat16")


@pytest.mark.parametrize("kind", [torch.bfloat16, "mxfp4"], ids=str)
def test_a_sparse_weight_is_saved_and_loaded(cpu, tmp_path, kind):
    sparse, path = ef.sparsify(operand(cpu, (6, 70), kind), prune=True).T, tmp_path / "w"
    ef.save_file({"w": sparse}, path)
    for loaded in (ef.load_file(path)["w"], pickle.loads(pickle.dumps(sparse))):
        assert_same_quantized(loaded, sparse)
        assert torch.equal(loaded.double(), sparse.double())


def test_the_stored_bytes_of_a_sparse_weight(tmp_path):
    """Users have such files, so these bytes must never change."""
    dense = torch.tensor([[0, 1, 0, 2, 3, 0, -4, 0, 0, 5]], dtype=torch.int8)
    parts = {
        "w:codes": torch.tensor([[1, 2, 3, -4, 0, 5]], dtype=torch.int8),
        "w:scale": torch.tensor(1.0),
        "w:positions": torch.tensor([[0x8D, 0x44]], dtype=torch.uint8),
    }
    layout = (
        '{"version": 1, "tied": {}, "quantized": {"w": {"format": "int8", "shape": [1, 10], '
        '"dtype": "bfloat16", "block": null, "transposed": false, "swizzled": false, '
        '"parts": {"codes": "int8", "scale": "float32", "positions": "uint8"}}}}'
    )
    safetensors.torch.save_file(parts, tmp_path / "old", {"epifuse": layout})
    assert ef.load_file(tmp_path / "old")["w"].dequantize().tolist() == dense.tolist()

    ef.save_file({"w": ef.sparsify(dense)}, tmp_path / "new")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "new"), parts, rtol=0, atol=0)
    with safetensors.safe_open(tmp_path / "new", "pt") as file:
        assert json.loads(file.metadata()["epifuse"]) == json.loads(layout)


def test_positions_that_are_out_of_order_do_not_load(cpu, tmp_path):
    sparse = ef.sparsify(cpu.grid(4, 16), prune=True)
    sparse.positions[1, 1] = 0x41
    ef.save_file({"w": sparse}, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match="rising order"):
        ef.load_file(tmp_path / "w.safetensors")


def test_sparsify_breaks_a_compiled_graph_and_still_works(cpu):
    def layer(x, w):
        return ef.matmul(x, ef.sparsify(w, prune=True).T, torch.relu)

    x, w = cpu.grid(4, 16), cpu.grid(8, 16)
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x, w), layer(x, w))
