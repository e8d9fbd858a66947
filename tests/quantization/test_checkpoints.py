"""Importing other projects' checkpoints.

tools/make_checkpoint_fixtures.py makes the test data by running those projects' own code.
"""

import re

import pytest
import torch
from cases.checkpoints import (
    AWQ,
    COMPRESSED,
    GPTQ,
    ROOT,
    assert_dequantizes_to,
    from_gptq,
    layer_tensors,
    load_layers,
)

import epifuse as ef

TRANSFORMERS = load_layers("transformers-5.27.1")


def traits(q):
    return q.format, q.block, q.zero is not None, q.perm is not None


# Each entry has the format, the block, and whether there are zero points and a permutation.
GPTQ_TRAITS = {
    "4_bits": ("uint4", (1, 8), True, False),
    "4_bits_symmetric_act_order": ("int4", (1, 8), False, True),
    "8_bits_one_group": ("int8", (1, -1), True, False),
    "4_bits_wrapped": ("uint4", (1, 16), True, False),
    "4_bits_act_order_partial": ("uint4", (1, 64), True, True),
    "8_bits_wrapped_act_order": ("int8", (1, 16), True, True),
    "8_bits_symmetric": ("int8", (1, 16), False, False),
}
COMPRESSED_TRAITS = {
    "int4_group": ("int4", (1, 16), False, False),
    "int4_group_zero": ("uint4", (1, 16), True, False),
    "int4_channel_odd": ("int4", (1, -1), False, False),
    "int4_channel_zero": ("uint4", (1, -1), True, False),
    "int4_tensor_zero": ("uint4", None, True, False),
    "int4_act_order": ("int4", (1, 16), False, True),
    "int8_channel_odd": ("int8", (1, -1), False, False),
    "int8_group_zero": ("int8", (1, 16), True, False),
    "int8_act_order_zero": ("int8", (1, 16), True, True),
    "int8_plain": ("int8", (1, -1), False, False),
    "int8_plain_zero": ("int8", (1, -1), True, False),
    "e4m3_tensor": ("e4m3", None, False, False),
    "e4m3_channel": ("e4m3", (1, -1), False, False),
    "e4m3_block_partial": ("e4m3", (4, 16), False, False),
    "nvfp4": ("nvfp4", (1, 16), False, False),
    "mxfp4": ("mxfp4", (1, 32), False, False),
    "mxfp6": ("mxfp6", (1, 32), False, False),
    "mxfp8": ("mxfp8", (1, 32), False, False),
}


@pytest.mark.parametrize("name", GPTQ)
def test_gptq(name):
    case = GPTQ[name]
    q = from_gptq(**layer_tensors(case))
    assert traits(q) == GPTQ_TRAITS[name]
    assert_dequantizes_to(q, case["values"])
    assert_dequantizes_to(from_gptq(**layer_tensors(case), group_size=q.block[1]), case["values"])
    if "qzeros_v2" in case:
        layer = layer_tensors(case, qzeros=case["qzeros_v2"])
        assert_dequantizes_to(from_gptq(**layer, checkpoint_format="gptq_v2"), case["values"])
    if q.perm is None:
        for g_idx in (None, torch.empty(0, dtype=torch.int32)):
            assert_dequantizes_to(from_gptq(**layer_tensors(case, g_idx=g_idx)), case["values"])


@pytest.mark.parametrize("name", GPTQ)
def test_gptqs_format_is_read_from_a_symmetric_layer_and_never_guessed(name):
    case = GPTQ[name]
    ones = 0x11111111 if name.startswith("4_bits") else 0x01010101
    for qzeros in (case["qzeros"], (case["qzeros"].long() + ones).int()):
        layer = layer_tensors(case, qzeros=qzeros)
        if "symmetric" in name:
            assert_dequantizes_to(ef.QTensor.from_gptq(**layer), case["values"])
        else:
            with pytest.raises(ValueError, match=r"asymmetric.*Pass the `checkpoint_format`"):
                ef.QTensor.from_gptq(**layer)


@pytest.mark.parametrize("name", AWQ)
def test_awq(name):
    q = ef.QTensor.from_awq(**layer_tensors(AWQ[name]))
    assert traits(q) == ("uint4", (1, 8 if name == "groups" else -1), True, False)
    assert_dequantizes_to(q, AWQ[name]["values"])


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(name):
    case = COMPRESSED[name]
    q = ef.QTensor.from_compressed_tensors(**layer_tensors(case))
    assert traits(q) == COMPRESSED_TRAITS[name]
    assert_dequantizes_to(q, case["values"])
    assert_dequantizes_to(
        ef.QTensor.from_compressed_tensors(**layer_tensors(case), block=q.block), case["values"]
    )


