"""`ef.accelerate(model, precision="fp8")` on small random models, against an oracle."""

import copy
import warnings

import pytest
import torch
from accelerated import batch, graph_count, step
from cases.models import every_expert, random_model
from fake_fp8 import (
    accelerate_in_fp8,
    assert_errs_as_the_recipe,
    error,
    oracle_of,
    wide_model,
)
from fine_tuning import compiling_on, head_entry, layer_entries, on_each_device, on_the_cpu

import epifuse as ef
from epifuse.arch import Gpu
from epifuse.backend import tally
from epifuse.backend.entry import compile_graph
from epifuse.dispatch.args import precision

transformers = pytest.importorskip("transformers", minversion="5.0")

LLAMA_LAYERS = "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj"


@pytest.fixture
def device(request):
    with compiling_on(request.param):
        yield request.param


def models(name, device, dtype=torch.bfloat16, **options):
    """Return a model, the oracle for it in fp8, and the model in fp32."""
    ours = wide_model(name, **options).to(device, dtype)
    return ours, oracle_of(ours), copy.deepcopy(ours).float()


def assert_steps_as_the_recipe(ours, oracle, exact, inputs):
    (loss, actual), (_, recipe), (exact_loss, expected) = (
        step(model, inputs) for model in (ours, oracle, exact)
    )
    assert error(loss, exact_loss) < 2**-6
    assert_errs_as_the_recipe(actual, recipe, expected)


@on_each_device
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "phi3", "bert"])
def test_a_step_follows_the_recipe(name, device):
    ours, *others = models(name, device)
    state = {key: tensor.clone() for key, tensor in ours.state_dict().items()}
    report = accelerate_in_fp8(ours, device)
    assert_steps_as_the_recipe(ours, *others, batch(name, device, 50))
    count = {"gpt2": 12, "phi3": 12, "bert": 18}.get(name, 21)
    assert str(report).count(f"In fp8: {count} matmuls") == 1, report
    assert "A head is not in fp8" in str(report)
    torch.testing.assert_close(ours.state_dict(), state, rtol=0, atol=0)


@on_each_device
def test_a_block_compiles_once_for_any_length(device):
    ours, *others = models("llama", device)
    report, counts = accelerate_in_fp8(ours, device), []
    for tokens in 50, 9, 131:
        assert_steps_as_the_recipe(ours, *others, batch("llama", device, tokens))
        counts.append(graph_count())
    assert len(set(counts)) == 1
    assert all(f"In fp8: 21 matmuls ({LLAMA_LAYERS})" in text for text in layer_entries(report))
    one = {"input_ids": torch.tensor([[5]], device=device)}
    assert_errs_as_the_recipe(*(model(**one).logits for model in (ours, *others)))


@on_each_device
def test_without_a_config_only_layers_that_gain_run_in_fp8(device):
    ours = wide_model("llama", hidden_size=256, intermediate_size=1024).to(device, torch.bfloat16)
    oracle = oracle_of(ours, lambda weight: 1024 in weight.shape)
    exact, report = copy.deepcopy(ours).float(), ef.accelerate(ours, precision="fp8")
    assert_steps_as_the_recipe(ours, oracle, exact, batch("llama", device, 50))
    assert layer_entries(report)[0].endswith(
        "In fp8: 9 matmuls (gate_proj, up_proj, down_proj). "
        "Not in fp8: q_proj, k_proj, v_proj, o_proj, because it is too small to gain"
    ), report


@on_each_device
def test_a_grad_scaler_accumulates_and_sees_an_overflow(device):
    ours, oracle, exact = models("llama", device, torch.float32)
    accelerate_in_fp8(ours, device)
    batches = [batch("llama", device, tokens) for tokens in (50, 31)]

    def change(model, scale, autocasts):
        start = torch.cat([p.detach().flatten() for p in model.parameters()])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        optimizer.zero_grad()
        for inputs in batches:
            with torch.autocast(device, torch.float16, enabled=autocasts):
                loss = model(**inputs).loss
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        return torch.cat([p.detach().flatten() for p in model.parameters()]) - start

    assert not change(ours, 2.0**40, autocasts=True).any()
    assert_errs_as_the_recipe(*(change(m, 2.0**8, m is ours) for m in (ours, oracle, exact)))
    assert {p.grad.dtype for p in ours.parameters()} == {torch.float32}


