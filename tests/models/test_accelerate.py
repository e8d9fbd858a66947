"""`ef.accelerate` on small random models of transformers, against the unchanged models."""

import copy
import functools
import pickle
import pkgutil
from unittest import mock

import pytest
import torch
from cases.models import MODELS, random_model
from helpers import in_cuda_graph

import epifuse as ef
from epifuse.dispatch.run.prepared_call import Call

transformers = pytest.importorskip("transformers", minversion="5.0")

DECODERS = [name for name in MODELS if name not in ("bert", "vit")]
DENSE = [name for name in MODELS if "num_experts_per_tok" not in MODELS[name][2]]


def accelerated_and_original(name, dtype=torch.float32, device="cpu", **options):
    """Return an accelerated model and an unchanged copy."""
    ours = random_model(name, **options).to(device, dtype)
    theirs = copy.deepcopy(ours)
    ef.accelerate(ours)
    return ours, theirs


def batch(name, device="cpu", tokens=9):
    if name == "vit":
        images = torch.randn(3, 3, 16, 16, device=device)
        return {"pixel_values": images, "labels": torch.tensor([0, 1, 1], device=device)}
    ids = torch.randint(1, 136, (3, tokens), device=device)
    mask = (
        torch.arange(tokens, device=device) >= torch.tensor([[0], [2], [0]], device=device)
    ).long()
    labels = ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def logits_of(model, inputs):
    """Return the logits of the unpadded tokens.

    A padding token attends to nothing, and PyTorch's attention kernels disagree on that case.
    """
    logits = model.eval()(**inputs).logits
    return logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / (expected.double().norm() + 1e-5)).item()


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def assert_same_step(ours, theirs, inputs):
    for actual, expected in zip(step(ours, inputs), step(theirs, inputs), strict=True):
        assert distance(actual, expected) < 1e-5


def fused_call_count(run):
    """Return the number of fused calls that `run` makes."""
    with mock.patch.object(Call, "__call__", autospec=True, side_effect=Call.__call__) as counted:
        run()
    return counted.call_count


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients_stay(name):
    (ours, theirs), inputs = accelerated_and_original(name), batch(name)
    assert_same_step(ours, theirs, inputs)
    with torch.no_grad():
        actual, expected = (model.eval()(**inputs) for model in (ours, theirs))
    assert distance(actual.logits, expected.logits) < 1e-5
    assert distance(actual.loss, expected.loss) < 1e-5


@pytest.mark.parametrize("name", DENSE)
def test_a_layer_is_four_matmuls(name):
    inputs, counts = batch(name), []
    for layers in (1, 2):
        ours, _ = accelerated_and_original(name, num_hidden_layers=layers)
        with torch.no_grad():
            counts.append(fused_call_count(lambda model=ours: model.eval()(**inputs)))
    assert counts[1] - counts[0] == 4


