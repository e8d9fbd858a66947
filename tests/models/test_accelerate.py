"""`ef.accelerate` on small random models of transformers, against the unchanged models."""

import contextlib
import copy
import functools
import inspect
import pkgutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerated import (
    accelerated_and_original,
    assert_same_step,
    batch,
    distance,
    graph_count,
    logits_of,
    no_codegen,
    step,
)
from backend import REFERENCE
from cases.models import MODELS, every_expert, random_model
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef

transformers = pytest.importorskip("transformers", minversion="5.0")

BLOCK = "model.layers.0"
compiled_and_original = functools.partial(accelerated_and_original, compiles=True)


@pytest.fixture(autouse=True)
def _interpreted(request):
    if request.node.get_closest_marker("gpu") or "hopper" in request.fixturenames:
        yield
    else:
        with no_codegen():
            yield


def assert_as_near_to_fp32(ours, theirs, inputs):
    """Compare a 16-bit model's gradients and logits with those of the unchanged one."""
    exact = copy.deepcopy(theirs).float()
    narrow = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    wide = {key: x.float() if x.is_floating_point() else x for key, x in narrow.items()}
    calls = (ours, narrow), (theirs, narrow), (exact, wide)
    actual, plain, expected = (step(*call)[1] for call in calls)
    assert distance(actual, expected) < 1.2 * distance(plain, expected)
    return calls


def assert_blocks_are_fused(model, report):
    blocks = [
        name
        for name, module in model.named_modules()
        if isinstance(module, transformers.GradientCheckpointingLayer)
    ]
    assert blocks
    assert all("matmuls" in report.swapped.get(name, "") for name in blocks), report


@pytest.mark.parametrize("name", MODELS)
def test_any_family_is_fused_and_as_accurate(name):
    ours, theirs, report = compiled_and_original(name, torch.bfloat16, **every_expert(name))
    assert_as_near_to_fp32(ours, theirs, batch(name))
    assert_blocks_are_fused(ours, report)
    assert name == "vit" or any("without the logits" in text for text in report.swapped.values())
    assert ("experts" in str(report)) == bool(every_expert(name))


@pytest.mark.parametrize("name", MODELS)
def test_any_family_is_as_accurate_on_a_gpu(hopper, name):
    ours, theirs, report = accelerated_and_original(
        name, torch.bfloat16, "cuda", **every_expert(name)
    )
    ef.accelerate(ours, config=ef.Config(route="hopper"))  # so that small matmuls fuse too
    for tokens in (70, 43):
        assert_as_near_to_fp32(ours, theirs, batch(name, "cuda", tokens))
    assert_blocks_are_fused(ours, report)


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "bert"])
def test_inference_is_as_accurate_on_a_gpu(hopper, name):
    ours, theirs, report = accelerated_and_original(
        name, torch.bfloat16, "cuda", **every_expert(name)
    )
    models, inputs = (ours, theirs, copy.deepcopy(theirs).float()), batch(name, "cuda", 70)
    with torch.inference_mode():
        actual, plain, expected = (logits_of(model, inputs) for model in models)
    assert distance(actual, expected) < 1.2 * distance(plain, expected)
    assert_blocks_are_fused(ours, report)


@pytest.mark.parametrize("name", MODELS)
def test_a_cpu_runs_the_models_own_blocks_and_fuses_the_loss(name):
    (ours, theirs, report), graphs = accelerated_and_original(name), graph_count()
    assert_same_step(ours, theirs, batch(name))
    assert graph_count() == graphs
    assert "its input is on cpu, and not on a GPU" in report.left.values()


