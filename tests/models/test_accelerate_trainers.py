"""`ef.accelerate` under the trainers of transformers and TRL, against the same run without it."""

import copy
import random
import re
import runpy
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from accelerated import assert_same_step, batch, distance
from cases.models import random_model
from doc_examples import ROOT
from fine_tuning import (
    FUSED_LOSS,
    accelerate,
    assert_as_accurate,
    assert_compiled,
    assert_fused,
    compiling_at_most,
    compiling_on,
    head_entry,
    matmul_count,
    on_each_device,
    on_the_cpu,
)

import epifuse as ef
from epifuse.hf.graphs import Graphs

transformers = pytest.importorskip("transformers", minversion="5.0")
tokenizers = pytest.importorskip("tokenizers")
Accelerator = pytest.importorskip("accelerate").Accelerator

BYPASSED = "other code has bypassed the head"
WORDS = [f"w{index}" for index in range(136)]


@pytest.fixture(scope="module")
def device(request):
    """The device of some tests, which share their compiled graphs."""
    with compiling_on(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Run in an empty folder, and forget the precision and device that Accelerate has chosen."""
    monkeypatch.chdir(tmp_path)
    yield
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def texts(seed, count=22):
    """Return texts of many lengths. The last batch of them is smaller than the others."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[20:], k=draw.randint(5, 40))) + " " for _ in range(count)]


def arguments(kind, device, **options):
    """Return the trainer's defaults, apart from the length of the run and what it writes."""
    quiet = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return kind("run", **{"num_train_epochs": 1, "use_cpu": device == "cpu", **quiet, **options})


def plain_trainer(model, device, compute_metrics=None, **options):
    rows = [tokenizer()(text, return_token_type_ids=False) for text in texts(0)]
    return transformers.Trainer(
        model,
        arguments(transformers.TrainingArguments, device, **options),
        transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        train_dataset=rows,
        eval_dataset=rows[:16],
        compute_metrics=compute_metrics,
    )


def lora(is_wanted):
    peft = is_wanted and pytest.importorskip("peft")
    return peft.LoraConfig(target_modules=["v_proj", "down_proj"]) if is_wanted else None


def sft_trainer(model, device, has_lora=False, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    return trl.SFTTrainer(
        model,
        arguments(trl.SFTConfig, device, **options),
        train_dataset=datasets.Dataset.from_dict({"text": texts(0)}),
        processing_class=tokenizer(),
        peft_config=lora(has_lora),
    )


def dpo_trainer(model, device, has_lora=False, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = {name: texts(seed) for seed, name in enumerate(("prompt", "chosen", "rejected"))}
    return trl.DPOTrainer(
        model,
        None if has_lora else random_model("llama"),
        arguments(trl.DPOConfig, device, **options),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer(),
        peft_config=lora(has_lora),
    )


class Run(NamedTuple):
    trainer: transformers.Trainer
    change: torch.Tensor  # of the trained weights
    report: object
    reports: list  # the report as it stood after each call of the model

    def logged(self, key):
        values = [entry[key] for entry in self.trainer.state.log_history if key in entry]
        assert values
        return torch.tensor(values)


def trained_weights(model):
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters() if p.requires_grad])


def train(make_trainer, device, when=None, resume=None, **options):
    """Train one model, which is accelerated "before" or "after" the trainer is built, or never."""
    torch.manual_seed(0)
    model = random_model("llama")
    report = accelerate(model, device) if when == "before" else None
    trainer = make_trainer(model, device, **options)
    if when == "after":
        report = accelerate(trainer.model, device)
    start, reports = trained_weights(trainer.model), []
    if report:
        trainer.model.register_forward_hook(
            lambda *_: reports.append(SimpleNamespace(swapped=report.swapped, left=report.left))
        )
    trainer.train(resume)
    return Run(trainer, trained_weights(trainer.model) - start, report, reports)


def assert_same_run(ours, theirs, *keys):
    for key in ("loss", "grad_norm", *keys):
        assert distance(ours.logged(key), theirs.logged(key)) < 1e-5, key
    assert distance(ours.change, theirs.change) < 1e-4


def assert_accurate_run(make_trainer, device, when, **options):
    """Compare a run in bf16 with the unchanged runs in bf16 and in fp32, and return the first."""
    ours = train(make_trainer, device, when, bf16=True, **options)
    plain = train(make_trainer, device, None, bf16=True, **options)
    exact = train(make_trainer, device, bf16=False, **options)
    assert_as_accurate(ours.change, plain.change, exact.change)
    return ours, exact


# Adam's first steps follow the signs of the gradients, and so hide an error in their size.
EXACT = {"bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1e3}


@on_each_device
def test_trainer_fuses_the_blocks_and_the_loss(device):
    with compiling_at_most(2, device):  # a layer and the last norm, at any length
        ours, exact = assert_accurate_run(plain_trainer, device, "before")
    assert distance(ours.logged("loss"), exact.logged("loss")) < 2**-8
    assert_fused(*ours.reports)


def checkpointing(is_reentrant):
    options = {"use_reentrant": is_reentrant}
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


OPTIONS = {
    "defaults": {},
    "accumulation": {"gradient_accumulation_steps": 2},
    "checkpointing": checkpointing(is_reentrant=False),
    "reentrant checkpointing": checkpointing(is_reentrant=True),
    "smoothing": {"label_smoothing_factor": 0.1},
    "smoothing and accumulation": {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2},
}


@on_the_cpu
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("options", OPTIONS)
def test_trainers_options_give_the_same_run(options, when, device):
    ours, theirs = (
        train(plain_trainer, device, each, **EXACT, **OPTIONS[options]) for each in (when, None)
    )
    assert_same_run(ours, theirs)
    assert_compiled(ours.report)


@on_the_cpu
def test_checkpointing_does_not_trace_an_untraceable_block_again(device):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x.tanh() if x.sum().item() > -1e9 else x

    model, inputs = random_model("llama", num_hidden_layers=1), batch("llama")
    model.model.layers[0].mlp.act_fn = Branching()
    theirs, report = copy.deepcopy(model), accelerate(model, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(model, theirs, inputs)
    with mock.patch.object(Graphs, "compile_and_run", side_effect=AssertionError):
        assert_same_step(model, theirs, inputs)
    assert report.left["model.layers.0.mlp"].startswith("Dynamo cannot trace it")


@on_each_device
def test_smoothing_is_fused_behind_accelerates_cast_to_fp32(device):
    ours, exact = assert_accurate_run(plain_trainer, device, "before", label_smoothing_factor=0.1)
    assert distance(ours.logged("loss"), exact.logged("loss")) < 2**-8
    assert_fused(ours.report)


@on_the_cpu
def test_metrics_get_the_logits_between_fused_steps(device):
    def metrics(prediction):
        is_token = prediction.label_ids != -100
        return {"top_logit": float(prediction.predictions[is_token].max(-1).mean())}

    options = {**EXACT, "compute_metrics": metrics, "eval_strategy": "steps", "eval_steps": 2}
    ours, theirs = (train(plain_trainer, device, when, **options) for when in ("before", None))
    assert_same_run(ours, theirs, "eval_loss", "eval_top_logit")
    assert_compiled(*ours.reports[:2], ours.reports[4])
    assert_compiled(*ours.reports[2:4], head="the model is not training")


@on_the_cpu
def test_a_checkpoint_resumes_with_or_without_the_call(device):
    theirs = train(plain_trainer, device, **EXACT)
    train(plain_trainer, device, "before", **EXACT, save_strategy="steps", save_steps=1)
    for when in (None, "after"):
        resumed = train(plain_trainer, device, when, resume="run/checkpoint-1", **EXACT)
        assert_same_run(resumed, theirs)
    assert_compiled(*resumed.reports)


@on_each_device
def test_sft_trainer_fuses_the_blocks(device):
    ours, exact = assert_accurate_run(sft_trainer, device, "before")
    for key in ("loss", "entropy"):
        assert distance(ours.logged(key), exact.logged(key)) < 2**-8
    assert_fused(*ours.reports, head=BYPASSED)


@on_each_device
def test_dpo_trainer_fuses_the_blocks_with_and_without_their_adapters(device):
    ours, exact = assert_accurate_run(dpo_trainer, device, "after", has_lora=True)
    assert distance(ours.logged("logps/chosen"), exact.logged("logps/chosen")) < 2**-8
    assert_fused(*ours.reports[0::2], head=BYPASSED)
    assert_fused(*ours.reports[1::2], head="the loss is not fused")  # the reference has no adapters
    assert matmul_count(ours.reports[0]) > matmul_count(ours.reports[1]) == 7


@on_the_cpu
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("has_lora", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize(
    ("make_trainer", "keys"),
    [(sft_trainer, ["entropy", "mean_token_accuracy"]), (dpo_trainer, ["logps/rejected"])],
    ids=["sft", "dpo"],
)
def test_trl_gives_the_same_run(make_trainer, keys, has_lora, when, device):
    options = {**EXACT, "has_lora": has_lora, "gradient_accumulation_steps": 2}
    ours, theirs = (train(make_trainer, device, each, **options) for each in (when, None))
    assert_same_run(ours, theirs, *keys)
    assert_compiled(*ours.reports, head="the loss is not fused")


@pytest.mark.parametrize("is_first", [True, False], ids=["before TRL", "after TRL"])
def test_the_report_follows_calls_that_bypass_the_head(is_first):
    model, inputs = random_model("llama"), batch("llama")
    report = is_first and ef.accelerate(model)
    sft_trainer(model, "cpu")
    report = report or ef.accelerate(model)
    for _ in range(2):
        model(**inputs)
        assert report.swapped == {"lm_head": FUSED_LOSS}
        model(**inputs, fused_lm_head=True)
        assert BYPASSED in report.left["lm_head"]


@pytest.mark.parametrize("is_first", [True, False], ids=["before prepare", "after prepare"])
def test_accelerate_can_remove_its_autocast(is_first):
    ours, inputs = random_model("llama"), batch("llama")
    theirs, accelerator = copy.deepcopy(ours), Accelerator(cpu=True, mixed_precision="bf16")
    report = is_first and ef.accelerate(ours)
    ours = accelerator.prepare(ours)
    report = report or ef.accelerate(ours)
    assert 1e-6 < distance(ours(**inputs).loss, theirs(**inputs).loss) < 2**-8
    assert head_entry(report) == FUSED_LOSS
    assert_same_step(accelerator.unwrap_model(ours, keep_fp32_wrapper=False), theirs, inputs)
    assert (head_entry(report) == FUSED_LOSS) == is_first


def test_the_example_trains_a_folders_model_to_the_same_losses(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for part in (random_model("llama"), tokenizer()):
        part.save_pretrained("model")
    (text := tmp_path / "text").write_text("".join(texts(0)))
    example = runpy.run_path(ROOT / "examples" / "fine_tune.py")
    example["main"]("model", text, steps=4)
    printed = capsys.readouterr().out
    assert FUSED_LOSS in printed
    assert float(re.search(r"differ by at most (\S+)\.\n", printed)[1]) < 1e-4
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
