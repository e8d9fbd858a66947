"""`ef.accelerate(weights=...)`, and the saving, copying and undoing of accelerated models."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerated import accelerated_and_original, batch, distance, logits_of, no_codegen, step
from backend import REFERENCE
from cases.models import EXPERTS, LATENT, TEXT, every_expert, random_model, transformers
from helpers import in_cuda_graph

import epifuse as ef
from epifuse.formats import qtensor_ops
from epifuse.hf import originals
from epifuse.hf.overrides import undo_all


def _saved(model, folder):
    model.save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "qwen3-moe", "gpt-oss"])
@pytest.mark.parametrize("weights", [None, "int4"])
def test_an_accelerated_model_saves_the_same_files_and_can_be_undone(name, weights, tmp_path):
    model, inputs = random_model(name).bfloat16().eval(), batch(name)
    parameters, classes = dict(model.named_parameters()), [*map(type, model.modules())]
    keys, files, logits = (
        list(model.state_dict()),
        _saved(model, tmp_path / "a"),
        model(**inputs).logits,
    )

    attributes = [set(vars(module)) for module in model.modules()]
    report = ef.accelerate(model, weights=weights)
    assert [*map(type, model.modules())] == classes
    assert list(model.state_dict()) == keys
    assert weights or _saved(model, tmp_path / "b") == files
    assert weights or all(
        parameter is parameters[key] for key, parameter in model.named_parameters()
    )
    assert torch.equal(copy.deepcopy(model)(**inputs).logits, model(**inputs).logits)

    report.undo()
    assert attributes == [set(vars(module)) for module in model.modules()]
    assert all(parameter is parameters[key] for key, parameter in model.named_parameters())
    assert torch.equal(model(**inputs).logits, logits)
    assert _saved(model, tmp_path / "c") == files


def test_a_pickle_holds_the_model_as_it_was():
    model, inputs = random_model("llama").bfloat16().eval(), batch("llama")
    logits = model(**inputs).logits
    ef.accelerate(model)
    stored = pickle.dumps(model)
    assert b"epifuse" not in stored
    assert torch.equal(pickle.loads(stored)(**inputs).logits, logits)


def test_a_pickle_holds_the_weights_that_run():
    (model, *_), inputs = _quantized(), batch("llama")
    loaded = pickle.loads(pickle.dumps(model))
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)
    ef.accelerate(loaded)
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *itertools.product(
            ["qwen3", "gpt2", "bert", "mixtral", "gpt-oss"], ["int4", "mxfp4", "fp8"]
        ),
        *itertools.product(["qwen3", "gpt-oss"], ["nf4", "int8", "nvfp4"]),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantized_weights_act_as_their_values(name, weights, device):
    options = every_expert(name)
    ours, inputs = (
        random_model(name, **options).to(device, torch.bfloat16).eval(),
        batch(name, device),
    )
    theirs = copy.deepcopy(ours).float()
    ef.accelerate(ours, weights=weights)
    quantized = {
        key: parameter
        for key, parameter in ours.named_parameters()
        if isinstance(parameter, ef.QTensor)
    }
    assert len(quantized) >= 8
    assert not any("embed" in key or "lm_head" in key for key in quantized)
    for key, parameter in quantized.items():
        assert distance(parameter.dequantize(), theirs.get_parameter(key)) < 0.13
        theirs.get_parameter(key).data = parameter.dequantize(torch.float32)
    with torch.inference_mode():
        assert distance(logits_of(ours, inputs), logits_of(theirs, inputs)) < 2**-5


@pytest.mark.parametrize("assign", [False, True])
def test_a_dense_state_dict_is_quantized_as_it_loads(assign):
    first, second = (random_model("mixtral").bfloat16().eval() for _ in range(2))
    inputs, report = batch("mixtral"), ef.accelerate(first, weights="int4")
    first.load_state_dict(copy.deepcopy(second.state_dict()), assign=assign)
    ef.accelerate(second, weights="int4")
    assert torch.equal(first(**inputs).logits, second(**inputs).logits)
    with pytest.warns(UserWarning, match="8 quantized weights have changed"):
        report.undo()
    assert not any(isinstance(weight, ef.QTensor) for weight in first.parameters())
    _assert_same_state(first, second)


def _quantized(name="llama", **options):
    """Return a model with int4 weights, its report, and an unchanged copy."""
    model = random_model(name, **options).bfloat16().eval()
    theirs = copy.deepcopy(model)
    return model, ef.accelerate(model, weights="int4"), theirs


def _assert_same_state(ours, theirs):
    states = (
        {key: item.dequantize() if isinstance(item, ef.QTensor) else item for key, item in items}
        for items in (ours.state_dict().items(), theirs.state_dict().items())
    )
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("copied", [None, "before", "after"])
def test_a_checkpoint_that_is_loaded_in_place_counts(copied):
    (ours, *_), (other, *_), inputs = _quantized("gpt-oss"), _quantized("gpt-oss"), batch("gpt-oss")
    ours = copy.deepcopy(ours) if copied == "before" else ours
    for target, source in zip(
        *(model.state_dict().values() for model in (ours, other)), strict=True
    ):
        target.copy_(source)
    ours = copy.deepcopy(ours) if copied == "after" else ours
    assert torch.equal(ours(**inputs).logits, other(**inputs).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_loading_keeps_the_addresses_that_a_graph_would_hold(name, mode):
    ours, (other, *_), inputs = random_model(name).bfloat16().eval(), _quantized(name), batch(name)
    with mode():
        ef.accelerate(ours, weights="int4")
    before = [weight for weight in ours.parameters() if isinstance(weight, ef.QTensor)]
    ours.load_state_dict(other.state_dict())
    loaded = [weight for weight in other.parameters() if isinstance(weight, ef.QTensor)]
    assert before
    assert all(
        torch.equal(*(weight.dequantize() for weight in both))
        for both in zip(before, loaded, strict=True)
    )
    with mode():
        assert torch.equal(ours(**inputs).logits, other(**inputs).logits)


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_a_loaded_checkpoint():
    ours, other = (random_model("llama").to("cuda", torch.bfloat16).eval() for _ in range(2))
    for model in (ours, other):
        ef.accelerate(model, weights="int4")
    x = torch.randn(3, ours.config.hidden_size, dtype=torch.bfloat16, device="cuda")
    graph, y = in_cuda_graph(lambda: ours.model.layers[0].mlp(x))
    ours.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other.model.layers[0].mlp(x))


def test_a_weight_that_is_assigned_later_is_the_one_that_is_kept():
    ours, report, theirs = _quantized()
    weight = torch.nn.Parameter(torch.randn(128, 192).bfloat16())
    for model in (ours, theirs):
        model.model.layers[0].mlp.down_proj.weight = weight
    ours.load_state_dict({}, strict=False)
    assert ours.model.layers[0].mlp.down_proj.weight is weight
    report.undo()
    _assert_same_state(ours, theirs)


def test_casts_and_sharing_keep_a_quantized_model_whole():
    (ours, report, theirs), inputs = _quantized(), batch("llama")
    logits = logits_of(ours, inputs)
    for dtype in (torch.float16, torch.float32):
        weight = ours.to(dtype).share_memory().model.layers[0].mlp.up_proj.weight
        assert (type(weight), weight.dtype) == (ef.QTensor, dtype)
        assert distance(logits_of(ours, inputs), logits) < 2**-5
    report.undo()
    layers = (model.model.layers[0].mlp for model in (ours, theirs.float()))
    _assert_same_state(*layers)


def test_the_head_is_not_quantized():
    ours, _, theirs = _quantized("bert", tie_word_embeddings=False)
    assert torch.equal(*(model.get_output_embeddings().weight for model in (ours, theirs)))


def test_a_second_call_keeps_the_quantized_weights():
    (ours, report, theirs), inputs = _quantized(), batch("llama")
    logits = ours(**inputs).logits
    with pytest.raises(ValueError, match="quantized already"):
        ef.accelerate(ours, weights="fp8")
    second = ef.accelerate(ours, fuse_loss=False)
    assert second.swapped["model.layers.0.mlp.up_proj"] == "its weights, in int4"
    assert torch.equal(ours(**inputs).logits, logits)
    report.undo()
    _assert_same_state(ours, theirs)


def test_a_second_call_that_fails_leaves_the_first():
    ours, theirs, report = accelerated_and_original("llama", torch.bfloat16)
    swapped, quantize_weight, calls = report.swapped, originals.quantize_weight, iter(range(3))

    def failing(*args, **kwargs):
        if next(calls, None) is None:
            raise MemoryError
        return quantize_weight(*args, **kwargs)

    with mock.patch.object(originals, "quantize_weight", failing), pytest.raises(MemoryError):
        ef.accelerate(ours, weights="fp8")
    _assert_same_state(ours, theirs)
    assert report.swapped == swapped


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@torch.no_grad()
def test_compiled_blocks_run_the_codes_and_see_a_write(name):
    ours = random_model(name, **every_expert(name)).bfloat16().eval()
    (other, *_), inputs = _quantized(name, **every_expert(name)), batch(name)
    report = ef.accelerate(ours, weights="int4", config=REFERENCE)
    with no_codegen():
        ours(**inputs)
        write = {"llama": _assign_to_data, "gpt2": _copy_through_data}.get(name, torch.Tensor.copy_)
        for weight, source in zip(ours.parameters(), other.parameters(), strict=True):
            write(weight, source.detach())
        assert distance(logits_of(ours, inputs), logits_of(other, inputs)) < 2**-5
    assert [*report.left] == ["lm_head"]
    assert {weight.dtype for weight in ours.half().parameters()} == {torch.float16}


def test_a_patch_to_a_quantized_layer_runs(monkeypatch):
    (ours, *_), x = _quantized(), torch.randn(3, 128).bfloat16()
    layer, forward = ours.model.layers[0].mlp.up_proj, torch.nn.Linear.forward
    expected = -layer(input=x)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: -forward(self, x))
    assert distance(layer(x), expected) < 2**-7


@pytest.fixture
def _never_dequantized(monkeypatch):
    """Fail if one of PyTorch's own operators reads a quantized weight."""
    refuse = mock.Mock(side_effect=AssertionError("A weight was dequantized."))
    monkeypatch.setattr(qtensor_ops, "_dense", refuse)
    monkeypatch.setattr(ef.QTensor, "__rmatmul__", refuse)


