"""`ef.accelerate` with peft's adapters, against the same adapters on an unchanged model."""

import copy

import pytest
import torch
from accelerated import assert_same_step, batch, distance, logits_of, step
from cases.models import random_model
from fine_tuning import (
    FUSED_LOSS,
    accelerate,
    assert_as_accurate,
    assert_compiled,
    assert_fused,
    compiling_at_most,
    compiling_on,
    head_entry,
    layer_entries,
    matmul_count,
    on_each_device,
    on_the_cpu,
)

import epifuse as ef

peft = pytest.importorskip("peft")

TWO_LAYERS = ["v_proj", "down_proj"]  # adapters on few of a block's layers compile sooner


@pytest.fixture(scope="module")
def device(request):
    """The device of some tests, which share their compiled graphs."""
    with compiling_on(request.param):
        yield request.param


def one_block(device="cpu", dtype=torch.bfloat16):
    return random_model("llama", num_hidden_layers=1).to(device, dtype)


def lora(**options):
    """Return the settings of random adapters, which are the same for any copy of a model."""
    options = {"r": 8, "target_modules": TWO_LAYERS, "init_lora_weights": False, **options}
    torch.manual_seed(1)
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


def with_lora(model, **options):
    return peft.get_peft_model(model, lora(**options))


def assert_accurate_step(ours, theirs, inputs):
    models = ours, theirs, copy.deepcopy(theirs).float()
    losses, gradients = zip(*(step(model, inputs) for model in models), strict=True)
    assert distance(losses[0], losses[2]) < 2**-8
    assert_as_accurate(*gradients)


@on_each_device
def test_lora_is_fused_in_either_order_and_after_merging(device):
    theirs = one_block(device)
    early, late = copy.deepcopy(theirs), copy.deepcopy(theirs)
    inputs, longer = batch("llama", device, 21), batch("llama", device, 34)
    early_report = accelerate(early, device)
    assert_accurate_step(early, theirs, inputs)
    without_adapters, plain_count = layer_entries(early_report), matmul_count(early_report)

    early, late, theirs = (
        with_lora(model, target_modules="all-linear") for model in (early, late, theirs)
    )
    late_report = accelerate(late, device)
    for model, report in ((early, early_report), (late, late_report)):
        assert_accurate_step(model, theirs, inputs)
        with compiling_at_most(0, device):
            assert_accurate_step(model, theirs, longer)
        assert_fused(report)
        assert report.left == {}
        assert matmul_count(report) > plain_count
    assert layer_entries(early_report) == layer_entries(late_report)

    early, late, theirs = (
        model.merge_and_unload().requires_grad_() for model in (early, late, theirs)
    )
    for model, report in ((early, early_report), (late, late_report)):
        with compiling_at_most(0, device):
            assert_accurate_step(model, theirs, inputs)
        assert_fused(report)
        assert layer_entries(report) == without_adapters


@on_the_cpu
@torch.no_grad()
def test_each_switch_of_adapters_takes_effect(device):
    theirs, inputs, seen = one_block(dtype=torch.float32), batch("llama"), []
    ours = copy.deepcopy(theirs)
    report = accelerate(ours, device)
    models = with_lora(ours), with_lora(theirs)

    def check(change=lambda _: None, like=None):
        """Assert that the logits are right, and are new unless `like` an earlier call's."""
        for model in models:
            change(model)
        actual, expected = (logits_of(model, inputs) for model in models)
        assert distance(actual, expected) < 1e-5
        assert_compiled(report, head="the model is not training")
        matches = [index for index, old in enumerate(seen) if distance(actual, old) < 1e-4]
        assert matches[:1] == ([] if like is None else [like])
        seen.append(actual)

    check()
    with models[0].disable_adapter(), models[1].disable_adapter():
        check()
    check(like=0)
    check(lambda model: model.add_adapter("other", lora(lora_alpha=24)), like=0)
    check(lambda model: model.set_adapter("other"))
    check(lambda model: model.base_model.model.model.layers[0].mlp.down_proj.set_scale("other", 2))
    check(lambda model: model.set_adapter("default"), like=0)
    check(lambda model: model.merge_adapter(), like=0)
    check(lambda model: model.unmerge_adapter(), like=0)


