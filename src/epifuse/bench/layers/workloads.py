"""The models that `epifuse bench backend` times, at real widths and with random weights."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epifuse.bench.layers.plain_models import Dit, Gpt


class Instance(NamedTuple):
    """A model, and the function of it that is compiled, with that function's inputs.

    The function returns a loss in training, or a transformers output that holds one. Or else it
    returns a tensor whose gradient is `output_grad`.
    """

    model: nn.Module
    function: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    output_grad: Tensor | None = None


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark.

    Attributes:
        title: The row's name in the table.
        build: Makes an `Instance` on the default device, from this workload and a 16-bit dtype.
        sizes: The keywords of the model's constructor, apart from its number of layers.
        batch: The number of sequences and their length, or of images and their side.
        packages: The optional packages that `build` imports.
        trains: Whether a step has a backward pass.
        autocasts: Whether a step runs under autocast.
        tolerance: The bound on the relative error of the gradients or, in inference, the output.
        layers: The number of transformer blocks, or the most blocks in a stage of a ResNet.
    """

    title: str
    build: Callable[["Workload", torch.dtype], Instance]
    sizes: Mapping[str, Any]
    batch: tuple[int, int]
    packages: tuple[str, ...] = ()
    trains: bool = True
    autocasts: bool = False
    tolerance: float = 2**-4
    layers: int = 4


def _unmasked_attention(transformers: Any) -> str:
    """Return the name of an attention that is transformers' "sdpa", but is given no mask.

    Compiled, transformers builds a mask for "sdpa" that an unpadded batch does not need. It builds
    none for the same function under another name.
    """
    name, attention = "sdpa_without_a_mask", transformers.AttentionInterface
    attention.register(name, attention()["sdpa"])
    return name


def _language_model(workload: Workload, dtype: torch.dtype) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(
        **{**workload.sizes, "num_hidden_layers": workload.layers}, use_cache=False
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.set_attn_implementation(_unmasked_attention(transformers))
    return model


def _returning_the_loss(model: Any, workload: Workload) -> Instance:
    def loss(tokens: Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens).loss

    return Instance(model, loss, (torch.randint(model.config.vocab_size, workload.batch),))


def _decoder(workload: Workload, dtype: torch.dtype) -> Instance:
    return _returning_the_loss(_language_model(workload, dtype), workload)


def _decoder_with_logits(workload: Workload, dtype: torch.dtype) -> Instance:
    """The function returns all that the module does, as under `torch.compile(model)`."""
    model, _, inputs, _ = _decoder(workload, dtype)
    return Instance(model, lambda tokens: model(input_ids=tokens, labels=tokens), inputs)


def _decoder_with_lora(workload: Workload, dtype: torch.dtype) -> Instance:
    """peft keeps the adapters in fp32. Both halves are random here, so both have gradients."""
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(_language_model(workload, dtype), config)
    return _returning_the_loss(model, workload)


def _gpt(workload: Workload, _: torch.dtype) -> Instance:
    model = Gpt(workload.layers, **workload.sizes, context=workload.batch[1])
    tokens = (torch.randint(workload.sizes["vocabulary"], workload.batch) for _ in range(2))
    return Instance(model, model, tuple(tokens))


def _dit(workload: Workload, dtype: torch.dtype) -> Instance:
    model = Dit(workload.layers, **workload.sizes, context=workload.batch[1]).to(dtype)
    patches = torch.randn(*workload.batch, workload.sizes["patch_size"], dtype=dtype)
    return Instance(model, model, (patches, 1000 * torch.rand(workload.batch[0])))


def _classifier(model: Any, workload: Workload, dtype: torch.dtype) -> Instance:
    """Train `model` with fp32 weights, or run it in `dtype`. The images are channels-last."""
    count, side = workload.batch
    images = torch.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last)
    model.to(memory_format=torch.channels_last)
    if not workload.trains:
        return Instance(model.to(dtype), model, (images.to(dtype),))

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images), labels)

    return Instance(model, loss, (images, torch.randint(model.num_classes, (count,))))


