"""QLoRA by peft's recipe, against the same adapters on the dequantized weights."""

import copy
from unittest import mock

import pytest
import torch
from accelerated import batch, distance, logits_of, step
from backend import REFERENCE
from cases.models import every_expert, random_model, transformers
from dry_run import DryRun
from fine_tuning import assert_as_accurate, assert_fused, compiling_on, on_each_device
from quantized_folders import fp8, write_folder

import epifuse as ef
from epifuse.formats import qtensor_ops
from epifuse.hf.activations import InputScheme, set_input_scheme

peft = pytest.importorskip("peft")

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.fixture
def device(request):
    with compiling_on(request.param):
        yield request.param


def quantized(name="llama", device="cpu", config=None):
    """Return a model in NF4, its report, and a plain model that has the same values."""
    options = {"num_hidden_layers": 1, "num_key_value_heads": 4, **every_expert(name)}
    ours = random_model(name, **options).to(device, torch.bfloat16)
    theirs, report = copy.deepcopy(ours), ef.accelerate(ours, weights="nf4", config=config)
    theirs.load_state_dict(ours.state_dict())
    return ours, report, theirs


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def codes_of(model):
    weights = model.named_parameters()
    return {key: each.codes.clone() for key, each in weights if isinstance(each, ef.QTensor)}


def assert_same_codes(model, codes):
    assert codes
    torch.testing.assert_close(codes_of(model), codes, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("casts_to_fp32", [False, True])
def test_the_usual_recipe_is_fused(device, casts_to_fp32):
    ours, report, theirs = quantized(device=device, config=REFERENCE if device == "cpu" else None)
    ours = peft.prepare_model_for_kbit_training(ours)
    assert ours.is_gradient_checkpointing
    assert {weight.dtype for weight in ours.parameters()} == {torch.bfloat16}
    for weight in ours.parameters() if casts_to_fp32 else ():
        weight.data = weight.data.float()  # as peft does for other quantizers
    layers = "all-linear" if device == "cuda" else ["v_proj", "down_proj"]  # these compile sooner
    ours, theirs = (with_lora(model, target_modules=layers).train() for model in (ours, theirs))
    inputs = batch("llama", device, 21)
    with torch.autocast(device, torch.bfloat16):
        gradients = [step(model, inputs)[1] for model in (ours, theirs)]
    assert_as_accurate(*gradients, step(theirs.float(), inputs)[1])
    assert_fused(report)


def never_dequantized():
    """A context in which PyTorch's operators may not read a QTensor's values."""
    return mock.patch.object(qtensor_ops, "_dense", side_effect=AssertionError("It was expanded."))


@on_each_device
@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
def test_an_adapter_on_experts_is_fused(device, name):
    ours, report, theirs = quantized(name, device, REFERENCE if device == "cpu" else None)
    ours, theirs = (with_lora(model, **EXPERTS).train() for model in (ours, theirs))
    inputs = batch(name, device, 21)
    with never_dequantized():
        gradients = step(ours, inputs)[1]
    assert_as_accurate(gradients, step(theirs, inputs)[1], step(theirs.float(), inputs)[1])
    assert any(key.endswith("experts.base_layer.base_layer") for key in report.swapped), report


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize(
    "targets", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]]
)
def test_an_adapter_on_experts_is_exact_in_fp32(name, targets):
    ours, _, theirs = quantized(name)
    theirs.float().load_state_dict(ours.float().state_dict())
    options = {"target_modules": [], "target_parameters": targets, "r": 3, "lora_alpha": 5}
    ours, theirs = (with_lora(model, **options) for model in (ours, theirs))
    inputs = batch(name)
    with never_dequantized():
        gradients = step(ours, inputs)[1]
    assert distance(gradients, step(theirs, inputs)[1]) < 1e-5
    with ours.disable_adapter(), theirs.disable_adapter():
        assert distance(logits_of(ours, inputs), logits_of(theirs, inputs)) < 1e-5


def test_an_adapter_leaves_the_inputs_of_experts_quantized(tmp_path):
    write_folder(tmp_path, "qwen3-moe", fp8(block=(128, 128)))
    model, inputs = ef.from_pretrained(tmp_path), batch("qwen3-moe")
    with torch.no_grad():
        logits = logits_of(model, inputs)
    model = with_lora(model, **EXPERTS, init_lora_weights=True)
    assert torch.equal(logits_of(model, inputs), logits)
    model(**inputs).logits.float().square().mean().backward()
    assert all(each.grad.any() for key, each in model.named_parameters() if "lora_B" in key)


def test_training_keeps_the_precision_of_a_static_int8_input_of_experts():
    model = random_model("mixtral", num_hidden_layers=1).bfloat16()
    ef.accelerate(model, weights="int8")
    experts, x = model.model.layers[0].mlp.experts, torch.randn(9, 128).bfloat16()
    scheme = InputScheme("int8", "tensor", is_static=True)
    set_input_scheme(experts, scheme, "down_proj", scale=torch.tensor([0.01]))
    routing = torch.arange(18).view(9, 2) % 3, torch.full((9, 2), 2.0**-5).bfloat16()
    expected = experts(x, *routing)
    assert expected.any()
    assert torch.equal(experts(x.requires_grad_(), *routing), expected)