def test_compressed_tensors_as_other_writers_store_them():
    case = COMPRESSED["int4_group_zero"]
    signed = ef.QTensor.from_compressed_tensors(**layer_tensors(case)).zero.to(torch.int8) - 8
    for name, changes in [
        ("int4_group_zero", {"weight_zero_point": signed}),
        ("int4_group", {"weight_zero_point": torch.zeros(4, 3, dtype=torch.int8)}),
        ("int4_group", {"weight_g_idx": torch.full((48,), -1), "weight_shape": (4, 48)}),
        ("e4m3_tensor", {"weight_zero_point": torch.zeros(1, dtype=torch.float8_e4m3fn)}),
        ("e4m3_channel", {"weight_scale": COMPRESSED["e4m3_channel"]["weight_scale"][:, 0]}),
        ("int4_group_zero", {"weight_scale": torch.nn.Parameter(case["weight_scale"])}),
    ]:
        q = ef.QTensor.from_compressed_tensors(**layer_tensors(COMPRESSED[name], **changes))
        assert traits(q) == COMPRESSED_TRAITS[name]
        assert_dequantizes_to(q, COMPRESSED[name]["values"])


def test_an_odd_row_is_padded_with_zeros():
    q = ef.QTensor.from_compressed_tensors(**layer_tensors(COMPRESSED["int4_channel_odd"]))
    assert not (q.codes[:, -1] >> 4).any()


def test_mxfp4_shares_its_memory():
    blocks, scales, values = (
        TRANSFORMERS["mxfp4"][name] for name in ("blocks", "scales", "values")
    )
    q = ef.QTensor.from_mxfp4(blocks, scales)
    assert (q.format, q.codes.data_ptr()) == ("mxfp4", blocks.data_ptr())
    assert_dequantizes_to(q, values)
    assert_dequantizes_to(ef.QTensor.from_mxfp4(blocks[1], scales[1]), values[1])
    assert_dequantizes_to(
        ef.QTensor.from_mxfp4(blocks.flatten(-2), scales, dtype=torch.float32), values.float()
    )


def test_block_fp8():
    case = TRANSFORMERS["block_fp8"]
    q = ef.QTensor.from_parts(case["weight"], "e4m3", (4, 16), scale=case["weight_scale_inv"])
    assert_dequantizes_to(q, case["values"])


IMPORTS = {
    f"{source}-{name}": (method, case)
    for source, method, cases in [
        ("gptq", from_gptq, GPTQ),
        ("awq", ef.QTensor.from_awq, AWQ),
        ("compressed", ef.QTensor.from_compressed_tensors, COMPRESSED),
    ]
    for name, case in cases.items()
}


@pytest.mark.parametrize("name", IMPORTS)
def test_stacked_experts(name):
    method, case = IMPORTS[name]
    first = layer_tensors(case)
    second = {key: tensor.flip(-1) if "g_idx" in key else tensor for key, tensor in first.items()}
    scale = "scales" if "scales" in first else "weight_scale"
    second[scale] = (first[scale].float() / 2).to(first[scale].dtype)
    q = method(**{key: torch.stack([first[key], second[key]]) for key in first})
    assert_dequantizes_to(q, torch.stack([case["values"], method(**second).dequantize()]))


@pytest.mark.parametrize("name", IMPORTS)
def test_an_import_changes_nothing_and_can_be_saved(name, tmp_path):
    method, case = IMPORTS[name]
    layer = {key: tensor.clone() for key, tensor in layer_tensors(case).items()}
    ef.save_file({"weight": method(**layer)}, tmp_path / "file")
    assert_dequantizes_to(ef.load_file(tmp_path / "file")["weight"], case["values"])
    assert all(torch.equal(tensor.double(), case[key].double()) for key, tensor in layer.items())