def _weights_of(model):
    return {key: item for key, item in model.state_dict().items() if isinstance(item, ef.QTensor)}


def _dequantized_copy(ours, theirs):
    """Give `theirs` the values of `ours`, and return it in fp32."""
    theirs.float().load_state_dict(ours.state_dict())
    return theirs


def test_only_the_report_holds_the_originals():
    model = random_model("llama").bfloat16()
    original = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    report = ef.accelerate(model, weights="int4")
    assert isinstance(model.state_dict()["model.layers.0.mlp.up_proj.weight"], ef.QTensor)
    assert original() is not None
    gc.disable()
    try:
        del report
        assert original() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("like", ["the model's", "another"])
def test_calibrated_weights_keep_their_bits(assign, like):
    (ours, _, theirs), inputs, calibrated = _quantized(), batch("llama"), {}
    for key, weight in _weights_of(ours).items():
        codes = torch.randint_like(weight.codes, 256)
        scale, perm = weight.scale * 0.9, torch.randperm(weight.shape[1])
        parts = {"scale": scale} if like == "the model's" else {"scale": scale.half(), "perm": perm}
        calibrated[key] = ef.QTensor.from_parts(codes, "uint4", 128, zero=weight.zero, **parts)
    ours.load_state_dict(calibrated, strict=False, assign=assign)
    for key, weight in _weights_of(ours).items():
        for part in "codes", "scale", "zero", "perm":
            pair = (getattr(each, part) for each in (weight, calibrated[key]))
            assert (first := next(pair)) is (second := next(pair)) or torch.equal(first, second)
    exact = logits_of(_dequantized_copy(ours, theirs), inputs)
    assert distance(logits_of(ours, inputs), exact) < 2**-5


