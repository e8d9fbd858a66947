"""The fused form of each class of transformers. A new model family adds rows to these tables."""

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
# Modules that the report does not list as left. BertIntermediate is fused by its parent. A router
# stays as it is, because its own rounding decides near ties between experts.
NEEDS_NOTHING = ("BertIntermediate", "Qwen3MoeTopKRouter", "MixtralTopKRouter", "GptOssTopKRouter")


def fused_class(module: Any) -> type[Fused] | None:
    """The fused form of `module`, or None.

    The name is not enough: a model's own code from the Hub may reuse a name, and a library may
    patch a class.
    """
    kind = type(module)
    if kind is torch.nn.Linear:
        return Projection
    is_known = is_published(kind.__module__) and is_unpatched(kind.forward)
    return _FUSED.get(kind.__name__) if is_known else None
