"""`ef.nn.MoE`, against the blocks of transformers that it replaces."""

import copy
import functools

import pytest
import torch
from module_checks import FP32, assert_near

import epifuse as ef

transformers = pytest.importorskip("transformers", minversion="5.0")

SIZES = {"hidden_size": 48, "intermediate_size": 40, "num_experts_per_tok": 3, "vocab_size": 50}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
QWEN = {"num_experts": 8, "moe_intermediate_size": 24}
MODELS = {
    "qwen3": ("Qwen3Moe", {**QWEN, "norm_topk_prob": True}),
    "qwen3, not renormalized": ("Qwen3Moe", {**QWEN, "norm_topk_prob": False}),
    "mixtral": ("Mixtral", {"num_local_experts": 6}),
    "mixtral, gelu, jitter": ("Mixtral", {"hidden_act": "gelu", "router_jitter_noise": 0.1}),
    "gpt-oss": ("GptOss", {"num_local_experts": 8, "head_dim": 16, "swiglu_limit": 1.5}),
}


def random_model(name):
    family, options = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**SIZES, **options)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for layer in model.model.layers:
        for parameter in layer.mlp.parameters():
            torch.nn.init.normal_(parameter, std=0.2)  # so that biases and clamps matter
    return model


def assert_same_gradients(ours, theirs):
    gradients = (
        {name: parameter.grad for name, parameter in module.named_parameters()}
        for module in (ours, theirs)
    )
    actual, expected = gradients
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_near(actual[name], expected[name], FP32)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_blocks_results_and_gradients(name, compiles):
    theirs = random_model(name).model.layers[0].mlp
    ours = ef.nn.MoE.from_transformers(copy.deepcopy(theirs))
    torch.compiler.reset()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    x, incoming, outcomes = torch.randn(2, 30, 48, requires_grad=True), torch.randn(2, 30, 48), []
    for block in (run, theirs):
        torch.manual_seed(1)
        results = block(x.clone())  # Mixtral's jitter changes its input
        results = results if name == "gpt-oss" else (results,)
        x.grad = None
        results[0].backward(incoming)
        outcomes.append((*results, x.grad))
    for actual, expected in zip(*outcomes, strict=True):
        assert_near(actual, expected, FP32)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("name", MODELS)
def test_the_module_shares_the_parameters_and_the_state_dict(name):
    block, x = random_model(name).model.layers[0].mlp.eval(), torch.randn(1, 9, 48)
    ours = ef.nn.MoE.from_transformers(block)
    assert {*map(id, ours.parameters())} == {*map(id, block.parameters())}
    assert ours.state_dict().keys() == block.state_dict().keys()
    with torch.no_grad():
        torch.testing.assert_close(ours(x), block(x))


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "gpt-oss"])
def test_a_whole_model_keeps_its_auxiliary_loss(name):
    theirs, tokens = random_model(name), torch.randint(50, (2, 12))
    ours = copy.deepcopy(theirs)
    for output in ours.model.layers:
        output.mlp = ef.nn.MoE.from_transformers(output.mlp)
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits)
    outputs = [model(tokens, labels=tokens, output_router_logits=True) for model in (ours, theirs)]
    torch.testing.assert_close(*(output.aux_loss for output in outputs))
    for output in outputs:
        output.loss.backward()
    assert_same_gradients(ours.model.layers[1].mlp, theirs.model.layers[1].mlp)


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "gpt-oss"])
def test_the_constructors_module_loads_a_saved_checkpoint(name, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path)
    prefix = f"model.layers.0.{'block_sparse_moe' if name == 'mixtral' else 'mlp'}."
    saved = ef.load_file(tmp_path / "model.safetensors")
    state = {
        key.removeprefix(prefix): tensor for key, tensor in saved.items() if key.startswith(prefix)
    }
    block = model.model.layers[0].mlp
    options = {"bias": True, "layout": "gpt_oss"} if name == "gpt-oss" else {}
    ours = ef.nn.MoE(48, 24 if name == "qwen3" else 40, block.experts.num_experts, 3, **options)
    ours.load_state_dict(state)
    torch.testing.assert_close(dict(ours.state_dict()), dict(block.state_dict()), rtol=0, atol=0)


def test_a_block_with_other_experts_is_refused():
    block = random_model("mixtral").model.layers[0].mlp
    block.experts = torch.nn.ModuleList()
    with pytest.raises(TypeError, match="holds MixtralTopKRouter and ModuleList"):
        ef.nn.MoE.from_transformers(block)


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "gpt-oss"])
@pytest.mark.parametrize(
    ("part", "method"),
    [("", "forward"), ("experts", "forward"), ("experts", "_apply_gate"), ("router", "forward")],
)
def test_a_patch_is_refused_and_not_dropped(name, part, method, monkeypatch):
    block = random_model(name).model.layers[0].mlp
    kind = type(block.get_submodule("gate" if part == "router" and name != "gpt-oss" else part))
    published = getattr(kind, method)
    doubled = functools.wraps(published)(lambda *args: 2 * published(*args))
    monkeypatch.setattr(kind, method, doubled)
    with pytest.raises(ValueError, match=f"{kind.__name__} has a hook or patched code"):
        ef.nn.MoE.from_transformers(block)


def test_a_hook_stays_on_the_router_and_is_refused_on_the_experts():
    block = random_model("mixtral").model.layers[0].mlp
    block.gate.register_forward_hook(lambda module, args, output: None)
    assert ef.nn.MoE.from_transformers(block).gate is block.gate
    block.experts.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(ValueError, match="MixtralExperts has a hook"):
        ef.nn.MoE.from_transformers(block)