@pytest.mark.parametrize("weights", ["nf4", "int8", "fp8", "mxfp4", "nvfp4"])
def test_a_dense_state_dict_takes_each_format(weights):
    ours, theirs = (random_model("gpt-oss", num_hidden_layers=1).bfloat16() for _ in range(2))
    ef.accelerate(ours, weights=weights)
    ours.load_state_dict(theirs.state_dict())
    ef.accelerate(theirs, weights=weights)
    _assert_same_state(ours, theirs)


def test_a_state_dict_of_the_wrong_shape_or_a_dense_copy_raises_and_changes_nothing():
    ours, *_ = _quantized()
    layer, before = ours.model.layers[0].mlp.up_proj, copy.deepcopy(ours)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict({"weight": ef.quantize(torch.randn(128, 128), "int8")})
    with torch.no_grad(), pytest.raises(TypeError, match=r"Use ef\.quantize"):
        layer.weight.copy_(torch.randn(192, 128))
    with pytest.raises(TypeError, match=r"Use ef\.quantize"):
        layer.weight.data = torch.randn(192, 128)
    _assert_same_state(ours, before)


def _copy_through_data(weight, source):
    weight.data.copy_(source)


def _assign_to_data(weight, source):
    weight.data = source


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [torch.Tensor.copy_, _copy_through_data, _assign_to_data])
def test_any_write_is_run_saved_and_kept_by_undo(write, mode, tmp_path):
    (ours, report, _), (other, *_), inputs = _quantized(), _quantized(), batch("llama")
    with mode():
        ours(**inputs)
        for weight, source in zip(ours.parameters(), other.parameters(), strict=True):
            write(weight, source.detach())
        assert torch.equal(ours(**inputs).logits, other(**inputs).logits)
    assert _saved(ours, tmp_path / "ours") == _saved(other, tmp_path / "other")
    with pytest.warns(UserWarning, match="have changed since"):
        report.undo()
    _assert_same_state(ours, other)