@pytest.mark.parametrize("name", ["llama", "gpt2", "whisper"])
def test_layers_lengths_and_equal_models_share_their_graphs(name):
    def run(layers, tokens):
        depth = {"decoder_layers" if name == "whisper" else "num_hidden_layers": layers}
        ours, theirs, report = compiled_and_original(name, **depth)
        inputs = batch(name, tokens=tokens)
        assert_same_step(ours, theirs, inputs)
        caches = [model(**inputs, use_cache=True).past_key_values for model in (ours, theirs)]
        for actual, expected in zip(*caches, strict=True):
            assert distance(actual[0], expected[0]) < 1e-5
        assert "compile" not in str(report).replace("Inductor compiles it", "")
        return graph_count()

    first = run(1, 9)
    assert all(run(2 + index % 2, 10 + index) == first for index in range(10))


@torch.no_grad()
def test_layers_share_a_graph_if_their_index_has_another_name():
    sizes = {"vocab_size": 136, "hidden_size": 64, "num_layers": 3, "num_heads": 2}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global"], 3]])
    ours, ids = transformers.GPTNeoModel(config).eval(), batch("llama")["input_ids"]
    expected, graphs = ours(ids).past_key_values, graph_count()
    ef.accelerate(ours, config=REFERENCE)
    for actual, layer in zip(ours(ids).past_key_values, expected, strict=True):
        assert distance(actual[0], layer[0]) < 1e-5
    assert graph_count() - graphs == 1


def test_frozen_embeddings_give_the_first_layer_no_graph_of_its_own():
    (ours, theirs, _), inputs = compiled_and_original("llama"), batch("llama")
    step(ours, inputs)
    graphs = graph_count()
    for model in (ours, theirs):
        model.model.embed_tokens.requires_grad_(False)
    assert_same_step(ours, theirs, inputs)
    assert graph_count() == graphs
    assert not ours.requires_grad_(False)(**inputs).loss.requires_grad


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "t5"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_stays_and_compiles_nothing(name, cache):
    inputs = {key: tensor for key, tensor in batch(name).items() if key != "labels"}
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    (*models, report), graphs = compiled_and_original(name), graph_count()
    ours, theirs = (model.eval().generate(**inputs, **options, pad_token_id=0) for model in models)
    assert torch.equal(ours, theirs)
    assert graph_count() == graphs
    assert "`generate` runs the model's own code" in report.left.values()


@pytest.mark.parametrize("kind", ["static", "dynamic", "growing"])
@torch.no_grad()
def test_a_loop_of_ones_own_continues_from_its_cache(kind):
    *models, report = compiled_and_original("mistral", num_hidden_layers=3)
    ids, outcomes, graphs = batch("mistral")["input_ids"], [], graph_count()
    for model in models:
        cache = {
            "static": transformers.StaticCache(model.config, 16),
            "dynamic": transformers.DynamicCache(config=model.config),
            "growing": transformers.DynamicCache(),
        }[kind]
        pieces = ids.split([2, *[1] * 7], 1)
        outcomes.append(torch.cat([model(x, past_key_values=cache).logits for x in pieces], 1))
        assert type(cache.layers) is list
    assert distance(*outcomes) < 1e-5
    assert graph_count() - graphs < 12
    assert "Dynamo" not in str(report)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_hidden_states_and_attentions_stay(name):
    asked = {**batch(name), "output_hidden_states": True, "output_attentions": True}
    *models, _ = compiled_and_original(name, attn_implementation="eager")
    actual, expected = (model.eval()(**asked) for model in models)
    for key in ("hidden_states", "attentions"):
        assert distance(torch.stack(actual[key]), torch.stack(expected[key])) < 1e-5