@pytest.mark.parametrize("weights", ["int4", "nf4", "int8", "fp8", "mxfp4", "nvfp4"])
def test_no_kernel_of_a_step_expands_a_weight(weights):
    model = random_model("mixtral", num_hidden_layers=1, num_key_value_heads=4).bfloat16()
    ef.accelerate(model, weights=weights)
    model = with_lora(peft.prepare_model_for_kbit_training(model), **EXPERTS).train()
    with DryRun() as run, never_dequantized():
        step(model, batch("mixtral"))
    assert run.bound
    assert not [name for name in run.bound.values() if "dequantize" in name]


def test_trainer_trains_saves_and_resumes_the_adapter(tmp_path):
    ours, _, theirs = quantized()
    base, inputs = copy.deepcopy(ours), batch("llama")
    ours = with_lora(peft.prepare_model_for_kbit_training(ours), init_lora_weights=True)
    codes, before = codes_of(ours), logits_of(ours, inputs)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(136, (8, 12))]
    options = {"bf16": True, "use_cpu": True, "learning_rate": 4e-2, "save_steps": 1}
    for steps in (1, 2):
        arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=steps, **options)
        trainer = transformers.Trainer(ours, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=steps > 1)
    ours = trainer.accelerator.unwrap_model(ours, keep_fp32_wrapper=False)
    assert_same_codes(ours, codes)
    after = logits_of(ours, inputs)
    assert distance(after, before) > 0.1

    ours.save_pretrained(tmp_path / "adapter")
    for model in base, theirs:
        loaded = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
        assert distance(logits_of(loaded, inputs), after) < 2**-5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mixtral", EXPERTS),
        ("gpt-oss", EXPERTS),
    ],
)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_loses_nothing(name, options, safe_merge):
    ours, _, theirs = quantized(name)
    ours, theirs = (with_lora(model, **options) for model in (ours, theirs))
    inputs, codes = batch(name), codes_of(ours)
    models = ours, theirs, copy.deepcopy(theirs).float()
    assert_as_accurate(*(step(model, inputs)[1] for model in models))
    logits = logits_of(ours, inputs)

    ours.merge_adapter(safe_merge=safe_merge)
    assert distance(logits_of(ours, inputs), logits) < 2**-5
    ours.unmerge_adapter()
    assert_same_codes(ours, codes)
    assert torch.equal(logits_of(ours, inputs), logits)

    merged = (model.merge_and_unload(safe_merge=safe_merge) for model in (ours, theirs))
    states = ({key: item + 0 for key, item in model.state_dict().items()} for model in merged)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_adapters_may_come_before_the_weights_are_quantized():
    model, inputs = with_lora(random_model("llama").bfloat16(), r=128), batch("llama")
    ef.accelerate(model, weights="nf4")
    codes, logits = codes_of(model), logits_of(model, inputs)
    assert all(key.endswith("base_layer.weight") for key in codes)
    model.merge_adapter()
    with model.disable_adapter():  # a call then unmerges
        model(**inputs)
    assert_same_codes(model, codes)
    merged = model.merge_and_unload()
    assert distance(logits_of(merged, inputs), logits) < 2**-5
    ef.accelerate(merged, weights="int4")
    assert len(codes_of(merged)) == len(codes)


def test_a_merge_that_fails_leaves_the_weight_quantized():
    model = with_lora(quantized()[0], target_modules=["q_proj"])
    codes = codes_of(model)
    model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_adapter(safe_merge=True)
    assert_same_codes(model, codes)


def test_unmerging_keeps_a_weight_that_was_loaded_meanwhile():
    model = with_lora(quantized()[0], target_modules=["q_proj"])
    layer = model.model.model.layers[0].self_attn.q_proj
    model.merge_adapter()
    layer.base_layer.load_state_dict({"weight": (loaded := torch.randn(128, 128).bfloat16())})
    model.unmerge_adapter()
    assert distance(layer.weight, loaded - layer.get_delta_weight("default")) < 2**-7


@pytest.mark.parametrize("saved", ["down_proj", "mlp"])
def test_a_quantized_module_to_save_trains_as_a_dense_copy(saved, tmp_path):
    ours, _, theirs = quantized()
    base, inputs = copy.deepcopy(ours), batch("llama")
    options = {"target_modules": ["q_proj"], "modules_to_save": [saved]}
    ours, theirs = (with_lora(model, **options) for model in (ours, theirs))
    codes, models = codes_of(ours), (ours, theirs, copy.deepcopy(theirs).float())
    assert_as_accurate(*(step(model, inputs)[1] for model in models))
    ours(**inputs).logits.float().square().mean().backward()
    torch.optim.SGD([each for each in ours.parameters() if each.requires_grad], 1.0).step()
    assert_same_codes(ours, codes)

    ours.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(logits_of(loaded, inputs), logits_of(ours, inputs))
