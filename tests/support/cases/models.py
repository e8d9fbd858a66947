"""Small random models of transformers, one of each family that `ef.accelerate` knows."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.0")

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.08}
TEXT = {**SIZES, "vocab_size": 136, "bos_token_id": None, "eos_token_id": None}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("Llama", "ForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "llama with biases": (
        "Llama",
        "ForCausalLM",
        {**DECODER, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("Mistral", "ForCausalLM", {**DECODER, "sliding_window": 5}),
    "qwen3": ("Qwen3", "ForCausalLM", DECODER),
    "gpt2": ("GPT2", "LMHeadModel", {**TEXT, "resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}),
    "qwen3-moe": (
        "Qwen3Moe",
        "ForCausalLM",
        {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 128},
    ),
    "mixtral": ("Mixtral", "ForCausalLM", {**EXPERTS, "num_local_experts": 4}),
    "gpt-oss": ("GptOss", "ForCausalLM", {**EXPERTS, "num_local_experts": 4}),
    "bert": (
        "Bert",
        "ForMaskedLM",
        {**TEXT, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
    "vit": ("ViT", "ForImageClassification", {**SIZES, "image_size": 16, "patch_size": 4}),
}


def random_model(name, **options):
    family, head, sizes = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**sizes | options)
    model = getattr(transformers, family + head)(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # so that biases and norms affect the result
            parameter.data += torch.randn_like(parameter) / 8
    return model
