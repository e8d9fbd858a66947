"""The logits of an accelerated language model, which are computed only if they are read."""

import copy
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerated import accelerated_and_original, assert_same_step, batch, distance

import epifuse as ef

transformers = pytest.importorskip("transformers", minversion="5.0")

FUSED = "the matmul and the loss, without the logits"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compare(use, name="llama", device="cpu"):
    """Check the loss `use(output, labels)` and its gradients, and return the head's entry."""
    (*models, report), inputs = accelerated_and_original(name, device=device), batch(name, device)
    with torch.compiler.set_stance("force_eager"):
        losses = [use(model(**inputs), inputs["labels"]) for model in models]
    for loss in losses:
        loss.backward()
    assert losses[0].dtype == losses[1].dtype
    assert distance(*losses) < 1e-5
    assert distance(*map(gradient_of, models)) < 1e-5
    return report.swapped["lm_head"]


def _smoothed(output, labels):
    return transformers.trainer_pt_utils.LabelSmoother(0.2)(output, labels, shift_labels=True)


FUSED_LOSSES = {
    "shifted and smoothed": lambda output, labels: F.cross_entropy(
        output.logits[:, :-1].reshape(-1, 136), labels[:, 1:].flatten(), label_smoothing=0.1
    ),
    "classes in the middle": lambda output, labels: F.cross_entropy(
        output.logits.transpose(1, 2), labels, reduction="none"
    ).mean(),
    "a temperature and some rows": lambda output, labels: torch.nn.CrossEntropyLoss()(
        (output.logits[2, 1::2] / 0.7).float(), labels[2, 1::2]
    ),
    "class weights": lambda output, labels: F.cross_entropy(
        output.logits[0], labels[0], torch.linspace(1, 2, 136, device=labels.device)
    ),
    "log-probabilities": lambda output, labels: (
        output.logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).exp().sum()
    ),
    "Trainer's smoothing": _smoothed,
    "a loss that is scaled in place": lambda output, _: output.loss.div_(4),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize("loss", FUSED_LOSSES)
def test_a_loss_is_computed_without_the_logits(loss, name, device):
    assert compare(FUSED_LOSSES[loss], name, device) == FUSED


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _written_through_a_view(output, labels):
    earlier = output.logits * 2
    output.logits.view(-1, 136)[:, 5] = -3
    return F.cross_entropy(output.logits[0], labels[0]) + earlier.square().mean()


def _with_a_hook(output, labels):
    output.logits.register_hook(lambda grad: 3 * grad)
    return F.cross_entropy(output.logits[0], labels[0])


OTHER_USES = {
    "a z-loss": lambda output, _: output.loss + output.logits.logsumexp(-1).square().mean(),
    "an accuracy": lambda output, labels: output.loss + (output.logits.argmax(-1) < 70).sum(),
    "some of the classes": lambda output, labels: F.cross_entropy(
        output.logits[0, :, :50], labels[0] % 50
    ),
    "probabilities as targets": lambda output, _: F.cross_entropy(
        output.logits[0], output.logits[2].detach().softmax(-1)
    ),
    "a negative scale": lambda output, labels: F.cross_entropy(-output.logits[0], labels[0]),
    "detached": lambda output, labels: (
        output.loss + F.cross_entropy(output.logits.detach()[0], labels[0])
    ),
    "a gradient of one's own": lambda output, labels: F.cross_entropy(
        _Reversed.apply(output.logits)[0], labels[0]
    ),
    "a write through a view": _written_through_a_view,
    "a hook": _with_a_hook,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("use", OTHER_USES)
def test_any_other_use_computes_the_logits(use, name, device):
    assert compare(OTHER_USES[use], name, device).endswith("computed too, for other code")


def _saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: logits.data.double(),
        lambda logits: torch.cat([logits, logits]),
        torch.compile(lambda logits: logits.softmax(-1), backend="aot_eager"),
        _saved_and_loaded,
    ],
)
def test_the_logits_are_read_like_any_tensor(read):
    (*models, _), inputs = accelerated_and_original("llama"), batch("llama")
    actual, expected = (model(**inputs).logits for model in models)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(read(actual), read(expected))
    assert repr(actual).startswith(repr(expected)[:100])


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_logits_that_are_read_after_a_step_are_those_of_the_old_weights(name):
    (*models, _), inputs = accelerated_and_original(name), batch(name)
    outputs = [model(**inputs) for model in models]
    for model, output in zip(models, outputs, strict=True):
        output.loss.backward()
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad)
    assert torch.equal(*(output.logits for output in outputs))


def test_logits_whose_weights_changed_with_no_backward_pass_raise():
    ours, *_ = accelerated_and_original("llama")
    logits = ours(**batch("llama")).logits
    with torch.no_grad():
        ours.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="fuse_loss=False"):
        logits.argmax()


def test_a_kept_loss_holds_nothing_of_the_logits():
    ours, *_ = accelerated_and_original("gemma2")
    output = ours(**batch("gemma2"))
    operands, loss = weakref.ref(output.logits.buffer.operands), output.loss
    del output
    assert operands() is None
    loss.backward()


def test_the_loss_takes_a_trainers_options():
    (ours, theirs, report), inputs = accelerated_and_original("llama"), batch("llama")
    for extra in ({"num_items_in_batch": torch.tensor(50)}, {"shift_labels": inputs["input_ids"]}):
        assert_same_step(ours, theirs, inputs | extra)
        assert report.swapped["lm_head"] == FUSED
    assert ours(**inputs, return_dict=False)[1].shape == (3, 9, 136)
    assert report.swapped["lm_head"] == FUSED


def test_autocast_gives_the_logits_its_dtype_even_after_it_has_ended():
    (*models, _), inputs = accelerated_and_original("llama"), batch("llama")
    with torch.autocast("cpu"):
        actual, expected = (model(**inputs) for model in models)
    assert distance(actual.loss, expected.loss) < 2**-8
    assert distance(*(_smoothed(each, inputs["labels"]) for each in (actual, expected))) < 2**-7
    assert torch.equal(actual.logits, expected.logits)


def test_a_new_head_is_fused_too():
    ours, _, report = accelerated_and_original("qwen3")
    ours.resize_token_embeddings(144, mean_resizing=False)
    ours.lm_head = copy.deepcopy(ours.lm_head)
    assert ours(**batch("qwen3")).logits.shape == (3, 9, 144)
    assert report.swapped["lm_head"] == FUSED
    assert ours.lm_head._forward_hooks == ours.lm_head._forward_pre_hooks == {}


def test_other_calls_return_ordinary_logits():
    (ours, theirs, report), inputs = accelerated_and_original("llama"), batch("llama")
    assert type(ours(inputs["input_ids"]).logits) is torch.Tensor
    assert "no `labels=`" in report.left["lm_head"]
    assert type(ours.eval()(**inputs).logits) is torch.Tensor
    assert "not training" in report.left["lm_head"]
    ef.accelerate(theirs, fuse_loss=False)
    assert type(theirs(**inputs).logits) is torch.Tensor
