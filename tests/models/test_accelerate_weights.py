"""`ef.accelerate(weights=...)`, and the saving, copying and undoing of accelerated models."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from accelerated import accelerated_and_original, batch, distance, logits_of, no_codegen
from backend import REFERENCE
from cases.models import every_expert, random_model
from helpers import in_cuda_graph

import epifuse as ef
from epifuse.hf import originals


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
    ef.accelerate(loaded)
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "bert", "mixtral", "gpt-oss"])
@pytest.mark.parametrize("weights", ["int4", "mxfp4", "fp8"])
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
        for key, tensor in ours.state_dict().items():
            tensor.copy_(other.state_dict()[key])
        assert distance(logits_of(ours, inputs), logits_of(other, inputs)) < 2**-5
    assert [*report.left] == ["lm_head"]


def test_a_patch_to_a_quantized_layer_runs(monkeypatch):
    (ours, *_), x = _quantized(), torch.randn(3, 128).bfloat16()
    layer, forward = ours.model.layers[0].mlp.up_proj, torch.nn.Linear.forward
    expected = -layer(input=x)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: -forward(self, x))
    assert distance(layer(x), expected) < 2**-7
