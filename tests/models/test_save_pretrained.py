"""`save_pretrained` of a model with quantized weights."""

import copy
import io
import json
import pickle
import shutil

import pytest
import torch
from cases.models import random_model, transformers
from quantized_folders import (
    DATA,
    REAL,
    assert_same_bits,
    plain_model,
    quantization_of,
    quantized_names,
)
from safetensors.torch import load_file

import epifuse as ef

TOKENS = torch.arange(1, 25).view(2, 12)
COMPRESSED = "compressed-tensors"


def _schemes(config):
    """What each group says of its weights and inputs, without the settings of calibration."""
    keys = "type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic"
    return {
        str([group["format"], *([(group[side] or {}).get(key) for key in keys] for side in sides)])
        for group in config["config_groups"].values()
        for sides in [("weights", "input_activations")]
    }


@pytest.mark.parametrize("name", REAL)
def test_a_real_folder_is_saved_as_its_tool_wrote_it(name, tmp_path):
    model = ef.from_pretrained(DATA / name)
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    assert_same_bits(ef.from_pretrained(tmp_path), model)

    config, original = quantization_of(tmp_path), quantization_of(DATA / name)
    if original["quant_method"] in ("gptq", "awq"):
        assert (config["quant_method"], config["format"]) == (COMPRESSED, "pack-quantized")
        return
    assert config["quant_method"] == original["quant_method"]
    if name == "bnb-nf4-double":  # its scales are saved in fp32
        return
    if config["quant_method"] == COMPRESSED:
        assert _schemes(config) == _schemes(original)
        assert set(config["ignore"]) >= {each for each in original["ignore"] if "re:" not in each}
        assert config["kv_cache_scheme"] == original["kv_cache_scheme"]
    saved, expected = (load_file(path / "model.safetensors") for path in (tmp_path, DATA / name))
    assert saved.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (saved[key].dtype, saved[key].shape) == (tensor.dtype, tensor.shape), key
        # Neighbouring divisors may have the same reciprocal.
        pair = (1 / saved[key], 1 / tensor) if "weight_global" in key else (saved[key], tensor)
        assert torch.equal(*(each.view(torch.uint8) for each in pair)), key


@pytest.mark.parametrize(
    ("family", "weights", "method"),
    [
        *(("llama", weights, COMPRESSED) for weights in ("int4", "int8", "fp8", "mxfp4", "nvfp4")),
        ("llama", "nf4", "bitsandbytes"),
        ("gpt2", "nf4", "bitsandbytes"),
        ("mixtral", "int4", COMPRESSED),
        ("qwen3-moe", "nvfp4", COMPRESSED),
        ("gemma3-vision", "fp8", COMPRESSED),
        ("gpt2", "int4", "epifuse"),
        ("mixtral", "nf4", "epifuse"),
        ("gpt-oss", "mxfp4", "epifuse"),
    ],
)
def test_an_accelerated_model_loads_again_to_the_same_bits(family, weights, method, tmp_path):
    model = random_model(family).eval()
    for parameter in model.parameters():  # loading leaves the rotary frequencies in fp32
        parameter.data = parameter.data.bfloat16()
    ef.accelerate(model, weights=weights)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert quantization_of(tmp_path)["quant_method"] == method
    loaded = ef.from_pretrained(tmp_path)
    assert_same_bits(loaded, model)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    if method == "epifuse":  # transformers must stop, and not make those layers at random
        with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
            plain_model(tmp_path)


def test_every_global_scale_survives_being_stored_as_a_divisor(tmp_path):
    model = random_model("llama").bfloat16()
    ef.accelerate(model, weights="nvfp4")
    scales = torch.linspace(1.5, 1.99, 200)
    lost = scales[scales.reciprocal().reciprocal() != scales]
    for name, scale in zip(sorted(quantized_names(model)), lost, strict=False):
        model.get_parameter(name).global_scale.copy_(scale)
    model.save_pretrained(tmp_path)
    assert len(lost) > 0
    assert_same_bits(ef.from_pretrained(tmp_path), model)