@torch.no_grad()
def test_asking_for_hidden_states_leaves_the_blocks_whole():
    *models, report = compiled_and_original("llama", attn_implementation="eager")
    inputs, graphs = batch("llama"), graph_count()
    for key in ("hidden_states", "logits", "attentions"):
        asked = {} if key == "logits" else {f"output_{key}": True}
        actual, expected = (torch.stack([*model(**inputs, **asked)[key]]) for model in models)
        assert distance(actual, expected) < 1e-5
        if key != "attentions":
            assert report.left[BLOCK].startswith("Inductor compiles it")
        if key == "hidden_states":
            assert graph_count() - graphs == 2  # a layer's, and the last norm's
    assert report.left[BLOCK].startswith("a call has asked for the output of `self_attn`")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_routers_loss_stays(is_checkpointed):
    ours, theirs, report = compiled_and_original("mixtral", output_router_logits=True)
    if is_checkpointed:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(ours, theirs, batch("mixtral"))
    assert report.swapped[f"{BLOCK}.mlp.experts"] == "the experts' grouped matmuls"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_with_two_lengths_in_one_backward_pass(is_reentrant):
    ours, theirs, report = compiled_and_original("llama", torch.bfloat16)
    exact, batches = copy.deepcopy(theirs).float(), [batch("llama", tokens=n) for n in (9, 14)]
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    for model in (ours, theirs, exact):
        sum(model(**inputs).loss for inputs in batches).backward()
    actual, plain, expected = (
        torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (ours, theirs, exact)
    )
    assert distance(actual, expected) < 1.2 * distance(plain, expected)
    assert_blocks_are_fused(ours, report)


def test_a_checkpoint_runs_its_own_graph_again_and_not_a_later_one():
    class Summing(torch.nn.Linear):
        def forward(self, x):  # a graph saves a sum of many rows, but not of few
            x = super().forward(x)
            return (x * x.square().sum(2, keepdim=True).sin()) @ self.weight

    ours, inputs = Summing(16, 16), [torch.randn(2, 3, rows, 16) / 8 for rows in (2, 30)]
    theirs, graphs = copy.deepcopy(ours), graph_count()
    ef.accelerate(ours, config=REFERENCE)
    for model in (ours, theirs):
        sum(checkpoint(model, x, use_reentrant=False).sum() for x in inputs).backward()
    assert graph_count() - graphs == 2
    assert distance(ours.weight.grad, theirs.weight.grad) < 1e-5


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("watcher", ["hook", "global hook", "mode"])
def test_a_checkpoint_repeats_a_forward_pass_that_alone_was_watched(watcher, is_reentrant):
    options = {"attention_dropout": 0.5, "attn_implementation": "eager", "num_hidden_layers": 1}
    ours, theirs, _ = compiled_and_original("llama", **options)
    inputs, gradients = batch("llama"), []
    for model in (ours, theirs):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        with contextlib.ExitStack() as watching:
            if watcher == "hook":
                projection = model.model.layers[0].self_attn.q_proj
                watching.enter_context(projection.register_forward_hook(_ignore))
            elif watcher == "global hook":
                watching.enter_context(register_module_forward_hook(_ignore))
            else:
                watching.enter_context(FlopCounterMode(display=False))
            torch.manual_seed(0)
            loss = model(**inputs).loss
        loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert distance(*gradients) < 1e-5


def _ignore(*_):
    pass


def test_a_later_step_may_retain_its_graph():
    (ours, theirs, _), inputs = compiled_and_original("llama"), batch("llama")
    for model in (ours, theirs):
        step(model, inputs)
        loss = model(**inputs).loss
        loss.backward(retain_graph=True)
        loss.backward()
    assert distance(ours.lm_head.weight.grad, theirs.lm_head.weight.grad) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_residual_keeps_the_dtype_that_the_models_code_gives_it(device):
    ours, theirs, _ = accelerated_and_original(
        "llama", torch.bfloat16, device, compiles=device == "cpu", tie_word_embeddings=False
    )
    inputs, outputs = batch("llama", device), []
    for model in (ours, theirs):
        model.model.embed_tokens.weight.data[:, 0] = 1e5
        for layer in model.model.layers:
            layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    with torch.autocast(device, torch.float16), torch.no_grad():
        actual, expected = (logits_of(model, inputs) for model in (ours, theirs))
    assert [output.dtype for output in outputs] == [torch.float32] * 4
    assert distance(actual, expected) < 2**-7


