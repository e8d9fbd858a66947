"""Which of transformers' classes becomes what. A new family is some rows here."""

from typing import Any

import torch

from epifuse.hf.modules import attention, experts, layers, mlps
from epifuse.hf.modules.decoders import Decoder
from epifuse.hf.modules.heads import CausalLM
from epifuse.hf.modules.norms import RMSNorm
from epifuse.hf.modules.projections import Projection, TransposedProjection
from epifuse.hf.patching.swapping import Fused
from epifuse.nn.patch_detection import is_published, is_unpatched

_LIKE_LLAMA = {
    "Attention": attention.RotaryAttention,
    "MLP": mlps.GatedMLP,
    "Experts": experts.Experts,
    "RMSNorm": RMSNorm,
    "DecoderLayer": layers.Layer,
    "Model": Decoder,
    "ForCausalLM": CausalLM,
}
_FUSED: dict[str, type[Fused] | None] = {
    **{
        family + part: fused
        for family in ("Llama", "Mistral", "Qwen3", "Qwen3Moe", "Mixtral", "GptOss")
        for part, fused in _LIKE_LLAMA.items()
    },
    "GptOssAttention": attention.Attention,  # its angles are half as wide
    "GptOssMLP": None,
    "GptOssModel": None,  # its attention cannot be PyTorch's
    "GptOssExperts": experts.GptOssExperts,
    "Conv1D": TransposedProjection,
    "GPT2Attention": attention.GPT2Attention,
    "GPT2MLP": mlps.GPT2MLP,
    "GPT2Block": layers.Layer,
    "GPT2Model": Decoder,
    "GPT2LMHeadModel": CausalLM,
    "BertSelfAttention": attention.BertAttention,
    "BertSelfOutput": layers.BertOutput,
    "BertOutput": layers.BertOutput,
    "BertLayer": layers.BertLayer,
    "ViTAttention": attention.Attention,
    "ViTMLP": mlps.MLP,
    "ViTLayer": layers.Layer,
}
# The first is fused by its parent, and a router's own rounding decides its near ties.
NEEDS_NOTHING = ("BertIntermediate", "Qwen3MoeTopKRouter", "MixtralTopKRouter", "GptOssTopKRouter")


def fused_class(module: Any) -> type[Fused] | None:
    """A model's own code from the Hub may reuse a name, and a library may patch a class."""
    kind = type(module)
    if kind is torch.nn.Linear:
        return Projection
    is_known = is_published(kind.__module__) and is_unpatched(kind.forward)
    return _FUSED.get(kind.__name__) if is_known else None