@pytest.mark.usefixtures("_never_dequantized")
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("order", ["hooks first", "hooks last", "hooks between"])
@torch.no_grad()
def test_hooks_that_move_weights_run_the_quantized_ones(name, order):
    accelerate = pytest.importorskip("accelerate")
    (ours, report, _), inputs = _quantized(name), batch(name)
    logits = ours(**inputs).logits
    if order == "hooks first":
        undo_all(ours)  # this leaves the QTensors, and no override
    accelerate.cpu_offload(ours, torch.device("cpu"))
    if order != "hooks last":
        ef.accelerate(ours)
    assert all(weight.is_meta for weight in _weights_of(ours).values())
    assert torch.equal(ours(**inputs).logits, logits)
    with pytest.raises(RuntimeError, match="offloaded"):
        report.undo()
    accelerate.hooks.remove_hook_from_submodules(ours)
    assert torch.equal(ours(**inputs).logits, logits)
    report.undo()
    assert not _weights_of(ours)


_WIDE = {**EXPERTS, "num_key_value_heads": 4, "num_experts_per_tok": 4, "num_hidden_layers": 1}
_WIDE_LATENT = {
    **TEXT,
    **LATENT,
    "kv_lora_rank": 128,
    "q_lora_rank": 128,
    "first_k_dense_replace": 0,
}
_SHARED = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_SWITCH = {"vocab_size": 136, "d_model": 128, "d_ff": 192, "d_kv": 32, "num_heads": 4}
_SWITCH |= {"num_layers": 2, "num_decoder_layers": 2, "num_experts": 2, "decoder_start_token_id": 0}
_SWITCH |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
MIXTURES = {
    "Qwen2MoeForCausalLM": {**_WIDE, **_SHARED, "num_experts": 4},
    "DeepseekV3ForCausalLM": {
        **_WIDE_LATENT,
        **{"moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 4},
    },
    "Llama4ForCausalLM": {**_WIDE, "num_local_experts": 4, "intermediate_size_mlp": 128},
    "JetMoeForCausalLM": {
        **{key: size for key, size in TEXT.items() if key != "num_attention_heads"},
        **{"num_key_value_heads": 4, "kv_channels": 32, "num_local_experts": 2},
    },
    "DbrxForCausalLM": {
        **{"vocab_size": 136, "d_model": 128, "n_heads": 4, "n_layers": 1},
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 3, "moe_top_k": 3},
    },
    "SwitchTransformersForConditionalGeneration": _SWITCH,  # it keeps a list of MLPs
    "FalconForCausalLM": TEXT,  # it has no experts, but a linear layer of its own
}


def _mixture(name, **options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MIXTURES[name] | options)).bfloat16().eval()


@pytest.mark.usefixtures("_never_dequantized")
@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_the_experts_of_any_family_run_on_their_codes(name, device):
    ours, inputs = _mixture(name).to(device), batch("llama", device)
    theirs = copy.deepcopy(ours)
    ef.accelerate(ours, weights="nvfp4")
    sizes = {
        key: weight.numel()
        for key, weight in ours.named_parameters()
        if not any(word in key for word in ("embed", "wte", "lm_head", "shared.weight"))
    }
    assert sum(sizes[key] for key in _weights_of(ours)) > 0.98 * sum(sizes.values())
    for weight in _weights_of(ours).values():
        assert weight.global_scale.numel() == weight.shape[:-2].numel()
    exact = logits_of(_dequantized_copy(ours, theirs), inputs)
    assert distance(logits_of(ours, inputs), exact) < 2**-5