def test_dropout_is_on_only_in_training():
    (ours, theirs, _), inputs = compiled_and_original("gpt2", resid_pdrop=1.0), batch("gpt2")
    for training in (True, False):
        losses = [model.train(training)(**inputs).loss for model in (ours, theirs)]
        assert distance(*losses) < 1e-5


def test_under_the_users_compile_the_backend_takes_the_whole_graph():
    ours, theirs, report = compiled_and_original("llama", torch.bfloat16, num_hidden_layers=1)
    counts, graphs = torch._dynamo.utils.counters["inductor"], graph_count()
    fused = counts["epifuse_fused"]
    ours.compile(fullgraph=True)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        assert_as_near_to_fp32(ours, theirs, batch("llama"))
    assert (graph_count() - graphs, counts["epifuse_fused"] - fused) == (1, 23)
    assert "your own torch.compile" in report.swapped[BLOCK]


def test_a_later_hook_sees_and_changes_what_it_did():
    ours, theirs, report = compiled_and_original("llama", torch.bfloat16, num_hidden_layers=1)
    inputs, calls = batch("llama"), []
    ours(**inputs)

    def doubled(module, inputs, output):
        calls.append(module)
        return 2 * output

    hooks = [
        model.model.layers[0].mlp.up_proj.register_forward_hook(doubled) for model in (ours, theirs)
    ]
    assert_as_near_to_fp32(ours, theirs, inputs)
    assert len(calls) == 3
    assert report.left[BLOCK] == "`mlp.up_proj` has a hook, so it is compiled in parts"
    assert "matmuls" in report.swapped[f"{BLOCK}.self_attn"]
    for hook in hooks:
        hook.remove()
    ours(**inputs)
    assert report.left == {}


@torch.no_grad()
def test_a_later_hook_for_all_modules_sees_each_of_them():
    (ours, theirs, report), inputs, seen = compiled_and_original("llama"), batch("llama"), ([], [])
    ours(**inputs)
    for model, kinds in zip((ours, theirs), seen, strict=True):
        with register_module_forward_hook(lambda each, *_, to=kinds: to.append(type(each))):
            model(**inputs)
    assert seen[0] == seen[1]
    assert report.left[BLOCK] == "a hook is registered for all modules"


@torch.no_grad()
def test_threads_compile_each_graph_once():
    ours, theirs, report = compiled_and_original("llama")
    batches, graphs = [batch("llama") for _ in range(40)], graph_count()
    with ThreadPoolExecutor(len(batches)) as pool:
        results = [*pool.map(torch.no_grad(functools.partial(logits_of, ours)), batches)]
    for actual, inputs in zip(results, batches, strict=True):
        assert distance(actual, logits_of(theirs, inputs)) < 1e-5
    assert graph_count() - graphs == 2  # a layer's, and the last norm's
    ours(**batches[0], use_cache=False)  # the waiting threads have not used up the budget
    assert report.left[BLOCK].startswith("Inductor compiles it")


def _bent(x):
    return x + x.abs() / 2


def _patched(function):
    def patched(*args, **options):
        result = function(*args, **options)
        return (_bent(result[0]), *result[1:]) if isinstance(result, tuple) else _bent(result)

    return functools.wraps(function)(patched)


LLAMA, MIXTRAL = (f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mixtral"))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama", f"{LLAMA}.rotate_half"),
        ("llama", f"{LLAMA}.apply_rotary_pos_emb"),
        ("llama", f"{LLAMA}.LlamaMLP.forward"),
        ("llama", f"{LLAMA}.LlamaRMSNorm.forward"),
        ("llama", f"{LLAMA}.LlamaDecoderLayer.forward"),
        ("llama", "torch.nn.Linear.forward"),
        ("llama", "torch.nn.functional.silu"),
        ("llama", "transformers.loss.loss_utils.fixed_cross_entropy"),
        ("gpt2", "torch.nn.LayerNorm.forward"),
        ("mixtral", f"{MIXTRAL}.MixtralExperts._apply_gate"),
        ("mixtral", f"{MIXTRAL}.MixtralExperts.forward"),
    ],
)
def test_a_patch_after_the_first_step_runs(name, path, monkeypatch):
    (ours, theirs, _), inputs = compiled_and_original(name, num_hidden_layers=1), batch(name)
    with torch.no_grad():
        before = ours(**inputs).loss
        monkeypatch.setattr(path, _patched(pkgutil.resolve_name(path)))
        actual, expected = ours(**inputs).loss, theirs(**inputs).loss
    assert distance(actual, expected) < 1e-5 < distance(actual, before)