def test_any_qtensor_is_saved(tmp_path):
    model = random_model("llama").bfloat16()
    mlp = model.model.layers[0].mlp
    for layer, weight in (
        (mlp.gate_proj, ef.sparsify(mlp.gate_proj.weight.detach(), prune=True)),
        (mlp.up_proj, ef.quantize(mlp.up_proj.weight.detach(), "mxfp8", swizzle=True)),
        (mlp.down_proj, ef.quantize(mlp.down_proj.weight.detach(), "e5m2")),
    ):
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    ef.accelerate(model)
    model.save_pretrained(tmp_path)
    loaded = ef.from_pretrained(tmp_path)
    assert_same_bits(loaded, model)
    assert torch.equal(
        loaded.model.layers[0].mlp.gate_proj.weight.positions, mlp.gate_proj.weight.positions
    )


def test_saving_takes_a_state_dict_a_copy_and_an_inner_model(tmp_path):
    model = ef.from_pretrained(DATA / "ct-w4a16-qwen3moe")
    tensors = model.state_dict() | {"model.norm.weight": torch.zeros(256, dtype=torch.bfloat16)}
    keys = [*tensors]
    model.save_pretrained(tmp_path / "a", True, tensors, save_original_format=False)
    assert [*tensors] == keys
    assert not ef.from_pretrained(tmp_path / "a").model.norm.weight.any()

    copy.deepcopy(model).save_pretrained(tmp_path / "b")
    assert_same_bits(ef.from_pretrained(tmp_path / "b"), model)
    model.model.save_pretrained(tmp_path / "c")
    assert_same_bits(ef.from_pretrained(tmp_path / "c"), model.model)


def test_a_model_can_be_saved_over_its_own_folder(tmp_path):
    ef.from_pretrained(DATA / "ct-nvfp4").save_pretrained(tmp_path)
    model = ef.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert_same_bits(model, ef.from_pretrained(DATA / "ct-nvfp4"))
    assert_same_bits(model, ef.from_pretrained(tmp_path))


