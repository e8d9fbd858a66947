"""`ef.from_pretrained`: the folders of the real tools, and other families and schemes."""

import copy
import gc
import json
import shutil
import weakref

import pytest
import torch
from accelerated import distance
from cases.models import every_expert, random_model, transformers
from quantized_folders import (
    DATA,
    LINEAR,
    REAL,
    assert_has_values_of,
    assert_same_bits,
    awq,
    edit_config,
    edit_tensors,
    fp8,
    gptq,
    nvfp4,
    packed,
    plain_model,
    quantization_of,
    quantized_names,
    write_folder,
)
from safetensors.torch import load_file, save_file

import epifuse as ef
from epifuse.hf.activations import InputScheme, input_scheme, set_input_scheme

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENS = torch.arange(1, 25).view(2, 12)
INPUTS = {
    "ct-fp8-block": InputScheme("e4m3", "group"),
    "ct-fp8-dynamic": InputScheme("e4m3", "token"),
    "ct-fp8-static-kv": InputScheme("e4m3", "tensor", is_static=True),
    "ct-w8a8-int8": InputScheme("int8", "token"),
    "ct-mixed": InputScheme("int8", "tensor", is_static=True, is_symmetric=False),
}


def _errors(model, name):
    """The relative error of each token's logits."""
    expected = load_file(DATA / name / "expected.safetensors")
    with torch.no_grad():
        logits = model(expected["input_ids"].to(model.device)).logits.float().cpu()
    return (logits - expected["logits"]).norm(dim=-1) / expected["logits"].norm(dim=-1)


@pytest.mark.parametrize("name", REAL)
def test_a_real_folder_has_its_tools_weights(name):
    model = ef.from_pretrained(DATA / name, dtype=torch.float32)
    assert input_scheme(model.model.layers[0].self_attn.q_proj) == INPUTS.get(name)
    for module in model.modules():
        set_input_scheme(module, None)
    assert _errors(model, name).max() < 0.007  # most tools round their own weights to 16 bits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", REAL)
def test_a_real_folder_runs_on_its_codes(name, device):
    model = ef.from_pretrained(DATA / name, device_map=device)
    assert type(model) is getattr(transformers, model.config.architectures[0])
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    assert not any(model.get_parameter(each).requires_grad for each in quantized_names(model))
    # Double quantization's scales are the only part that grows.
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert held < 1.1 * (DATA / name / "model.safetensors").stat().st_size
    # The median leaves out a token for which rounding has picked another expert.
    assert _errors(model, name).median() < (0.08 if name in INPUTS else 0.02)
    if device == "cpu" or name == "awq-gemm":
        tokens = model.generate(TOKENS.to(device), max_new_tokens=2, min_new_tokens=2)
        assert tokens.shape == (2, 14)