@on_each_device
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(device, is_reentrant):
    ours, *others = models("llama", device)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    report = accelerate_in_fp8(ours, device)
    assert_steps_as_the_recipe(ours, *others, batch("llama", device, 50))
    assert all("In fp8: " in text for text in layer_entries(report))


@on_each_device
def test_lora_runs_the_frozen_layers_in_fp8(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    ours = peft.get_peft_model(wide_model("llama").to(device, torch.bfloat16), config)
    others, report = (oracle_of(ours), copy.deepcopy(ours).float()), accelerate_in_fp8(ours, device)
    assert_steps_as_the_recipe(ours, *others, batch("llama", device, 50))
    assert f"In fp8: 14 matmuls ({LLAMA_LAYERS}). Not in fp8: lora_A, lora_B" in str(report)


@on_each_device
def test_experts_run_in_fp8_and_their_router_does_not(device):
    ours = wide_model("mixtral", **every_expert("mixtral")).to(device, torch.bfloat16)
    attention, exact = oracle_of(ours, lambda w: w.shape == (128, 128)), copy.deepcopy(ours).float()
    report, inputs = accelerate_in_fp8(ours, device), batch("mixtral", device, 50)
    actual, partly, expected = (step(model, inputs)[1] for model in (ours, attention, exact))
    assert error(partly, expected) < error(actual, expected) < 2 * error(partly, expected)
    assert "In fp8: the experts, and 12 matmuls" in str(report), report
    assert "because it is an output head or a router" in str(report)


@on_each_device
def test_generate_and_undo_run_the_model_s_own_code(device):
    ours = wide_model("llama").to(device, torch.bfloat16).eval()
    theirs, report = copy.deepcopy(ours), accelerate_in_fp8(ours, device)
    ids, options = batch("llama", device)["input_ids"], {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(ours.generate(ids, **options), theirs.generate(ids, **options))
    assert all(text.endswith("It is not in fp8") for text in layer_entries(report))
    report.undo()
    assert torch.equal(ours(ids).logits, theirs(ids).logits)


@on_the_cpu
def test_generate_stays_in_16_bits_under_the_user_s_compile(device):
    ours = wide_model("llama", num_hidden_layers=1).bfloat16().eval()
    report, ids = accelerate_in_fp8(ours, device), batch("llama")["input_ids"]
    ours.model.layers[0].compile()
    with torch.no_grad():
        ours(ids, use_cache=False)
    assert layer_entries(report)[0].endswith("It is compiled for fp8")
    ours.generate(ids, max_new_tokens=1, use_cache=False)
    assert layer_entries(report)[0].endswith("It is not in fp8")


@on_the_cpu
def test_each_precision_has_its_own_graphs(device):
    ours, _, exact = models("llama", device)
    inputs = batch("llama", device, 50)
    expected = step(exact, inputs)[1]
    for wanted in "fp8", None, "fp8":
        ef.accelerate(ours, precision=wanted, config=ef.Config(route="reference"))
        assert (error(step(ours, inputs)[1], expected) > 0.05) == bool(wanted)


@on_the_cpu
def test_a_layer_that_falls_back_to_python_is_reported(device):
    ours, *_ = models("llama", device)
    ours.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    report = accelerate_in_fp8(ours, device)
    with pytest.warns(UserWarning, match="LlamaMLP does not run in fp8, because `up_proj`") as seen:
        step(ours, batch("llama"))
    assert len([each for each in seen if "fp8" in str(each.message)]) == 1
    assert "not in fp8" in report.left["model.layers.0.mlp"]
    assert "In fp8: 12 matmuls" in report.swapped["model.layers.0.self_attn"]


@on_the_cpu
def test_a_model_in_fp32_is_reported(device):
    ours = wide_model("llama")
    report = accelerate_in_fp8(ours, device)
    with pytest.warns(UserWarning, match="torch.autocast"):
        step(ours, batch("llama"))
    assert f"In fp8: nothing. Not in fp8: {LLAMA_LAYERS}, because it is in float32" in str(report)


@on_each_device
@pytest.mark.parametrize("backend", ["inductor", compile_graph], ids=["inductor", "epifuse"])
def test_the_user_s_own_compile_runs_only_the_accelerated_model_in_fp8(device, backend):
    ours, oracle, exact = models("llama", device, num_hidden_layers=1)
    teacher, inputs = copy.deepcopy(ours), batch("llama", device, 50)
    report = accelerate_in_fp8(ours, device)

    @torch.compile(backend=backend, fullgraph=True)
    def both(inputs):
        return ours(**inputs).loss, teacher(**inputs).loss

    sum(both(inputs)).backward()
    actual, plain = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, teacher))
    expected = step(exact, inputs)[1]
    assert_errs_as_the_recipe(actual, step(oracle, inputs)[1], expected)
    assert error(plain, expected) < error(actual, expected) / 3
    assert layer_entries(report)[0].endswith("It is compiled for fp8")
    assert "not in fp8" in head_entry(report)


