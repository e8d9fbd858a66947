"""Tiny models from transformers, timm and diffusers, with one layer of each kind."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

BATCH, TOKENS, WIDTH, VOCABULARY = 3, 20, 64, 136


class Architecture(NamedTuple):
    """A model, its keyword arguments, and how to get one tensor from what it returns."""

    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    output: Callable = lambda result: result[0]


def _tokens(length=TOKENS):
    return torch.randint(3, VOCABULARY, (BATCH, length))


def _images(side=32, channels=3):
    return torch.randn(BATCH, channels, side, side)


def _text(**more):
    """A padded batch. With `labels`, a model's first output is its loss."""
    mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 3], [TOKENS - 8]])
    return {"input_ids": _tokens(), "attention_mask": mask.long(), **more}


def _transformers(auto_class, model_type, inputs, **sizes):
    transformers = pytest.importorskip("transformers", minversion="5.0")
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    config.use_cache = False
    model = getattr(transformers, auto_class).from_config(config)
    return Architecture(model.eval(), inputs)  # `eval` turns dropout off


_BLOCK = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
_LANGUAGE = {
    **_BLOCK,
    "vocab_size": VOCABULARY,
    **{f"{name}_token_id": index for index, name in enumerate(("pad", "bos", "eos"))},
}
_GROUPED_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
# Every token goes to every expert, since otherwise a rounding could change its route.
_EXPERTS = {**_GROUPED_HEADS, "num_experts_per_tok": 4}


def _decoder(model_type, **sizes):
    inputs = _text(labels=_tokens())
    return _transformers("AutoModelForCausalLM", model_type, inputs, **_LANGUAGE | sizes)


def _encoder(model_type, **sizes):
    return _transformers("AutoModelForMaskedLM", model_type, _text(), **_LANGUAGE | sizes)


def _lora():
    peft = pytest.importorskip("peft")
    model, inputs, _ = _decoder("llama", **_GROUPED_HEADS)
    return Architecture(
        peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16, target_modules="all-linear")),
        inputs,
    )


def _t5():
    sizes = {"d_model": WIDTH, "d_ff": 96, "d_kv": 8, "num_heads": 4, "num_layers": 1}
    return _transformers(
        "AutoModelForSeq2SeqLM",
        "t5",
        _text(decoder_input_ids=_tokens(12), labels=_tokens(12)),
        **sizes,
        vocab_size=VOCABULARY,
        feed_forward_proj="gated-gelu",
    )


def _whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
    return _transformers(
        "AutoModel",
        "whisper",
        {"input_features": torch.randn(BATCH, 16, 48), "decoder_input_ids": _tokens()},
        **{f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes},
        **{key: value for key, value in _LANGUAGE.items() if key not in _BLOCK},
        d_model=WIDTH,
        num_mel_bins=16,
        max_source_positions=24,
        decoder_start_token_id=1,
    )


def _vision(model_type, **sizes):
    sizes = _BLOCK | {"image_size": 32, "patch_size": 8} | sizes
    return _transformers("AutoModel", model_type, {"pixel_values": _images()}, **sizes)


def _timm(name, channels_last=False, **sizes):
    """`name` is a class's or a variant's. Batch norms take the batch's statistics."""
    timm = pytest.importorskip("timm")
    create = getattr(timm.models, name) if name[0].isupper() else partial(timm.create_model, name)
    model = create(num_classes=24, **sizes)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = _images().contiguous(memory_format=layout)
    return Architecture(model.to(memory_format=layout), {"x": images}, lambda result: result)


def _diffusers(name, inputs, **sizes):
    model = getattr(pytest.importorskip("diffusers"), name)(**sizes)
    return Architecture(model.eval(), {**inputs, "timestep": torch.tensor([0.25, 0.5, 1])})


def _unet():
    return _diffusers(
        "UNet2DConditionModel",
        {"sample": _images(8, 8), "encoder_hidden_states": torch.randn(BATCH, 7, 32)},
        in_channels=8,
        out_channels=8,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
        attention_head_dim=2,
    )


_DIFFUSION_BLOCK = {"num_layers": 1, "num_attention_heads": 4, "attention_head_dim": 16}


def _dit():
    inputs = {"hidden_states": _images(8, 4), "class_labels": torch.arange(BATCH)}
    return _diffusers("DiTTransformer2DModel", inputs, **_DIFFUSION_BLOCK, sample_size=8)


def _prompt():
    return {
        "encoder_hidden_states": torch.randn(BATCH, 7, 32),
        "pooled_projections": torch.randn(BATCH, 24),
    }


def _stable_diffusion_3():
    return _diffusers(
        "SD3Transformer2DModel",
        {"hidden_states": _images(8, 16), **_prompt()},
        **_DIFFUSION_BLOCK,
        sample_size=8,
        joint_attention_dim=32,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=24,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
    )