CASES = {
    "gptq v1, asymmetric, act-order": ("llama with biases", gptq(symmetric=False, act_order=True)),
    "gptq v2, 8 bits": ("qwen2", gptq(8, -1, symmetric=False, version=2)),
    "gptq, a shorter last group": ("llama", gptq(size=128)),
    "gptq, Conv1D": ("gpt2", gptq()),
    "gptq, experts in act-order": ("mixtral", gptq(symmetric=False, act_order=True)),
    "awq, fused projections": ("phi3", awq()),
    "awq, experts": ("qwen3-moe", awq()),
    "awq, a vision wrapper": ("gemma3-vision", awq()),
    "fp8 blocks, DeepSeek": ("deepseek-v3", fp8((32, 128))),
    "fp8 blocks that gate and up do not fill": ("mixtral", fp8((128, 128))),
    "fp8, static, experts": ("mixtral", fp8(static=True, scale_name="weight_scale")),
    "nvfp4, experts": ("qwen3-moe", nvfp4()),
    "compressed, act-order": ("llama", packed(act_order=True)),
    "compressed, a vision wrapper": ("gemma3-vision", packed()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_folder_loads_exactly_and_saves_to_the_same_bits(case, tmp_path):
    family, scheme = CASES[case]
    twin = write_folder(tmp_path / "a", family, scheme, **every_expert(family))
    model = ef.from_pretrained(tmp_path / "a")
    assert_has_values_of(model, twin)
    stacks = {name for name, _ in twin.named_parameters() if ".experts." in name}
    assert quantized_names(model) > stacks
    logits = model(TOKENS).logits
    assert distance(logits, twin(TOKENS).logits) < (0.15 if "fp8" in case else 0.03)

    model.save_pretrained(tmp_path / "b")
    again = ef.from_pretrained(tmp_path / "b")
    assert_same_bits(again, model)
    assert torch.equal(again(TOKENS).logits, logits)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", ["gptq, experts in act-order", "nvfp4, experts", "fp8 blocks, DeepSeek"]
)
def test_experts_are_joined_run_and_saved_on_a_gpu(case, tmp_path):
    family, scheme = CASES[case]
    twin = write_folder(tmp_path / "a", family, scheme, **every_expert(family))
    model = ef.from_pretrained(tmp_path / "a", device_map="cuda")
    assert_has_values_of(model, twin)
    with torch.no_grad():
        logits = model(TOKENS.cuda()).logits.cpu()
    assert distance(logits, twin(TOKENS).logits) < (0.15 if "fp8" in case else 0.03)
    model.save_pretrained(tmp_path / "b")
    assert_same_bits(ef.from_pretrained(tmp_path / "b", device_map="cuda"), model)


@pytest.mark.gpu
def test_a_dense_folder_is_quantized_on_a_gpu(tmp_path):
    model = random_model("mixtral").bfloat16()
    model.save_pretrained(tmp_path)
    ef.accelerate(model.cuda(), weights="int4")
    assert_same_bits(ef.from_pretrained(tmp_path, weights="int4", device_map="cuda"), model)


def test_experts_keep_a_static_scale_each(tmp_path):
    write_folder(tmp_path, "mixtral", fp8(static=True))
    tensors, experts = load_file(tmp_path / "model.safetensors"), "model.layers.0.{}.experts"
    stem = experts.format("block_sparse_moe")
    scales = [[tensors[f"{stem}.{i}.w{j}.input_scale"] for j in (1, 3, 2)] for i in range(4)]
    module = ef.from_pretrained(tmp_path).get_submodule(experts.format("mlp"))
    assert torch.equal(module.gate_up_proj_input_scale, torch.tensor(scales)[:, :2].amax(1))
    assert torch.equal(module.down_proj_input_scale, torch.tensor(scales)[:, 2])


def test_gptq_overrides_and_a_quantized_head(tmp_path):
    (usual, config), (wide, _) = gptq(), gptq(8, 32)
    config["dynamic"] = {r"-:.*\.0\..*o_proj": {}, r"+:.*mlp": {"bits": 8, "group_size": 32}}

    def write(name, shape):
        return (wide if "mlp" in name else usual)(name, shape)

    layers = rf"^(?!.*\.0\..*o_proj).*({LINEAR})|lm_head"
    twin = write_folder(tmp_path, "qwen2", (write, config | {"lm_head": True}), layers)
    edit_config(tmp_path, tie_word_embeddings=True)  # as the model was before it was quantized
    model = ef.from_pretrained(tmp_path)
    assert_has_values_of(model, twin)
    assert model.model.layers[1].mlp.up_proj.weight.format == "int8"
    assert "model.layers.0.self_attn.o_proj.weight" not in quantized_names(model)
    assert "lm_head.weight" in quantized_names(model)
    model.tie_weights()
    assert_has_values_of(model, twin)
    assert distance(model(TOKENS).logits, twin(TOKENS).logits) < 0.03


def test_a_folder_as_auto_gptq_wrote_it(tmp_path):
    twin = write_folder(tmp_path, "llama", gptq())
    settings = {"bits": 4, "group_size": 64, "desc_act": False, "model_file_base_name": None}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    edit_config(tmp_path, quantization_config=None)
    edit_tensors(tmp_path, {"model.layers.0.mlp.up_proj.bias": torch.zeros(192)})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    model = ef.from_pretrained(tmp_path)
    assert_has_values_of(model, twin)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(ef.from_pretrained(tmp_path / "saved"), model)


def test_a_setting_that_only_gptqs_own_file_has(tmp_path):
    write, config = gptq(symmetric=False, version=2)
    settings = {"checkpoint_format": config.pop("checkpoint_format"), "group_size": 32}
    twin = write_folder(tmp_path, "llama", (write, config))
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert_has_values_of(ef.from_pretrained(tmp_path), twin)


def test_a_vision_tower_that_the_config_does_not_mention(tmp_path):
    write, config = packed()
    twin = write_folder(tmp_path, "gemma3-vision", (write, config | {"ignore": []}), "lang.*proj$")
    assert_has_values_of(ef.from_pretrained(tmp_path), twin)


def test_a_quantized_embedding_that_the_head_shares(tmp_path):
    twin = write_folder(tmp_path, "llama", packed(), "embed_tokens")
    config = quantization_of(tmp_path)
    config["config_groups"]["group_0"]["targets"] = ["Embedding"]
    edit_config(tmp_path, quantization_config=config)
    model = ef.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert distance(model(TOKENS).logits, twin(TOKENS).logits) < 0.01
    model.save_pretrained(tmp_path)
    assert_same_bits(ef.from_pretrained(tmp_path), model)


def test_a_pickled_folder(tmp_path):
    twin = write_folder(tmp_path, "llama", awq())
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_has_values_of(ef.from_pretrained(tmp_path), twin)


def test_a_weight_whose_tensors_are_in_different_shards(tmp_path):
    twin = write_folder(tmp_path, "mixtral", gptq())
    tensors = load_file(tmp_path / "model.safetensors")
    shards = {key: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({key: tensors[key] for key in shards if shards[key] == shard}, tmp_path / shard)
    index = json.dumps({"metadata": {}, "weight_map": shards})
    (tmp_path / "model.safetensors.index.json").write_text(index)
    (tmp_path / "model.safetensors").unlink()
    assert_has_values_of(ef.from_pretrained(tmp_path), twin)

    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-00002-of-00003"):
        ef.from_pretrained(tmp_path)


def _split_experts(path, is_transposed, scheme):
    """Quantize each stack of experts as single layers, and return the values that they have."""
    changes, stacks = {}, {}
    for key, stack in load_file(path / "model.safetensors").items():
        if stack.dim() == 3 and ".experts." in key:
            stem, kind = key.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            rows, columns = (stack.mT if is_transposed else stack).shape[1:]
            changes[key], values = None, []
            for name in (f"{stem}.{i}.{part}" for i in range(len(stack)) for part in parts):
                matrix, tensors = scheme[0](name, (rows // len(parts), columns))
                changes |= {f"{name}.{part}": each.contiguous() for part, each in tensors.items()}
                values.append(matrix.bfloat16())
            stacks[key] = torch.cat(values).view(-1, rows, columns)
    edit_tensors(path, changes)
    edit_config(path, quantization_config=scheme[1])
    return {key: stack.mT if is_transposed else stack for key, stack in stacks.items()}


@pytest.mark.parametrize("family", ["qwen3-vl-moe", "llama4"])
def test_single_experts_where_a_dense_folder_has_stacks(family, tmp_path):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 32}
    sizes |= {"vocab_size": 136, "num_key_value_heads": 2, "intermediate_size": 64}
    if family == "llama4":
        config = transformers.Llama4TextConfig(
            **sizes, num_local_experts=3, intermediate_size_mlp=64
        )
        twin = transformers.Llama4ForCausalLM(config)
    else:
        sizes |= {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 192}
        twin = transformers.Qwen3VLMoeTextModel(transformers.Qwen3VLMoeTextConfig(**sizes))
    twin.bfloat16().eval().save_pretrained(tmp_path, save_original_format=False)
    stacks = _split_experts(tmp_path, family == "llama4", gptq())
    twin.load_state_dict(stacks, strict=False)
    model = ef.from_pretrained(tmp_path)
    assert len(quantized_names(model)) == (9 if family == "llama4" else 2)
    assert distance(model(TOKENS)[0], twin(TOKENS)[0]) < 0.02
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(ef.from_pretrained(tmp_path / "saved"), model)


def test_a_stack_of_fp8_experts_that_is_stored_transposed(tmp_path):
    text = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 136}
    text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    text |= {"num_key_value_heads": 2, "head_dim": 32}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    twin = transformers.Qwen3VLMoeForConditionalGeneration(config).bfloat16()
    twin.save_pretrained(tmp_path)
    (write, quantization), changes = fp8((128, 128)), {}
    for name, stack in twin.named_parameters():
        if ".experts." in name:
            values, layers = zip(*(write(name, (*stack.shape[1:],)) for _ in stack), strict=True)
            stack.data = torch.stack(values).bfloat16()
            for key, part in ((name, "weight"), (f"{name}_scale_inv", "weight_scale_inv")):
                changes[key] = torch.stack([layer[part] for layer in layers]).mT.contiguous()
    edit_tensors(tmp_path, changes)
    edit_config(tmp_path, quantization_config=quantization)
    model = ef.from_pretrained(tmp_path)
    assert_has_values_of(model, twin)
    assert [model.get_parameter(name).axis for name in quantized_names(model)] == [-1, -1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"weights": "int4", "group_size": 64}),
        ("mixtral", {"weights": "nvfp4"}),
        ("gpt2", {"weights": "nf4"}),
        ("gpt-oss", {"weights": "fp8"}),
        ("gemma3-vision", {"weights": "int8"}),
        ("qwen3", {}),
    ],
)
def test_a_dense_folder_is_quantized_as_accelerate_would(family, options, tmp_path):
    model = random_model(family).bfloat16().eval()
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    loaded = ef.from_pretrained(tmp_path, **options, config=ef.Config(), fuse_loss=False)
    ef.accelerate(model, **options)
    assert bool(quantized_names(loaded)) == bool(options)
    assert_same_bits(loaded, model)


