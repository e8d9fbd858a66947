"""Benchmarks of Hugging Face models under `ef.accelerate`, at real sizes with random weights."""

import copy
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import epifuse as ef
from epifuse.bench.layers.backend import compiled
from epifuse.bench.layers.comparison import OURS, Row, cases_of
from epifuse.bench.layers.contestants import Step
from epifuse.bench.layers.fine_tuning import accelerated, as_it_is
from epifuse.bench.layers.workloads import LLAMA_1B, TRAINED_TOKENS, WORKLOADS
from epifuse.bench.report import Measurement, Options
from epifuse.bench.timing import in_a_new_process
from epifuse.runtime.compile_threads import THREADS_VARIABLE

TITLE = "Speed relative to the model as it was, sustained, and peak memory"
SUMMARISED = False
FLAGS = ("--compile",)

ENCODED_TOKENS = 64, 512
NEW_TOKENS = (4, 1531), (4, 750), (1, 509), (1, 150)  # in the steps after the first
# The host bounds `generate`, and the host's speed drifts. So many short calls are timed.
_GENERATED_TOKENS, _GENERATION_ROUNDS = 4, 100
_COMPILED_WORKLOADS = "llama1b", "llama1b_512", "llama8b"  # of 4 layers, for `--compile`
_TRAINING = "Llama-3.2-1B, a step of 4 x 2,048 tokens"
_HEATING_ROUNDS = 3


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """The models are fixed, so `--shape` does not apply. Without transformers there are none."""
    if not importlib.util.find_spec("transformers"):
        return []
    benchmarks = training, encoding, generation, first_steps, first_lora_step
    sides = {OURS: accelerated, "torch.compile": compiled}
    rows = [Row(WORKLOADS[name], sides) for name in _COMPILED_WORKLOADS if options.torch_compile]
    return [*cases_of(rows, options.dtype), *(partial(each, options) for each in benchmarks)]


def random_model(kind: str, options: Options, **sizes: Any) -> Any:
    transformers: Any = importlib.import_module("transformers")
    family = getattr(transformers, kind)
    with torch.device("cuda"):
        return family._from_config(family.config_class(**sizes), dtype=options.dtype)