@pytest.mark.parametrize("weights", ["int4", "nf4", "fp8", "mxfp4"])
def test_dbrx_is_quantized_as_it_loads_and_is_saved(weights, tmp_path):
    _mixture("DbrxForCausalLM").save_pretrained(tmp_path / "dense")
    ours, inputs = ef.from_pretrained(tmp_path / "dense", weights=weights), batch("llama")
    assert sum(".experts." in key for key in _weights_of(ours)) == 3
    ours.save_pretrained(tmp_path / "quantized")
    loaded = ef.from_pretrained(tmp_path / "quantized")
    assert torch.equal(logits_of(loaded, inputs), logits_of(ours, inputs))


@pytest.mark.usefixtures("_never_dequantized")
@torch.no_grad()
def test_a_compiled_block_runs_experts_that_have_no_interface_on_their_codes():
    ours, inputs = _mixture("Llama4ForCausalLM"), batch("llama")
    theirs, report = copy.deepcopy(ours), ef.accelerate(ours, weights="nf4", config=REFERENCE)
    exact = logits_of(_dequantized_copy(ours, theirs), inputs)
    with no_codegen():
        assert distance(logits_of(ours, inputs), exact) < 2**-5
    assert "matmuls" in report.swapped["model.layers.0"]


@pytest.mark.usefixtures("_never_dequantized")
@torch.no_grad()
def test_experts_may_have_a_norm_ahead_of_their_routing_weights():
    ours = random_model("mixtral", num_hidden_layers=1).bfloat16()
    experts = ours.model.layers[0].mlp.experts
    if not hasattr(experts, "has_post_expert_norm"):
        pytest.skip("this release of transformers has no such experts")
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda y, ids: F.normalize(y) * (1 + ids[:, None])
    ours.set_experts_implementation("batched_mm")
    theirs, _ = copy.deepcopy(ours), ef.accelerate(ours, weights="int8")
    exact = _dequantized_copy(ours, theirs).model.layers[0].mlp.experts
    x, routing = torch.randn(5, 128), (torch.randint(4, (5, 2)), torch.rand(5, 2))
    assert distance(experts(x.bfloat16(), *routing), exact(x, *routing)) < 2**-6


def test_a_router_of_many_experts_is_not_quantized():
    model = _mixture("Llama4ForCausalLM", num_local_experts=128, intermediate_size=8)
    model.model.layers[0].feed_forward.gate = torch.nn.Linear(128, 128).bfloat16()
    ef.accelerate(model, weights="int8")
    assert all("self_attn" in key for key in _weights_of(model))


@pytest.mark.parametrize(
    ("weights", "group_size", "block"),
    [("int4", 32, 32), ("nf4", None, 64), ("int8", None, -1), ("int8", 64, 64), ("fp8", 128, 128)],
)
def test_a_group_size_sets_the_blocks_along_the_inputs(weights, group_size, block):
    model = random_model("gpt-oss", num_hidden_layers=1).bfloat16()
    ef.accelerate(model, weights=weights, group_size=group_size)
    assert model.model.layers[0].self_attn.q_proj.weight.block == (1, block)
    assert model.model.layers[0].mlp.experts.down_proj.block == (block, 1)


@pytest.mark.parametrize(
    ("weights", "group_size"), [(None, 64), ("mxfp4", 32), ("int4", 48), ("nf4", 0), ("int8", "64")]
)
def test_a_bad_group_size_is_refused(weights, group_size):
    with pytest.raises(ValueError, match="group_size"):
        ef.accelerate(torch.nn.Linear(128, 128).bfloat16(), weights=weights, group_size=group_size)


@pytest.mark.usefixtures("_never_dequantized")
def test_a_weight_that_is_quantized_already_runs_on_its_codes_even_in_the_head():
    ours, inputs = random_model("qwen3").bfloat16(), batch("qwen3")
    theirs, codes = copy.deepcopy(ours), ef.quantize(ours.lm_head.weight.detach(), "int4", 32)
    ours.lm_head.weight = torch.nn.Parameter(codes, requires_grad=False)
    report = ef.accelerate(ours)
    losses, gradients = zip(
        step(ours, inputs), step(_dequantized_copy(ours, theirs), inputs), strict=True
    )
    assert distance(*losses) < 2**-8
    assert distance(gradients[0], gradients[1][: -codes.numel()]) < 2**-5
    assert report.swapped["lm_head"] == "its weights, in int4"