@torch.no_grad()
def test_a_forward_that_is_later_given_to_one_module_runs():
    (ours, theirs, _), inputs = compiled_and_original("llama"), batch("llama")
    ours(**inputs)
    for mlp in (ours.model.layers[1].mlp, theirs.model.layers[1].mlp):
        mlp.forward = _patched(mlp.forward)
    assert distance(ours(**inputs).loss, theirs(**inputs).loss) < 1e-5


@pytest.mark.parametrize("implementation", ["mine", "grouped_mm"])
@torch.no_grad()
def test_a_registered_experts_implementation_runs(implementation, monkeypatch):
    ours, theirs, _ = compiled_and_original("mixtral", num_hidden_layers=1)
    inputs, moe = batch("mixtral"), transformers.integrations.moe
    before = ours(**inputs).loss
    mine = _patched(moe.batched_mm_experts_forward)
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, implementation, mine)
    for model in (ours, theirs):
        model.config._experts_implementation = implementation
    actual, expected = ours(**inputs).loss, theirs(**inputs).loss
    assert distance(actual, expected) < 1e-5 < distance(actual, before)


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_experts_take_keywords_and_an_index_that_means_no_expert(weights):
    model = random_model("mixtral").bfloat16()
    ef.accelerate(model, weights=weights)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(2, 128).bfloat16()
    experts._is_expert_parallel = True  # transformers' own code expects that index only then
    routing = torch.tensor([[1.0, 0], [0, 1]])
    actual = experts(x, torch.tensor([[1, 4], [4, 2]]), routing)
    expected = experts(x, top_k_index=torch.tensor([[1, 0], [0, 2]]), top_k_weights=routing)
    assert distance(actual, expected) < 2**-6


def test_modules_keep_their_types_and_signatures():
    ours, theirs, _ = compiled_and_original("llama")
    for actual, expected in zip(ours.modules(), theirs.modules(), strict=True):
        assert type(actual) is type(expected)
        assert inspect.signature(actual.forward) == inspect.signature(expected.forward)
    x = torch.randn(128)
    assert distance(*(model.model.layers[0].mlp(x=x) for model in (ours, theirs))) < 1e-5


def test_a_parametrization_runs_once_and_can_outlast_undo():
    class Counted(torch.nn.Module):
        calls = 0

        def forward(self, weight):
            Counted.calls += 1
            return 2 * weight

    (ours, theirs, report), inputs = compiled_and_original("llama"), batch("llama")
    for model in (ours, theirs):
        mlp = model.model.layers[0].mlp
        torch.nn.utils.parametrize.register_parametrization(mlp.up_proj, "weight", Counted())
        torch.nn.utils.parametrizations.weight_norm(mlp.down_proj)
    Counted.calls = 0
    assert_same_step(ours, theirs, inputs)
    assert Counted.calls == 2
    report.undo()
    assert_same_step(ours, theirs, inputs)


def test_a_block_that_is_not_one_graph_is_compiled_in_parts():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x.tanh() if x.sum().item() > -1e9 else x

    ours, theirs, report = compiled_and_original("llama", torch.bfloat16)
    for layer in (*ours.model.layers, *theirs.model.layers):
        layer.mlp.act_fn = Branching()
    assert_as_near_to_fp32(ours, theirs, batch("llama"))
    assert report.left[BLOCK].startswith("Dynamo cannot trace it as one graph")
    assert "matmuls" in report.swapped[f"{BLOCK}.self_attn"]


