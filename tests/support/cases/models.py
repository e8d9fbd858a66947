"""Small random models of transformers, of families that differ in what `ef.accelerate` meets."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.0")

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.08}
TEXT = {**SIZES, "vocab_size": 136, "bos_token_id": None, "eos_token_id": None}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "moe_intermediate_size": 64}
LATENT |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "cls_token_id", "sep_token_id"), 0)
SEQ2SEQ = {"vocab_size": 136, "d_model": 128, "decoder_start_token_id": 1, "pad_token_id": 0}
T5 = {**SEQ2SEQ, "d_ff": 192, "d_kv": 32, "num_heads": 4, "num_layers": 2, "dropout_rate": 0.0}
WHISPER = {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 80}
WHISPER |= {"bos_token_id": None, "eos_token_id": None} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 192}.items()
}
GEMMA_3 = {"text_config": DECODER, "vision_config": {**SIZES, "image_size": 16, "patch_size": 4}}
GEMMA_3 |= {"mm_tokens_per_image": 4, "image_token_index": 0}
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
    "qwen2": ("Qwen2", "ForCausalLM", DECODER),
    "gemma2": (
        "Gemma2",
        "ForCausalLM",
        {**DECODER, "sliding_window": 5, "final_logit_softcapping": 1.5},
    ),
    "phi3": ("Phi3", "ForCausalLM", {**TEXT, "pad_token_id": 0, "partial_rotary_factor": 0.5}),
    "olmo2": ("Olmo2", "ForCausalLM", DECODER),
    "granite": ("Granite", "ForCausalLM", {**DECODER, "logits_scaling": 3.0}),
    "cohere": ("Cohere", "ForCausalLM", {**DECODER, "logit_scale": 0.3}),
    "deepseek-v3": (
        "DeepseekV3",
        "ForCausalLM",
        {**TEXT, **LATENT, "num_experts_per_tok": 2, "n_routed_experts": 4},
    ),
    "modernbert": ("ModernBert", "ForMaskedLM", {**TEXT, **SPECIAL_TOKENS, "local_attention": 4}),
    "t5": ("T5", "ForConditionalGeneration", T5),
    "whisper": ("Whisper", "ForConditionalGeneration", WHISPER),
    "gemma3-vision": ("Gemma3", "ForConditionalGeneration", GEMMA_3),
    "vit": ("ViT", "ForImageClassification", {**SIZES, "image_size": 16, "patch_size": 4}),
}


def every_expert(name):
    """The options with which each token takes all experts, so that no near tie decides a result."""
    return {"num_experts_per_tok": 4} if "num_experts_per_tok" in MODELS[name][2] else {}


def random_model(name, **options):
    family, head, sizes = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(sizes) | options)
    model = getattr(transformers, family + head)(config)
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():  # so that it affects the result
            parameter.data += torch.randn_like(parameter) / 8
    return model