def sharing_copy(model: Any) -> Any:
    """Copy the modules of `model`, and share its parameters with the copy."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _accelerated(model: Any) -> Any:
    ef.accelerate(variant := sharing_copy(model))
    return variant


def random_tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device="cuda")


def check_close(case: str, actual: Tensor, expected: Tensor, bound: float) -> None:
    if not (error := (actual.float() - expected).norm() / expected.float().norm()) <= bound:
        raise AssertionError(f"{case} differs from the model's own by {error:.1%}.")


def _seconds(call: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def side_by_side(
    calls: Mapping[Any, Callable[[], object]], repeats: int = 1, timed_rounds: int = 9
) -> dict[Any, float]:
    """Time `calls` in alternating order, and return their medians in microseconds.

    No CUDA graph is used, because under capture transformers always builds an attention mask.
    """
    orders = itertools.cycle([[*calls], [*reversed([*calls])]])
    rounds = [
        {name: _seconds(calls[name], repeats) for name in next(orders)}
        for _ in range(_HEATING_ROUNDS + timed_rounds)
    ]
    timed = rounds[_HEATING_ROUNDS:]
    return {name: 1e6 * statistics.median(lap[name] for lap in timed) for name in calls}


def _trainer(options: Options) -> tuple[Any, Callable[..., Tensor]]:
    """Return a model, and a function that runs one training step on it or on a sharing copy.

    The step returns one weight's gradient. The learning rate is 0, so the weights do not change.
    Its `shape` takes a smaller batch from the same tokens.
    """
    model = random_model("LlamaForCausalLM", options, **LLAMA_1B, tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    tokens = random_tokens(model, TRAINED_TOKENS)
    first = model.model.layers[0].self_attn.v_proj.weight

    def step(variant: Any, shape: tuple[int, int] = TRAINED_TOKENS) -> Tensor:
        optimizer.zero_grad()
        ids = tokens[: shape[0], : shape[1]].contiguous()
        variant(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        return first.grad  # type: ignore[no-any-return]

    return model, step


def training(options: Options) -> list[Measurement]:
    model, step = _trainer(options)
    steps = {"ours": partial(step, _accelerated(model)), "peer": partial(step, model)}
    check_close("A gradient", steps["ours"](), steps["peer"](), 2**-3)
    peaks = {}
    for name, call in steps.items():
        torch.cuda.reset_peak_memory_stats()
        call()
        peaks[name] = torch.cuda.max_memory_allocated()
    times = side_by_side(steps)
    row = Measurement(_TRAINING, "eager", times["ours"], times["peer"])
    return [replace(row, ours_bytes=peaks["ours"], peer_bytes=peaks["peer"])]


@torch.inference_mode()
def encoding(options: Options) -> list[Measurement]:
    model = random_model("BertModel", options).eval()
    tokens = random_tokens(model, ENCODED_TOKENS)
    ours, peer = (partial(variant, tokens) for variant in (_accelerated(model), model))
    check_close("BERT's output", ours().last_hidden_state, peer().last_hidden_state, 2**-5)
    times = side_by_side({"ours": ours, "peer": peer}, repeats=10)
    return [Measurement("BERT-base, 64 x 512 tokens", "eager", times["ours"], times["peer"])]


def generation(options: Options) -> list[Measurement]:
    model = random_model("LlamaForCausalLM", options, **LLAMA_1B, tie_word_embeddings=True).eval()
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), _GENERATED_TOKENS)
    prompt, variants = random_tokens(model, (1, 64)), {"ours": _accelerated(model), "peer": model}
    calls = {name: partial(each.generate, prompt, **lengths) for name, each in variants.items()}
    if not torch.equal(calls["ours"](), calls["peer"]()):
        raise AssertionError("The generated tokens differ from the model's own.")
    times = side_by_side(calls, timed_rounds=_GENERATION_ROUNDS)
    case = f"Llama-3.2-1B, plain `generate` of {_GENERATED_TOKENS} tokens"
    return [Measurement(case, "eager", times["ours"], times["peer"])]


def first_steps(options: Options) -> list[Measurement]:
    """Time the first training step, and the first at each of some other lengths.

    They run in a new process with empty caches. A second process finds those caches warm.
    """
    torch.cuda.empty_cache()
    cold, warm = in_a_new_process(_first_steps, options, runs=2)
    return [cold[0], replace(warm[0], case="That step's first run, warm caches"), *cold[1:]]


def _first_steps(options: Options) -> list[Measurement]:
    os.environ.pop(THREADS_VARIABLE, None)  # the other benchmarks compile nothing ahead
    model, step = _trainer(options)
    peer_seconds = _seconds(partial(step, model))
    variants = {"accelerated": sharing_copy(model), "as it was": model}
    seconds = _seconds(partial(ef.accelerate, variants["accelerated"]))
    seconds += _seconds(partial(step, variants["accelerated"]))
    measurements = [
        Measurement(
            "That step's first run, empty caches", "eager", 1e6 * seconds, 1e6 * peer_seconds
        )
    ]
    # cuDNN's attention also prepares for each length, so the two series share no length.
    shorter_by = itertools.count(0, 2)
    for name, variant in variants.items():
        measurements += _at_new_lengths(name, partial(step, variant), next(shorter_by))
    return measurements


def _at_new_lengths(name: str, step: Callable[..., Tensor], shorter_by: int) -> list[Measurement]:
    """Time the first step at each new length. Its peer is a later step at the same length."""
    steps = [partial(step, shape=(count, length - shorter_by)) for count, length in NEW_TOKENS]
    firsts = [*map(_seconds, steps)]
    laters = [statistics.median(_seconds(again) for _ in range(3)) for again in steps]
    return [
        Measurement(
            f"A first step of about {count} x {length:,} tokens, against a later one",
            name,
            1e6 * first,
            1e6 * later,
        )
        for (count, length), first, later in zip(NEW_TOKENS, firsts, laters, strict=True)
    ]


def first_lora_step(options: Options) -> list[Measurement]:
    """Time the first step with an adapter on every linear layer, which has more to compile."""
    if not importlib.util.find_spec("peft"):
        return []
    cold, warm = in_a_new_process(_first_lora_step, options, runs=2)
    return [
        Measurement(f"The first step with LoRA, {caches} caches", "eager", *microseconds)
        for caches, microseconds in (("empty", cold), ("warm", warm))
    ]


def _first_lora_step(options: Options) -> tuple[float, float]:
    """Return the microseconds of the first step with `ef.accelerate`, and of the first without."""
    os.environ.pop(THREADS_VARIABLE, None)
    sizes = WORKLOADS["llama1b"].sizes
    workload = replace(WORKLOADS["lora"], sizes=sizes, layers=sizes["num_hidden_layers"])
    step = Step(workload, as_it_is, options.dtype, "cuda")
    peer_seconds = step.seconds()
    seconds = _seconds(partial(ef.accelerate, step.model)) + step.seconds()
    return 1e6 * seconds, 1e6 * peer_seconds