@pytest.mark.parametrize("name", MODELS)
def test_a_16_bit_model_is_as_near_to_fp32_as_the_original(hopper, name):
    # With every expert chosen, a near tie in a router cannot decide the outcome.
    options = {} if name in DENSE else {"num_experts_per_tok": 4}
    ours, theirs = accelerated_and_original(name, torch.bfloat16, "cuda", **options)
    exact, inputs = copy.deepcopy(theirs).float(), batch(name, "cuda", tokens=70)
    outcomes = [
        (step(model, inputs)[1], logits_of(model, inputs)) for model in (ours, theirs, exact)
    ]
    for actual, plain, expected in zip(*outcomes, strict=True):
        assert distance(actual, expected) < 1.2 * distance(plain, expected)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_stays(name, cache):
    inputs = {key: tensor for key, tensor in batch(name).items() if key != "labels"}
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "cache_implementation": cache,
        "pad_token_id": 0,
    }
    ours, theirs = (
        model.eval().generate(**inputs, **options) for model in accelerated_and_original(name)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit"])
def test_hidden_states_and_attentions_stay(name):
    asked = {**batch(name), "output_hidden_states": True, "output_attentions": True}
    actual, expected = (
        model.eval()(**asked)
        for model in accelerated_and_original(name, attn_implementation="eager")
    )
    for key in ("hidden_states", "attentions"):
        assert distance(torch.stack(actual[key]), torch.stack(expected[key])) < 1e-5


def test_the_loss_takes_a_trainers_options():
    (ours, theirs), inputs = accelerated_and_original("llama"), batch("llama")
    assert ours(**inputs).logits is None
    assert_same_step(ours, theirs, {**inputs, "num_items_in_batch": torch.tensor(50)})
    assert_same_step(ours, theirs, {**inputs, "shift_labels": inputs["input_ids"].flip(1)})
    assert ours(**inputs, return_dict=False)[1].shape == (3, 9, 136)
    ef.accelerate(theirs, fuse_loss=False)
    assert theirs(**inputs).logits.shape == (3, 9, 136)


def test_the_routers_loss_stays():
    assert_same_step(
        *accelerated_and_original("mixtral", output_router_logits=True), batch("mixtral")
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_checkpointing_and_autocast(name):
    (ours, theirs), inputs = accelerated_and_original(name), batch(name)
    ours.gradient_checkpointing_enable()
    assert_same_step(ours, theirs, inputs)
    expected = step(theirs, inputs)[1]
    with torch.autocast("cpu"):
        errors = [distance(step(model, inputs)[1], expected) for model in (ours, theirs)]
        states = ours(**inputs, output_hidden_states=True).hidden_states
    assert errors[0] < 1.2 * errors[1]
    assert states[1].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "rate"),
    [("gpt2", "resid_pdrop"), ("bert", "hidden_dropout_prob"), ("vit", "hidden_dropout_prob")],
)
def test_dropout_is_on_only_in_training(name, rate):
    (ours, theirs), inputs = accelerated_and_original(name, **{rate: 1.0}), batch(name)
    for training in (True, False):
        losses = [model.train(training)(**inputs).loss for model in (ours, theirs)]
        assert distance(*losses) < 1e-5


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "bert", "vit", "mixtral"])
def test_compiled_as_one_graph(name):
    torch.compiler.reset()
    (ours, theirs), inputs = accelerated_and_original(name, num_hidden_layers=1), batch(name)
    if name == "gpt2":
        ours.loss_type = "ForCausalLM"  # otherwise a logged warning breaks the graph
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(ours, theirs, inputs)


def _compiled_masks(model):
    """Compile `model`, and return a list that collects whether each attention takes a mask."""
    masks = []

    def backend(graph, _):
        nodes = (node for node in graph.graph.nodes if "scaled_dot_product" in str(node.target))
        masks.extend(node.kwargs["attn_mask"] is not None for node in nodes)
        return graph

    torch.compiler.reset()
    model.loss_type = "ForCausalLM"
    model.compile(backend=backend, fullgraph=True)
    return masks


@pytest.mark.parametrize(
    ("name", "extra_inputs", "is_masked"),
    [
        *[(name, {}, False) for name in ("llama", "qwen3", "gpt2", "mixtral")],
        ("llama", {"use_cache": True, "num_items_in_batch": torch.tensor(20)}, False),
        ("llama", {"position_ids": torch.arange(9)[None] % 4}, True),
        ("gpt2", {"attention_mask": (torch.arange(9) != 3).expand(3, 9)}, True),
        ("mistral", {}, True),
    ],
)
def test_a_compiled_model_masks_only_where_it_would_eagerly(name, extra_inputs, is_masked):
    (ours, theirs), ids = (
        accelerated_and_original(name, num_hidden_layers=1),
        batch(name)["input_ids"],
    )
    masks = _compiled_masks(ours)
    assert_same_step(
        ours, theirs, {"input_ids": ids, "labels": ids, "use_cache": False} | extra_inputs
    )
    assert masks == [is_masked]