@on_each_device
def test_checkpointing_repeats_the_adapters_dropout(device):
    model = with_lora(one_block(device), lora_dropout=0.5)
    model.enable_input_require_grads()
    inputs, gradients = {**batch("llama", device, 21), "use_cache": False}, []
    report = accelerate(model, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for seed, is_checkpointed in ((0, False), (0, True), (1, True)):
        model.base_model.model.model.layers[0].gradient_checkpointing = is_checkpointed
        torch.manual_seed(seed)
        gradients.append(step(model.train(), inputs)[1])
        assert_fused(report)
    assert distance(gradients[1], gradients[0]) < 2**-7
    assert distance(gradients[2], gradients[0]) > 0.1


@on_the_cpu
@torch.no_grad()
def test_the_adapters_dropout_is_on_only_in_training(device):
    theirs, inputs = with_lora(one_block(dtype=torch.float32), lora_dropout=0.5), batch("llama")
    ours, losses = copy.deepcopy(theirs), []
    report = accelerate(ours, device)
    for is_training in (False, True):
        for model in (ours, theirs):
            torch.manual_seed(0)
            losses.append(model.train(is_training)(**inputs).loss)
        assert distance(*losses[-2:]) < 1e-5
    assert distance(losses[0], losses[2]) > 1e-4
    assert_compiled(report, head="gradients are disabled")


OTHER_ADAPTERS = {
    "DoRA": lambda: lora(use_dora=True),
    "embeddings": lambda: lora(target_modules=["embed_tokens", *TWO_LAYERS]),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@on_the_cpu
@pytest.mark.parametrize("kind", OTHER_ADAPTERS)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_other_adapters_are_as_accurate(kind, device):
    theirs = peft.get_peft_model(one_block(), OTHER_ADAPTERS[kind]())
    ours = copy.deepcopy(theirs)
    report = accelerate(ours, device)
    assert_accurate_step(ours, theirs, batch("llama", tokens=21))
    assert head_entry(report) == FUSED_LOSS


@pytest.mark.parametrize("is_first", [True, False], ids=["before peft", "after peft"])
@pytest.mark.parametrize("name", ["llama", "qwen3"], ids=["tied", "untied"])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_saved_head_has_its_loss_fused(name, is_first, tmp_path):
    theirs, inputs = random_model(name), batch(name)
    ours, base = copy.deepcopy(theirs), copy.deepcopy(theirs)
    report = is_first and ef.accelerate(ours)
    ours, theirs = (
        with_lora(model, modules_to_save=["lm_head", "embed_tokens", "norm"])
        for model in (ours, theirs)
    )
    report = report or ef.accelerate(ours)
    for model in (ours, theirs):
        model.lm_head.modules_to_save["default"].weight.data *= 2
    assert_same_step(ours, theirs, inputs)
    assert head_entry(report) == FUSED_LOSS
    with ours.disable_adapter():
        assert distance(ours(**inputs).loss, base(**inputs).loss) < 1e-5

    for folder, model in (("ours", ours), ("theirs", theirs)):
        model.save_pretrained(tmp_path / folder, save_embedding_layers=False)
    first, second = (path.read_bytes() for path in tmp_path.glob("*/adapter_model.safetensors"))
    assert first == second
    base_report = ef.accelerate(base)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True)
    assert_same_step(loaded.train(), theirs, inputs)
    assert head_entry(base_report) == FUSED_LOSS

    ours, theirs = (model.merge_and_unload().requires_grad_() for model in (ours, theirs))
    assert_same_step(ours, theirs, inputs)
    assert head_entry(report) == FUSED_LOSS


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_the_head_is_applied_and_the_report_says_what_that_costs():
    theirs, inputs = random_model("qwen3"), batch("qwen3")
    ours = copy.deepcopy(theirs)
    report = ef.accelerate(ours)
    ours, theirs = (with_lora(model, target_modules=["lm_head"]) for model in (ours, theirs))
    assert_same_step(ours, theirs, inputs)
    assert report.left["lm_head"].startswith("it computed the logits")


def test_undo_reaches_the_copies_that_peft_has_made():
    model = random_model("qwen3")
    report = ef.accelerate(model)
    adapted = with_lora(model, modules_to_save=["lm_head", "norm"])
    report.undo()
    assert [name for name, module in adapted.named_modules() if "forward" in vars(module)] == []
    assert type(adapted(**batch("qwen3")).logits) is torch.Tensor