@pytest.mark.parametrize(
    ("lengths", "reason"),
    [((6, 7, 8, 9), "it has a Python loop whose length changes"), ((4000, 6), "it unrolls to")],
)
@torch.no_grad()
def test_a_loop_over_the_tokens_is_left_to_python(lengths, reason):
    class Recurrent(torch.nn.Linear):
        def forward(self, x):
            state = 0
            for index in range(len(x)):
                state = x[index] + state / 2
            return super().forward(state)

    ours, graphs = Recurrent(16, 16), graph_count()
    theirs, report = copy.deepcopy(ours), ef.accelerate(ours, config=REFERENCE)
    for x in (torch.randn(length, 16) for length in lengths):
        assert distance(ours(x), theirs(x)) < 1e-5
    assert report.left[""].startswith(reason)
    assert graph_count() - graphs <= 1


def test_a_call_with_bad_arguments_raises_as_before_and_stops_no_later_fusion():
    ours, _, report = compiled_and_original("llama", torch.bfloat16)
    with pytest.raises(RuntimeError, match="size of tensor"):
        ours(inputs_embeds=torch.randn(3, 9, 64).bfloat16())
    ours(inputs_embeds=torch.randn(3, 9, 128).bfloat16())
    assert_blocks_are_fused(ours, report)


def test_a_module_with_no_blocks_is_compiled_whole():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU()).bfloat16()
    x = torch.randn(5, 64).bfloat16()
    expected, report = model(x), ef.accelerate(model, config=REFERENCE)
    assert distance(model(x), expected) < 2**-7
    assert "gelu" in report.swapped[""]


def test_a_deep_copy_has_its_own_fused_blocks_and_a_replica_has_none():
    (first, theirs, report), inputs = compiled_and_original("llama"), batch("llama")
    ours = copy.deepcopy(first)
    for model in (ours, theirs):
        model.model.layers[0].mlp.up_proj.weight.data *= 2
    graphs = graph_count()
    assert_same_step(ours, theirs, inputs)
    assert graph_count() > graphs
    assert report.swapped[BLOCK] == "it has not run yet"
    assert "forward" not in vars(first.model.layers[0]._replicate_for_data_parallel())


def test_other_wrappers_of_forward_stack_in_any_order():
    ours, inputs, calls = random_model("llama"), batch("llama"), []
    theirs = copy.deepcopy(ours)

    def wrap():
        inner = ours.forward
        ours.forward = lambda **kwargs: (calls.append(None), inner(**kwargs))[1]

    for _ in range(2):
        wrap()
        report = ef.accelerate(ours)
    wrap()
    assert_same_step(ours, theirs, inputs)
    assert "without the logits" in report.swapped["lm_head"]
    report.undo()
    assert type(ours(**inputs).logits) is torch.Tensor
    assert (len(calls), report.swapped) == (6, {})


def test_errors_change_nothing():
    ours, theirs, report = accelerated_and_original("llama")
    with pytest.raises(ValueError, match="bfloat16 or float16"):
        ef.accelerate(ours, weights="int4")
    for weights in ("int3", ["int4"]):
        with pytest.raises(ValueError, match="int4, nf4, int8, fp8, mxfp4, nvfp4"):
            ef.accelerate(ours, weights=weights)
    with pytest.raises(TypeError, match="True or False"):
        ef.accelerate(ours, fuse_loss="no")
    with pytest.raises(TypeError, match=r"ef\.Config"):
        ef.accelerate(ours, config="hopper")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ef.accelerate("gpt2")
    assert_same_step(ours, theirs, batch("llama"))
    assert "without the logits" in report.swapped["lm_head"]


def test_a_report_says_that_it_is_not_the_model():
    report = ef.accelerate(random_model("llama"))
    with pytest.raises(TypeError, match="in place"):
        report(**batch("llama"))
    with pytest.raises(AttributeError, match="in place"):
        report.generate()