def test_a_compiled_model_with_no_mask_is_as_near_to_fp32_as_the_original(hopper):
    ours, theirs = accelerated_and_original("llama", torch.bfloat16, "cuda", num_hidden_layers=1)
    exact, ids = copy.deepcopy(theirs).float(), batch("llama", "cuda", tokens=70)["input_ids"]
    masks, inputs = _compiled_masks(ours), {"input_ids": ids, "labels": ids, "use_cache": False}
    actual, plain, expected = (step(model, inputs)[1] for model in (ours, theirs, exact))
    assert masks == [False]
    assert distance(actual, expected) < 1.2 * distance(plain, expected)


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "eager"}, {"is_causal": False}])
def test_a_compiled_model_continues_from_a_cache(options):
    ours, theirs = (
        model.eval() for model in accelerated_and_original("llama", num_hidden_layers=1, **options)
    )
    ids, outcomes = batch("llama")["input_ids"], []
    _compiled_masks(ours)
    for model in (ours, theirs):
        with torch.no_grad():
            first = model(ids[:, :5], use_cache=True)
            second = model(ids[:, 5:], past_key_values=first.past_key_values)
        outcomes.append(torch.cat([first.logits, second.logits], 1))
    assert distance(*outcomes) < 1e-5


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "bert", "vit"])
def test_a_later_hook_on_any_module_sees_and_changes_what_it_did(name):
    (ours, theirs), inputs = accelerated_and_original(name, num_hidden_layers=1), batch(name)

    def doubled(module, inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(first):
            return (2 * first, *output[1:]) if isinstance(output, tuple) else 2 * first

    for path, _ in ours.named_modules():
        hooks = [
            model.get_submodule(path).register_forward_hook(doubled) for model in (ours, theirs)
        ]
        assert distance(ours(**inputs).loss, theirs(**inputs).loss) < 1e-5, path
        for hook in hooks:
            hook.remove()


class Adapter(torch.nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x):
        return self.base_layer(x).tanh()


def _adapt(model):
    first, second = model.model.layers
    first.self_attn.v_proj, first.mlp.down_proj = (
        Adapter(first.self_attn.v_proj),
        Adapter(first.mlp.down_proj),
    )
    second.self_attn.o_proj, second.mlp.up_proj = (
        Adapter(second.self_attn.o_proj),
        Adapter(second.mlp.up_proj),
    )


def test_adapters_may_come_later():
    ours, theirs = accelerated_and_original("llama")
    _adapt(ours), _adapt(theirs)
    assert_same_step(ours, theirs, batch("llama"))


def test_the_report_lists_what_was_left():
    model = random_model("llama")
    _adapt(model)
    first, second = model.model.layers
    first.mlp.gate_proj.register_forward_hook(lambda *_: None)
    second.mlp.act_fn = torch.nn.PReLU()
    second.self_attn.q_proj.__class__ = type("Custom", (torch.nn.Linear,), {})
    theirs, report = copy.deepcopy(model), ef.accelerate(model)
    assert {name.removeprefix("model.layers."): why for name, why in report.left.items()} == {
        **dict.fromkeys(["0.self_attn.v_proj", "0.mlp.down_proj"], "it is an adapter"),
        **dict.fromkeys(["1.self_attn.o_proj", "1.mlp.up_proj"], "it is an adapter"),
        "0.mlp.gate_proj": "it has a hook",
        "1.mlp": "its activation has parameters",
        "1.self_attn.q_proj": "Custom has no fused form",
    }
    assert "model.layers.*.self_attn (2): Q, K and V in one matmul" in str(report)
    assert report.swapped["model.layers.0.mlp"].endswith("but not around what is left")
    assert_same_step(model, theirs, batch("llama"))


@pytest.mark.parametrize("name", DECODERS)
def test_nothing_of_a_decoder_is_left(name):
    assert ef.accelerate(random_model(name)).left == {}


def test_patched_code_is_left(monkeypatch):
    code = transformers.models.llama.modeling_llama
    monkeypatch.setattr(code, "rotate_half", lambda x: x.flip(-1))
    monkeypatch.setattr(code.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    monkeypatch.setattr(code, "create_causal_mask", lambda **_: torch.zeros(3, 1, 9, 9))
    ours = random_model("llama")
    theirs, report = copy.deepcopy(ours), ef.accelerate(ours)
    assert report.left["model"] == "it masks in another way"
    assert report.left["model.layers.0.self_attn"] == "it rotates Q and K in another way"
    assert "no fused form" in report.left["model.layers.0.mlp"]
    inputs = batch("llama")
    assert distance(ours(**inputs).loss, theirs(**inputs).loss) < 1e-5


def _doubled(function):
    return functools.wraps(function)(lambda *args, **options: 2 * function(*args, **options))


@pytest.mark.parametrize(
    ("name", "path", "reason"),
    [
        ("llama", "loss.loss_utils.fixed_cross_entropy", "its loss is patched"),
        ("gpt-oss", "models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate", "it gates"),
        ("mixtral", "models.mixtral.modeling_mixtral.MixtralExperts._apply_gate", "it gates"),
        ("bert", "models.bert.modeling_bert.BertIntermediate.forward", "its code is patched"),
        ("bert", "models.bert.modeling_bert.BertLayer.feed_forward_chunk", "its code is patched"),
    ],
)
def test_code_whose_helper_was_patched_is_left(name, path, reason, monkeypatch):
    ours, path = random_model(name), f"transformers.{path}"
    monkeypatch.setattr(path, _doubled(pkgutil.resolve_name(path)))
    theirs, report = copy.deepcopy(ours), ef.accelerate(ours)
    assert any(why.startswith(reason) for why in report.left.values())
    assert_same_step(ours, theirs, batch(name))


def test_a_loss_that_wraps_the_usual_one_is_kept():
    ours, theirs = accelerated_and_original("llama")
    ours.loss_function = theirs.loss_function = _doubled(ours.loss_function)
    assert_same_step(ours, theirs, batch("llama"))


@pytest.mark.parametrize("registered", [False, True])
def test_a_compiled_model_keeps_another_kind_of_mask(registered, monkeypatch):
    masks, code = transformers.masking_utils, transformers.models.llama.modeling_llama
    if not registered:
        monkeypatch.setattr(code, "create_causal_mask", masks.create_sliding_window_causal_mask)
    ours, theirs = accelerated_and_original("llama", num_hidden_layers=1, sliding_window=3)
    if registered:
        window = torch.ones(3, 1, 9, 9, dtype=torch.bool).tril().triu(-2)
        monkeypatch.setitem(
            masks.AttentionMaskInterface._global_mapping, "sdpa", lambda **_: window
        )
    taken, ids = _compiled_masks(ours), batch("llama")["input_ids"]
    assert_same_step(ours, theirs, {"input_ids": ids, "labels": ids, "use_cache": False})
    assert taken == [True]


def test_an_mlp_takes_a_single_vector():
    x = torch.randn(128)
    assert (
        distance(*(model.model.layers[0].mlp(x) for model in accelerated_and_original("llama")))
        < 1e-5
    )


def test_tensor_parallel_layers_are_left(tmp_path):
    from torch.distributed.tensor import parallel

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        plan = {"gate_proj": parallel.ColwiseParallel(), "up_proj": parallel.ColwiseParallel()}
        plan["down_proj"] = parallel.RowwiseParallel()
        (later, theirs), inputs = accelerated_and_original("llama"), batch("llama")
        earlier = copy.deepcopy(theirs)
        for model in (earlier, later):
            parallel.parallelize_module(model.model.layers[0].mlp, mesh, plan)
        assert set(ef.accelerate(earlier).left.values()) == {"it is tensor-parallel or sharded"}
        for model in (earlier, later):
            assert distance(model(**inputs).loss, theirs(**inputs).loss) < 1e-5
    finally:
        torch.distributed.destroy_process_group()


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

    report = ef.accelerate(model, weights=weights)
    assert list(model.state_dict()) == keys
    assert _saved(model, tmp_path / "b") == files
    assert weights or all(
        parameter is parameters[key] for key, parameter in model.named_parameters()
    )
    assert torch.equal(copy.deepcopy(model)(**inputs).logits, model(**inputs).logits)

    report.undo()
    assert [*map(type, model.modules())] == classes
    assert all(parameter is parameters[key] for key, parameter in model.named_parameters())
    assert torch.equal(model(**inputs).logits, logits)


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_a_pickle_holds_the_model_as_it_was(weights):
    model, inputs = random_model("llama").bfloat16().eval(), batch("llama")
    logits = model(**inputs).logits
    ef.accelerate(model, weights=weights)
    stored = pickle.dumps(model)
    assert b"epifuse" not in stored
    assert torch.equal(pickle.loads(stored)(**inputs).logits, logits)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "bert", "mixtral", "gpt-oss"])