def blank_gptq(columns, groups, bits=4):
    shapes = (columns * bits // 32, 32), (groups, bits)
    return *(torch.zeros(shape, dtype=torch.int32) for shape in shapes), torch.ones(groups, 32)


@pytest.mark.parametrize(
    ("columns", "groups", "size"), [(4096, 32, 128), (4544, 36, 128), (288, 3, 96), (96, 1, -1)]
)
def test_group_sizes_follow_from_shapes(columns, groups, size):
    if size == 96:  # three groups of 128 would also cover 288 columns
        with pytest.raises(ValueError, match=r"96 or 128\. Pass `group_size`"):
            from_gptq(*blank_gptq(columns, groups))
    else:
        assert from_gptq(*blank_gptq(columns, groups)).block == (1, size)
    assert from_gptq(*blank_gptq(columns, groups), group_size=size).block == (1, size)


def test_the_examples_in_the_docs():
    """Each example's `read_layer` reads a layer whose values are known."""
    codes, scale = torch.randn(192, 300).to(torch.float8_e4m3fn), torch.rand(2, 3)
    by_element = scale[torch.arange(192)[:, None] // 128, torch.arange(300) // 128]
    values = (codes.float() * by_element).bfloat16()
    block_fp8 = {"weight": codes, "weight_scale_inv": scale, "values": values}
    cases = GPTQ["4_bits_act_order_partial"], COMPRESSED["nvfp4"], block_fp8
    text = (ROOT / "docs" / "reference" / "files.md").read_text("utf-8")
    for example, case in zip(re.findall(r"```python\n(.*?)```", text, re.S), cases, strict=True):
        exec(example, namespace := {})
        tensors = {f"up_proj.{name}": tensor for name, tensor in case.items()}
        assert_dequantizes_to(namespace["read_layer"](tensors, "up_proj."), case["values"])


def gptq(**changes):
    return from_gptq(**layer_tensors(GPTQ["4_bits"], **changes))


def compressed(name, **changes):
    return ef.QTensor.from_compressed_tensors(**layer_tensors(COMPRESSED[name], **changes))


def ints(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype)


BYTES = torch.uint8


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: from_gptq(*blank_gptq(64, 2, bits=3)), ValueError, "has 3 bits.*ef.quantize"),
        (lambda: from_gptq(*blank_gptq(64, 2, bits=2)), ValueError, "has 2 bits"),
        (lambda: from_gptq(*blank_gptq(256, 3)), ValueError, "no usual size"),
        (lambda: from_gptq(**layer_tensors(AWQ["groups"])), ValueError, "use from_awq"),
        (lambda: ef.QTensor.from_awq(*blank_gptq(64, 2)), ValueError, "use from_gptq"),
        (
            lambda: ef.QTensor.from_awq(ints(32, 16), ints(32, 1), torch.ones(32, 8)),
            ValueError,
            "'gemm'",
        ),
        (lambda: gptq(checkpoint_format="marlin"), ValueError, "'gptq' or 'gptq_v2'"),
        (lambda: gptq(qweight=torch.ones(4, 32)), TypeError, "`qweight` is torch.float32"),
        (lambda: gptq(qweight=ints(128)), ValueError, "must be a matrix"),
        (lambda: gptq(qzeros=None), TypeError, "`qzeros` is a NoneType"),
        (lambda: gptq(scales=torch.ones(4, 32, device="meta")), ValueError, "Move it"),
        (lambda: gptq(group_size=16), ValueError, "group_size=16 does not fit"),
        (lambda: gptq(group_size=9), ValueError, "group_size=9 does not fit"),
        (lambda: gptq(g_idx=ints(96)), ValueError, r"must have \(32,\)"),
        (lambda: gptq(g_idx=ints(32) * 0), ValueError, "groups 0 to 0.*leave `g_idx` out"),
        (lambda: gptq(g_idx=torch.arange(1, 33) // 8 % 4 + 1), ValueError, "groups 1 to 4"),
        (lambda: gptq(g_idx=(torch.arange(32) // 7).clamp(max=3)), ValueError, "7 to 11 columns"),
        (lambda: gptq(dtype=torch.int8), TypeError, "cannot stand for"),
        (lambda: compressed("int4_group", weight=ints(4, 48)), TypeError, "Pass one of"),
        (lambda: compressed("int4_group", weight_shape=None), TypeError, "Pass `weight_shape`"),
        (lambda: compressed("int4_group", weight_shape=(4, 64)), ValueError, "has 3 bits"),
        (lambda: compressed("int4_group", weight_shape=(5, 48)), ValueError, r"shape \(4, 48\)"),
        (lambda: compressed("int4_group", block=32), ValueError, "does not fit"),
        (lambda: compressed("int4_group", weight_zero_point=ints(4, 3)), ValueError, "along N"),
        (
            lambda: compressed("int4_group", weight_zero_point=ints(4, 3, dtype=torch.int8) * 8),
            ValueError,
            "holds -8 to 7",
        ),
        (lambda: compressed("e4m3_tensor", weight=torch.ones(3, 32)), TypeError, "no conversion"),
        (lambda: compressed("e4m3_tensor", weight_scale=torch.ones(2)), ValueError, "fused"),
        (lambda: compressed("e4m3_tensor", weight_zero_point=ints(1)), ValueError, "no zero point"),
        (lambda: compressed("nvfp4", weight_global_scale=None), TypeError, "Pass it too"),
        (lambda: compressed("nvfp4", weight_global_scale=torch.rand(2)), ValueError, "one by one"),
        (lambda: compressed("nvfp4", weight_global_scale=torch.zeros(1)), ValueError, "positive"),
        (lambda: compressed("mxfp4", weight_scale=ints(3, 4, dtype=BYTES)), ValueError, "each 16"),
        (
            lambda: ef.QTensor.from_mxfp4(ints(3, 2, 16, dtype=BYTES), ints(2, 3, dtype=BYTES)),
            ValueError,
            r"`scales` is \(2, 3\)",
        ),
    ],
)
def test_errors(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
