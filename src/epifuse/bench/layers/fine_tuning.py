"""Benchmarks of training steps under `ef.accelerate`, against `liger-kernel` 0.8.7."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import epifuse as ef
from epifuse.bench.layers.comparison import OURS, Row, cases_of
from epifuse.bench.layers.workloads import WORKLOADS, Instance
from epifuse.bench.report import Measurement, Options

TITLE = "Speed of a step of 4 layers relative to Liger, peak memory, and the first step's time"
SUMMARISED = True
FLAGS = ()

_QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_GEMMA = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
FINE_TUNED = {
    **{name: WORKLOADS[name] for name in ("llama1b", "llama1b_512", "llama8b", "lora")},
    "qwen": replace(WORKLOADS["llama1b"], title="Qwen2.5-1.5B, 4 x 2,048 tokens", sizes=_QWEN),
    "gemma": replace(WORKLOADS["llama1b"], title="Gemma-3-1B, 4 x 2,048 tokens", sizes=_GEMMA),
}


def as_it_is(instance: Instance) -> Callable[..., Any]:
    """Eager transformers skips a mask that is not needed, so every side has its usual attention."""
    model: Any = instance.model
    model.set_attn_implementation("sdpa")
    return instance.function


def accelerated(instance: Instance) -> Callable[..., Any]:
    ef.accelerate(instance.model)
    return as_it_is(instance)


def with_liger(instance: Instance) -> Callable[..., Any]:
    """Liger's defaults are all its patches: RoPE, the norms, the MLP and the fused loss."""
    patches = importlib.import_module("liger_kernel.transformers")
    model: Any = instance.model
    getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")(
        model=model.get_base_model() if hasattr(model, "get_base_model") else model
    )
    return as_it_is(instance)


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """Without Liger, the peer is the model as it is."""
    has_liger = importlib.util.find_spec("liger_kernel") is not None
    sides = {OURS: accelerated, **({"Liger": with_liger} if has_liger else {"eager": as_it_is})}
    return cases_of([Row(workload, sides) for workload in FINE_TUNED.values()], options.dtype)