@on_the_cpu
def test_the_user_s_graph_follows_a_change_of_precision(device):
    ours, _, exact = models("llama", device, num_hidden_layers=1)
    compiled, inputs = torch.compile(ours), batch("llama", device, 50)
    expected = step(exact, inputs)[1]
    for wanted in None, "fp8", None:
        ef.accelerate(ours, precision=wanted, config=ef.Config(route="reference"))
        assert (error(step(compiled, inputs)[1], expected) > 0.05) == bool(wanted)


@on_the_cpu
@pytest.mark.parametrize("has_a_break", [False, True])
def test_a_compile_that_the_backend_cannot_join_is_reported(device, has_a_break):
    ours, *_ = models("llama", device, num_hidden_layers=1)
    if has_a_break:
        norm = ours.model.layers[0].post_attention_layernorm
        norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    report = accelerate_in_fp8(ours, device)
    with pytest.warns(UserWarning, match="does not run in fp8"):
        torch.compile(ours, backend=compile_graph if has_a_break else "eager")(**batch("llama"))
    assert layer_entries(report)[0].endswith("It is not in fp8")


def test_bad_arguments_are_refused(monkeypatch):
    model = random_model("llama").bfloat16()
    with pytest.raises(ValueError, match="must be 'fp8'"):
        ef.accelerate(model, precision="bf16")
    with pytest.raises(ValueError, match="only one of the two"):
        ef.accelerate(model, weights="fp8", precision="fp8")
    monkeypatch.setattr(precision, "gpu_of", lambda _: Gpu.named("sm_80"))
    with torch._subclasses.FakeTensorMode():
        model = torch.nn.ParameterList([torch.empty(512, 512, device="cuda")])
    with pytest.raises(RuntimeError, match="Hopper"):
        ef.accelerate(model, precision="fp8")


def warnings_of_training(model, inputs):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            model(**inputs)
    return [each for each in seen if "precision='fp8'" in str(each.message)]


def test_training_quantized_weights_warns_once():
    model = random_model("llama").bfloat16()
    ef.accelerate(model, weights="fp8")
    assert not warnings_of_training(model.eval(), batch("llama"))
    with torch.no_grad():
        assert not warnings_of_training(model.train(), batch("llama"))
    assert len(warnings_of_training(model, batch("llama"))) == 1


@pytest.mark.parametrize("part", ["adapters", "the head"])
def test_training_beside_quantized_weights_does_not_warn(part):
    model = random_model("qwen3").bfloat16()
    ef.accelerate(model, weights="fp8")
    if part == "adapters":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj"]))
    else:
        model.model.requires_grad_(False)
    assert not warnings_of_training(model.train(), batch("llama"))


def test_an_earlier_model_does_not_decide_the_order_of_the_layers():
    for names in ["o_proj"], ["q_proj", "o_proj"]:
        earlier = tally.start_tally()
        tally.counters["inductor"].update(tally._FP8 + name for name in names)
        assert [*tally.tally_since(earlier).in_fp8] == names