def _flux():
    positions = {"img_ids": torch.randint(4, (16, 3)), "txt_ids": torch.zeros(7, 3).long()}
    return _diffusers(
        "FluxTransformer2DModel",
        {"hidden_states": torch.randn(BATCH, 16, 16), **_prompt(), **positions},
        **_DIFFUSION_BLOCK,
        num_single_layers=1,
        in_channels=16,
        joint_attention_dim=32,
        pooled_projection_dim=24,
        axes_dims_rope=(4, 6, 6),
    )


_PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH}
_FULL_ATTENTION = {"layer_types": ["full_attention"]}

ARCHITECTURES = {
    # Dense decoders.
    "llama": partial(_decoder, "llama", **_GROUPED_HEADS, tie_word_embeddings=True),
    "llama with LoRA": _lora,
    "qwen2": partial(_decoder, "qwen2", **_GROUPED_HEADS),
    "qwen3": partial(_decoder, "qwen3", **_GROUPED_HEADS),
    "gemma2": partial(_decoder, "gemma2", **_GROUPED_HEADS, final_logit_softcapping=3.0),
    "phi3": partial(_decoder, "phi3"),
    "olmo2": partial(_decoder, "olmo2"),
    "cohere": partial(_decoder, "cohere"),
    "gpt2": partial(_decoder, "gpt2"),
    "gpt_neox": partial(_decoder, "gpt_neox"),
    "falcon": partial(_decoder, "falcon"),
    # Mixtures of experts. Llama 4's RoPE is in complex numbers.
    "mixtral": partial(_decoder, "mixtral", **_EXPERTS, num_local_experts=4),
    "qwen3_moe": partial(
        _decoder, "qwen3_moe", **_EXPERTS, num_experts=4, moe_intermediate_size=32
    ),
    "gpt_oss": partial(_decoder, "gpt_oss", **_EXPERTS, **_FULL_ATTENTION, num_local_experts=4),
    "llama4": partial(_decoder, "llama4_text", **_EXPERTS, num_local_experts=4),
    "deepseek_v3": partial(
        _decoder,
        "deepseek_v3",
        **dict.fromkeys(("n_routed_experts", "num_experts_per_tok", "num_key_value_heads"), 4),
        **dict.fromkeys(("moe_intermediate_size", "q_lora_rank", "kv_lora_rank"), 32),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
        n_group=1,
        topk_group=1,
        first_k_dense_replace=0,
    ),
    # Encoders, and encoders with decoders.
    "bert": partial(_encoder, "bert"),
    "modernbert": partial(_encoder, "modernbert", cls_token_id=1, sep_token_id=2),
    "deberta": partial(_encoder, "deberta-v2", relative_attention=True, pos_att_type=["c2p"]),
    "t5": _t5,
    "whisper": _whisper,
    # Vision.
    "clip": partial(_vision, "clip_vision_model"),
    "dinov2": partial(_vision, "dinov2", use_swiglu_ffn=True),
    "timm vit": partial(_timm, "vit_tiny_patch16_224", **_PATCHES, depth=1, num_heads=4),
    "timm eva02": partial(_timm, "eva02_tiny_patch14_224", **_PATCHES, depth=1, num_heads=4),
    "timm swin": partial(
        _timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=32,
        depths=(2,),  # the second block shifts its windows
        num_heads=(2,),
        window_size=4,
        drop_path_rate=0.0,
    ),
    "timm mixer": partial(_timm, "MlpMixer", **_PATCHES, num_blocks=1),
    "timm convnext": partial(_timm, "convnext_tiny", depths=(1, 0, 0, 0), dims=(32,) * 4),
    "timm resnet": partial(
        _timm, "resnet50", channels_last=True, layers=(1,) * 4, channels=(16,) * 4, output_stride=8
    ),
    # Diffusion.
    "unet": _unet,
    "dit": _dit,
    "stable diffusion 3": _stable_diffusion_3,
    "flux": _flux,
}


def build(name):
    """Return an architecture in bf16, with weights for which every operation shows in the result.

    Models start with biases of 0, gains of 1 and tiny layer scales, which would hide a mistake.
    """
    architecture = ARCHITECTURES[name]()
    with torch.no_grad():
        for parameter in architecture.model.parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) / 4
            else:
                inputs = (
                    parameter.shape[1:].numel() if parameter.dim() == 4 else parameter.shape[-1]
                )
                parameter.normal_(std=inputs**-0.5)
    return in_dtype(architecture, torch.bfloat16)


def in_dtype(architecture, dtype):
    """Convert the model, in place, and its inputs."""
    model, inputs, output = architecture
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    return Architecture(model.to(dtype), inputs, output)
