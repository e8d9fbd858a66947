"""QLoRA by peft's recipe, against the same adapters on the dequantized weights."""

import copy

import pytest
import torch
from accelerated import batch, distance, logits_of, step
from backend import REFERENCE
from cases.models import every_expert, random_model, transformers
from fine_tuning import assert_as_accurate, assert_fused, compiling_on, on_each_device

import epifuse as ef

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