def test_a_folders_weights_are_saved_quantized_after_an_undo(tmp_path):
    model = ef.from_pretrained(DATA / "ct-fp8-dynamic")
    logits = model(TOKENS).logits
    ef.accelerate(model).undo()
    assert torch.equal(model(TOKENS).logits, logits)
    model.save_pretrained(tmp_path)
    assert_same_bits(ef.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("variant", [None, "small"])
def test_shards_and_a_single_file_replace_each_other(variant, tmp_path):
    model = ef.from_pretrained(DATA / "ct-w4a16")
    for size in "1GB", "200KB", "300KB", "1GB":
        model.model.norm.weight.data *= 2
        model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        assert_same_bits(ef.from_pretrained(tmp_path, variant=variant), model)
    assert len([*tmp_path.glob("model*")]) == 1


@pytest.mark.parametrize("size", ["1GB", "200KB"])
@pytest.mark.parametrize("file", ["model", "gptq_model-4bit-128g"])
def test_a_merged_model_can_be_saved_over_a_gptq_folder(file, size, tmp_path):
    peft = pytest.importorskip("peft")
    folder = shutil.copytree(DATA / "gptq-v1-sym", tmp_path / "model")
    (folder / "quantize_config.json").write_text(json.dumps(quantization_of(folder)))
    (folder / "model.safetensors").rename(folder / f"{file}.safetensors")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(ef.from_pretrained(folder), lora).merge_and_unload()
    model.save_pretrained(folder, max_shard_size=size)
    assert_same_bits(ef.from_pretrained(folder), model)
    assert b"epifuse.hf.pickling" not in pickle.dumps(model)


def test_scales_for_other_runtimes_go_with_their_layers(tmp_path):
    model = ef.from_pretrained(DATA / "ct-nvfp4")
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = torch.nn.Parameter(mlp.up_proj.weight.dequantize())
    mlp.down_proj.load_state_dict({"weight": ef.quantize(mlp.down_proj.weight + 0, "int8", 128)})
    model.save_pretrained(tmp_path)
    keys = [key for key in load_file(tmp_path / "model.safetensors") if "mlp" in key]
    assert [key for key in keys if "input" in key] == [
        "model.layers.0.mlp.gate_proj.input_global_scale"
    ]
    groups = quantization_of(tmp_path)["config_groups"].values()
    assert [each["input_activations"] for each in groups if each["weights"]["type"] == "int"] == [
        None
    ]
    assert_same_bits(ef.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("name", ["ct-fp8-static-kv", "ct-w4a16-qwen3moe", "gptoss-mxfp4"])
def test_a_pickled_copy_runs_and_saves_as_the_model_does(name, tmp_path):
    model = ef.from_pretrained(DATA / name)
    torch.save(pickle.loads(pickle.dumps(model)), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in loaded, copy.deepcopy(loaded), copy.copy(model):
        assert torch.equal(twin(TOKENS).logits, model(TOKENS).logits)
    assert loaded.get_memory_footprint() == model.get_memory_footprint()
    loaded.save_pretrained(tmp_path)
    assert_same_bits(ef.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("name", ["ct-fp8-dynamic", "ct-fp8-static-kv"])
def test_weights_of_another_format_are_not_given_fp8_inputs(name, tmp_path):
    model = ef.from_pretrained(DATA / name)
    source = type(model)(model.config).bfloat16()
    ef.accelerate(source, weights="int8")
    model.load_state_dict(source.state_dict(), strict=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(ef.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_a_cast_keeps_the_static_scales_of_inputs():
    model = ef.from_pretrained(DATA / "ct-fp8-static-kv")
    layer = model.model.layers[0].mlp.up_proj
    layer.input_scale = scale = torch.tensor([1e-8])  # fp16 would make it 0
    torch.testing.assert_close(
        model.half().model.layers[0].mlp.up_proj.input_scale, scale, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("family", "weights"),
    [("llama", "nf4"), ("llama", "fp8"), ("llama", "int4"), ("gpt2", "nf4"), ("gpt2", "int4")],
)
def test_trainer_resumes_a_model_whose_norms_train(family, weights, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in TOKENS]
    options = {"use_cpu": True, "learning_rate": 1e-2, "save_steps": 1, "max_steps": 2}
    first = random_model(family).bfloat16()
    models = first, copy.deepcopy(first)
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-1")), strict=True):
        ef.accelerate(model, weights=weights)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.dim() == 1 and name.endswith("weight"))
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
    assert_same_bits(*models)


@pytest.mark.parametrize("options", [{}, {"dtype": "auto"}, {"torch_dtype": "auto"}])
def test_an_fp32_folder_is_quantized_in_bf16(options, tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    model = ef.from_pretrained(tmp_path, weights="int4", **options)
    assert model.dtype == torch.bfloat16
    assert quantized_names(model)


def test_a_folders_codes_are_not_loaded_as_values():
    model = ef.from_pretrained(DATA / "ct-fp8-dynamic")
    tensors = load_file(DATA / "ct-fp8-dynamic/model.safetensors")
    others = {key: each.flip(0) for key, each in tensors.items() if key.endswith("proj.weight")}
    with pytest.raises(ValueError, match=r"proj\.weight` is torch.float8_e4m3fn"):
        model.load_state_dict(others, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*proj\.weight"):
        model.load_state_dict(tensors)
    assert_same_bits(model, ef.from_pretrained(DATA / "ct-fp8-dynamic"))


def test_an_adapter_is_saved_alone_and_loads_with_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    model = ef.from_pretrained(DATA / "bnb-nf4")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert all("lora" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert not (tmp_path / "config.json").exists()
    assert torch.equal(ef.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_nvfp4_experts_are_saved_with_a_warning_about_transformers(tmp_path):
    model = random_model("qwen3-moe").bfloat16()
    ef.accelerate(model, weights="nvfp4")
    with pytest.warns(UserWarning, match="global scales of NVFP4 experts"):
        model.save_pretrained(tmp_path)