def test_an_fp32_folder_is_quantized_in_bf16(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    assert ef.from_pretrained(tmp_path, weights="int4").dtype == torch.bfloat16
    assert ef.from_pretrained(tmp_path).dtype == torch.float32
    with pytest.raises(ValueError, match="No weight can be quantized"):
        ef.from_pretrained(tmp_path, weights="int4", dtype=torch.float32)


def test_transformers_takes_the_other_arguments(tmp_path):
    write_folder(tmp_path / "inner", "llama", awq())
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path / "inner")
    options = {"dtype": "float16", "attn_implementation": "eager", "num_hidden_layers": 1}
    model, info = ef.from_pretrained(
        tmp_path, subfolder="inner", output_loading_info=True, **options
    )
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert (model.config._attn_implementation, len(model.model.layers)) == ("eager", 1)
    assert model.generation_config.max_new_tokens == 7
    assert not model.training
    assert not info["missing_keys"]
    assert info["unexpected_keys"]


def test_a_folder_with_its_own_code(tmp_path, monkeypatch):
    twin = write_folder(tmp_path / "folder", "llama", awq())
    (tmp_path / "folder" / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(
        tmp_path / "folder", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes
    )
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "transformers_modules").mkdir()
    with pytest.raises(ValueError, match="trust_remote_code"):
        ef.from_pretrained(tmp_path / "folder", trust_remote_code=False)
    model = ef.from_pretrained(tmp_path / "folder", trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    assert_has_values_of(model, twin)


def test_plain_loading_is_unchanged_and_nothing_keeps_the_model(tmp_path):
    dense = random_model("llama")
    dense.save_pretrained(tmp_path)
    methods = copy.copy(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING)
    model = ef.from_pretrained(DATA / "awq-gemm")
    assert getattr(model, "hf_quantizer", None) is None  # one could stop `generate` from compiling
    assert methods == transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    assert_same_bits(plain_model(tmp_path), dense)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_device_map_counts_the_quantized_sizes():
    size = (DATA / "ct-w4a16" / "model.safetensors").stat().st_size
    model = ef.from_pretrained(DATA / "ct-w4a16", device_map="auto", max_memory={"cpu": 2 * size})
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [gptq(), fp8(static=True)], ids=["gptq", "fp8"])
def test_offloaded_layers_run_and_save_their_codes(device, scheme, tmp_path):
    write_folder(tmp_path / "a", "mixtral", scheme, **every_expert("mixtral"))
    whole = ef.from_pretrained(tmp_path / "a")
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], device)
    device_map |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
    with pytest.raises(ValueError, match="offload_folder"):
        ef.from_pretrained(tmp_path / "a", device_map=dict(device_map))
    model = ef.from_pretrained(tmp_path / "a", device_map=device_map, offload_folder=tmp_path / "o")
    assert device_map["model.layers.1"] == "disk"
    assert quantized_names(model) == quantized_names(whole)
    assert (tmp_path / "o" / "model.layers.1.mlp.experts.down_proj.safetensors").exists()
    with torch.no_grad():
        logits, expected = model(TOKENS.to(device)).logits.cpu(), whole(TOKENS).logits
    assert distance(logits, expected) <= (0 if device == "cpu" else 0.1)
    model.save_pretrained(tmp_path / "b")
    assert_same_bits(ef.from_pretrained(tmp_path / "b"), whole)