@pytest.mark.parametrize("weights", ["int4", "mxfp4", "fp8"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantized_weights_act_as_their_values(name, weights, device):
    options = {} if name in DENSE else {"num_experts_per_tok": 4}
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
def test_loading_quantizes_again(assign):
    first, second = (random_model("mixtral").bfloat16().eval() for _ in range(2))
    inputs, report = batch("mixtral"), ef.accelerate(first, weights="int4")
    logits = second(**inputs).logits
    first.load_state_dict(copy.deepcopy(second.state_dict()), assign=assign)
    ef.accelerate(second, weights="int4")
    assert torch.equal(first(**inputs).logits, second(**inputs).logits)
    report.undo()
    assert torch.equal(first(**inputs).logits, logits)


def test_errors_change_nothing():
    model = random_model("llama")
    classes = [*map(type, model.modules())]
    with pytest.raises(ValueError, match="bfloat16 or float16"):
        ef.accelerate(model, weights="int4")
    for weights in ("nf4", ["int4"]):
        with pytest.raises(ValueError, match="int4, mxfp4, fp8"):
            ef.accelerate(model, weights=weights)
    with pytest.raises(TypeError, match="True or False"):
        ef.accelerate(model, fuse_loss="no")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ef.accelerate("gpt2")
    assert [*map(type, model.modules())] == classes


def test_a_report_says_that_it_is_not_the_model():
    report = ef.accelerate(random_model("llama"))
    with pytest.raises(TypeError, match="in place"):
        report(**batch("llama"))
    with pytest.raises(AttributeError, match="in place"):
        report.generate()


def _quantized(name="llama", **options):
    """Return a model with int4 weights, its report, and an unchanged copy."""
    model = random_model(name, **options).bfloat16().eval()
    theirs = copy.deepcopy(model)
    return model, ef.accelerate(model, weights="int4"), theirs


def _assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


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
    _assert_same_state(ours, theirs)
    report.undo()
    _assert_same_state(ours, theirs)


def test_casts_and_sharing_keep_a_quantized_model_whole():
    (ours, _, theirs), inputs = _quantized(), batch("llama")
    _assert_same_state(ours.half().share_memory(), theirs.half())
    assert isinstance(ours.model.layers[0].mlp.up_proj.weight, ef.QTensor)
    with pytest.warns(UserWarning, match="takes its own back"):
        ours.float()
    assert distance(logits_of(ours, inputs), logits_of(theirs.float(), inputs)) < 1e-5


def test_a_new_vocabulary_keeps_the_head_whole_and_the_loss_fused():
    ours, _, theirs = _quantized("bert", tie_word_embeddings=False)
    assert torch.equal(*(model.get_output_embeddings().weight for model in (ours, theirs)))
    ours, _ = accelerated_and_original("qwen3")
    ours.resize_token_embeddings(144, mean_resizing=False)
    assert ours(**batch("qwen3")).logits is None


def test_a_copy_can_be_accelerated_anew_and_undone():
    ours, _, theirs = _quantized()
    other = copy.deepcopy(ours)
    ef.accelerate(other, weights="fp8").undo()
    assert [*map(type, other.modules())] == [*map(type, theirs.modules())]
    _assert_same_state(other, theirs)


def test_a_forward_that_was_kept_outlives_undo():
    ours, inputs = random_model("llama"), batch("llama")
    theirs, report = copy.deepcopy(ours), ef.accelerate(ours)
    for module in ours.modules():
        module.forward = module.forward  # as mixed precision and offloading do
    report.undo()
    assert torch.equal(ours(**inputs).logits, theirs(**inputs).logits)


def test_patches_are_seen_under_wraps_and_after_an_earlier_call(monkeypatch):
    code, inputs = transformers.models.llama.modeling_llama, batch("llama")
    accelerated_and_original("llama")
    attend, plain = code.eager_attention_forward, code.LlamaMLP.forward
    monkeypatch.setattr(
        code,
        "eager_attention_forward",
        lambda *args, **options: attend(*args, **options | {"scaling": 1.0}),
    )
    monkeypatch.setattr(
        code.LlamaMLP, "forward", functools.wraps(plain)(lambda *args: -plain(*args))
    )
    assert_same_step(*accelerated_and_original("llama", attn_implementation="eager"), inputs)