def _vit(workload: Workload, dtype: torch.dtype) -> Instance:
    model = importlib.import_module("timm").create_model(
        "vit_base_patch16_224", depth=workload.layers, img_size=workload.batch[1], **workload.sizes
    )
    return _classifier(model, workload, dtype)


def _resnet(workload: Workload, dtype: torch.dtype) -> Instance:
    blocks = [min(count, workload.layers) for count in (3, 4, 6, 3)]
    model = importlib.import_module("timm").create_model(
        "resnet50", layers=blocks, **workload.sizes
    )
    for module in model.modules():
        # timm starts each residual branch with a gain of 0, which would hide the branch's errors.
        if isinstance(module, nn.BatchNorm2d) and not module.weight.any():
            nn.init.constant_(module.weight, 0.25)
    return _classifier(model, workload, dtype)


TRAINED_TOKENS = 4, 2048
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_8B = {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_TIED_LLAMA = {"model_type": "llama", "tie_word_embeddings": True}
_LLAMA_1B = {**LLAMA_1B, **_TIED_LLAMA}
_LLAMA_3B = {**_LLAMA_1B, "hidden_size": 3072, "num_attention_heads": 24}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "experts_implementation": "grouped_mm",
}
_TRANSFORMERS, _TIMM = ("transformers",), ("timm",)

WORKLOADS = {
    "llama1b": Workload(
        "Llama-3.2-1B, 4 x 2,048 tokens", _decoder, _LLAMA_1B, TRAINED_TOKENS, _TRANSFORMERS
    ),
    "llama1b_logits": Workload(
        "Llama-3.2-1B, returning the logits too",
        _decoder_with_logits,
        _LLAMA_1B,
        TRAINED_TOKENS,
        _TRANSFORMERS,
    ),
    "llama1b_512": Workload(
        "Llama-3.2-1B, 512 tokens", _decoder, _LLAMA_1B, (1, 512), _TRANSFORMERS
    ),
    "llama8b": Workload(
        "Llama-3-8B, 4 x 2,048 tokens",
        _decoder,
        {**LLAMA_8B, "model_type": "llama"},
        TRAINED_TOKENS,
        _TRANSFORMERS,
    ),
    "lora": Workload(
        "Llama-3.2-3B with LoRA, 4 x 2,048 tokens",
        _decoder_with_lora,
        _LLAMA_3B,
        TRAINED_TOKENS,
        ("transformers", "peft"),
        autocasts=True,
    ),
    # A difference in rounding sends some tokens to other experts.
    "moe": Workload(
        "Qwen3-30B-A3B, 4 x 2,048 tokens",
        _decoder,
        _QWEN3_MOE,
        TRAINED_TOKENS,
        _TRANSFORMERS,
        tolerance=2**-2,
    ),
    "gpt": Workload(
        "A GPT of width 768, 16 x 1,024 tokens",
        _gpt,
        {"width": 768, "heads": 12, "vocabulary": 50304},
        (16, 1024),
        autocasts=True,
    ),
    "vit": Workload("ViT-B/16, 128 images", _vit, {}, (128, 224), _TIMM, autocasts=True),
    "dit": Workload(
        "DiT-XL/2, inference on 16 x 1,024 patches",
        _dit,
        {"width": 1152, "heads": 16, "patch_size": 16},
        (16, 1024),
        trains=False,
    ),
    "resnet_inference": Workload(
        "ResNet-50, inference on 128 images", _resnet, {}, (128, 224), _TIMM, trains=False
    ),
    # A difference in rounding flips some ReLUs, and each layer's gradient inherits the flips.
    "resnet": Workload(
        "ResNet-50, 128 images", _resnet, {}, (128, 224), _TIMM, autocasts=True, tolerance=2**-1
    ),
}