def _copy(name, path):
    return shutil.copytree(DATA / name, path / name)


def _changed(config, changes):
    """Return `config` with `changes`, whose keys are paths with dots."""
    for path, value in changes.items():
        *parents, key = path.split(".")
        holder = config
        for parent in parents:
            holder = holder[parent]
        holder[key] = value
    return config


WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq-gemm", {"quant_method": "aqlm"}, "quant_method='aqlm' is not supported"),
        ("awq-gemm", {"version": "gemv"}, "version='gemv' is not supported"),
        ("awq-gemm", {"group_size": 64}, r"proj\.weight`.*group_size=64"),
        ("awq-gemm", {"modules_to_not_convert": ["k_proj"]}, r"k_proj\.weight`.*not_convert"),
        ("awq-gemm", {"quant_method": "gptq"}, r"proj\.weight`.*`qweight`"),
        ("awq-gemm", {"quant_method": "mxfp4"}, "no weight in that layout"),
        ("gptq-v1-sym", {"bits": 3}, "bits=3 is not supported"),
        ("gptq-v1-sym", {"bits": 8}, r"proj\.weight`.*bits=8"),
        ("gptq-v1-sym", {"group_size": 32}, r"proj\.weight`.*group_size=32"),
        ("gptq-v1-sym", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq-v1-sym", {"checkpoint_format": "gptq_v2"}, r"proj\.weight`.*sym=True"),
        ("gptq-v1-sym", {"dynamic": {"-:.*v_proj": {}}}, r"v_proj\.weight`.*`dynamic`"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "'fp4' is not supported"),
        ("bnb-nf4", {"load_in_8bit": True}, "load_in_8bit=True is not supported"),
        ("ct-w4a16", {f"{WEIGHTS}.num_bits": 2}, "num_bits=2 is not supported"),
        ("ct-w4a16", {f"{WEIGHTS}.num_bits": 8}, r"proj\.weight`.*num_bits=8"),
        ("ct-w4a16", {f"{WEIGHTS}.group_size": 64}, r"proj\.weight`.*`weight_scale`"),
        ("ct-w4a16", {f"{WEIGHTS}.symmetric": False}, r"proj\.weight_zero_point` is missing"),
        ("ct-w4a16", {"config_groups.group_0.targets": ["re:.*mlp"]}, "none of the `config_gr"),
        ("ct-w4a16", {"ignore": ["lm_head", "re:.*o_proj"]}, r"o_proj\.weight`.*`ignore`"),
        ("ct-mixed", {"ignore": []}, r"o_proj\.weight`.*no `weight_scale`"),
        ("ct-w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w8a8-int8", {f"{WEIGHTS}.type": "float"}, r"proj\.weight`.*type='float'"),
        ("ct-fp8-dynamic", {f"{WEIGHTS}.strategy": "tensor"}, r"proj\.weight`.*'tensor'"),
        ("ct-fp8-block", {f"{WEIGHTS}.block_structure": [64, 64]}, r"proj\.weight`.*\(64, 64\)"),
    ],
)
def test_a_config_that_is_unsupported_or_contradicted_is_named(name, changes, message, tmp_path):
    path = _copy(name, tmp_path)
    edit_config(path, quantization_config=_changed(quantization_of(path), changes))
    with pytest.raises(ValueError, match=message):
        ef.from_pretrained(path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq-gemm", {"intermediate_size": 512}, r"proj\.weight`.*needs \(.*512"),
        ("awq-gemm", {"vocab_size": 64}, r"(embed_tokens|lm_head)\.weight`.*needs \(64, 256\)"),
        ("awq-gemm", {"num_hidden_layers": 5}, r"has no `model\.layers\.\d\."),
        ("awq-gemm", {"num_hidden_layers": 0}, "no weight in that layout"),
        ("awq-gemm", {"quantization_config": None}, r"has no `model\.layers\.0\."),
        ("ct-fp8-dynamic", {"quantization_config": None}, r"has `model\.layers\.0\..*weight_scale"),
        ("ct-fp8-static-kv", {"attention_bias": False}, r"has `model\.layers\.0\..*\.bias`"),
    ],
)
def test_a_model_that_the_tensors_do_not_fit_is_named(name, changes, message, tmp_path):
    edit_config(path := _copy(name, tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        ef.from_pretrained(path)


MLP = "model.layers.0.mlp"


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("awq-gemm", ["model.norm.weight"], None),
        ("awq-gemm", [f"{MLP}.up_proj.qzeros"], None),
        ("gptq-v1-sym", [f"{MLP}.up_proj.qweight"], None),
        ("bnb-nf4", [f"{MLP}.up_proj.weight.absmax"], None),
        ("bnb-nf4-double", [f"{MLP}.up_proj.weight.nested_absmax"], None),
        ("ct-w4a16", [f"{MLP}.up_proj.weight_packed"], None),
        ("ct-nvfp4", [f"{MLP}.up_proj.weight_global_scale"], None),
        ("ct-fp8-block", [f"{MLP}.up_proj.weight_scale"], None),
        ("ct-fp8-static-kv", [f"{MLP}.up_proj.input_scale"], None),
        ("gptoss-mxfp4", [f"{MLP}.experts.down_proj_scales"], None),
        (
            "ct-w4a16-qwen3moe",
            [f"{MLP}.experts.2.up_proj.weight_{part}" for part in ("packed", "scale", "shape")],
            f"{MLP}.experts.2.up_proj.weight",
        ),
    ],
)
def test_a_missing_tensor_is_named(name, keys, message, tmp_path):
    edit_tensors(path := _copy(name, tmp_path), dict.fromkeys(keys))
    with pytest.raises(ValueError, match=f"`{message or keys[0]}`"):
        ef.from_pretrained(path)


@pytest.mark.parametrize(
    "key",
    [f"{MLP}.up_proj.bias", f"{MLP}.act_fn.scales", "model.layers.7.input_layernorm.weight"],
)
def test_a_tensor_that_would_be_left_out_is_named(key, tmp_path):
    edit_tensors(path := _copy("awq-gemm", tmp_path), {key: torch.ones(384)})
    with pytest.raises(ValueError, match=f"`{key}`"):
        ef.from_pretrained(path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        ef.from_pretrained(tmp_path / "absent")


def test_experts_that_cannot_share_a_parameter_are_named(tmp_path):
    (usual, config), (wide, _) = gptq(), gptq(8)
    config["dynamic"] = {r"+:.*experts\.1\.w2": {"bits": 8}}

    def write(name, shape):
        return (wide if name.endswith("experts.1.w2") else usual)(name, shape)

    write_folder(tmp_path, "mixtral", (write, config))
    with pytest.raises(ValueError, match=r"experts\.down_proj`.*formats differ"):
        ef.from_pretrained(tmp_path)


def test_a_truncated_shard_is_named(tmp_path):
    shard = _copy("awq-gemm", tmp_path) / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        ef.from_pretrained(shard.parent)


def test_a_dense_folder_with_a_missing_tensor_is_refused(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{MLP}.up_proj.weight": None})
    for options in ({}, {"weights": "int4"}):
        with pytest.raises(ValueError, match=f"`{MLP}.up_proj.weight`"):
            ef.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int4"}, "quantized already, by awq"),
        ({"weights": "int3"}, "weights='int3'"),
        ({"precision": "fp8"}, "frozen"),
        ({"quantization_config": {"quant_method": "awq"}}, "takes no `quantization_config`"),
        ({"tp_plan": "auto"}, "takes no `tp_plan`"),
    ],
)
def test_arguments_that_do_not_suit_a_quantized_folder(options, message):
    with pytest.raises(ValueError, match=message):
        ef.from_pretrained(DATA / "awq-gemm", **options)
