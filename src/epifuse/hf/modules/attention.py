"""Attention that computes Q, K and V in one call, and defers its output projection."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.api.matmul import matmul
from epifuse.hf.modules.deferred_matmul import Deferring, dropped, projected
from epifuse.hf.modules.norms import RMSNorm
from epifuse.hf.modules.projections import are_fusable
from epifuse.hf.patching.rebinding import rebound, why_not_rebindable
from epifuse.hf.patching.swapping import ModuleProxy, can_bypass
from epifuse.nn.linear import biased
from epifuse.nn.patch_detection import names_read

_ROTATION = "apply_rotary_pos_emb"
_NORMS = ("q_norm", "k_norm")


class Attention(Deferring):
    """Runs the module's original code, with projections that return precomputed Q, K and V."""

    summary = "Q, K and V in one matmul"
    inputs: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")
    output: ClassVar[str | None] = "o_proj"

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        missing = {*cls.inputs, cls.output} - {None} - names_read(type(module).forward)
        return f"its code does not use `{missing.pop()}`" if missing else None

    def pending(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers, replaced = [getattr(self, name) for name in self.inputs], self._after_attention()
        if layers and are_fusable(*layers):
            weights, biases = [layer.matrix() for layer in layers], [layer.bias for layer in layers]
            replaced.update(self._returning(matmul(hidden_states, weights, _each_biased, *biases)))
        return self.original_class.forward(
            ModuleProxy(self, replaced), hidden_states, *args, **kwargs
        )

    def _returning(self, projections: Sequence[Tensor]) -> dict[str, Any]:
        """Replacements for the input layers, each of which returns one of `projections`."""
        return {
            name: partial(_first, projection)
            for name, projection in zip(self.inputs, projections, strict=True)
        }

    def _after_attention(self) -> dict[str, Any]:
        return {self.output: partial(projected, getattr(self, self.output))} if self.output else {}


class BertAttention(Attention):
    inputs, output = ("query", "key", "value"), None


class GPT2Attention(Attention):
    summary = "dropout in its last matmul"
    inputs, output = (), "c_proj"

    def _after_attention(self) -> dict[str, Any]:
        return {**super()._after_attention(), "resid_dropout": partial(dropped, self.resid_dropout)}


class RotaryAttention(Attention):
    """Attention that also applies the Q and K norms and the rotary embedding in the epilogue."""

    summary = "Q, K and V in one matmul, with their norms and rotation"
    unrotating_forward: ClassVar[Any]

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        forward = inspect.unwrap(type(module).forward)
        if _ROTATION not in names_read(forward) or not _rotates_halves(
            forward.__globals__[_ROTATION]
        ):
            return "it rotates Q and K in another way"
        return why_not_rebindable(type(module).forward) or super().why_unsupported(module)

    @classmethod
    def members(cls, original_class: Any) -> dict[str, Any]:
        forward = rebound(original_class.forward, _ROTATION, _already_rotated)
        return {"unrotating_forward": staticmethod(forward)}

    def pending(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers, angles = (
            [getattr(self, name) for name in self.inputs],
            kwargs.get("position_embeddings"),
        )
        norms = [getattr(self, name) for name in _NORMS if hasattr(self, name)]
        known_norms = all(isinstance(norm, RMSNorm) and can_bypass(norm) for norm in norms)
        if angles is None or not (known_norms and are_fusable(*layers)):
            return super().pending(hidden_states, *args, **kwargs)
        head_dim: Any = self.head_dim

        def epilogue(*inputs: Any) -> Any:
            *heads, values = _each_biased(*inputs[:6])
            heads = [head.unflatten(-1, (-1, head_dim)) for head in heads]
            for index, norm in enumerate(norms):
                heads[index] = F.rms_norm(
                    heads[index], (head_dim,), inputs[8 + index], norm.variance_epsilon
                )
            return *[_rotated(head, *inputs[6:8]).flatten(-2) for head in heads], values

        # With angles expanded for each sequence, the batch folds into one matrix, however short the
        # sequences are.
        cos, sin = (table.expand(*hidden_states.shape[:-1], -1).contiguous() for table in angles)
        biases, norm_weights = [layer.bias for layer in layers], [norm.weight for norm in norms]
        arguments = *biases, cos, sin, *norm_weights
        projections = matmul(
            hidden_states, [layer.matrix() for layer in layers], epilogue, *arguments
        )
        replaced = {**self._after_attention(), **self._returning(projections)}
        replaced.update(dict.fromkeys(_NORMS, _first))
        return self.unrotating_forward(ModuleProxy(self, replaced), hidden_states, *args, **kwargs)


def _first(value: Any, *_: Any) -> Any:
    return value


def _each_biased(*inputs: Any) -> tuple[Tensor, ...]:
    """Add each bias to its accumulator. `inputs` are the accumulators, and then the biases."""
    return tuple(map(biased, inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, -1)
    return heads * cos.unsqueeze(-2) + torch.cat([-high, low], -1) * sin.unsqueeze(-2)


def _rotates_halves(rotate: Any) -> bool:
    """Whether the model's `rotate` agrees with `_rotated`, on small integers that are exact."""
    heads, (cos, sin) = (
        torch.arange(48.0, device="cpu").view(1, 3, 2, 8),
        torch.arange(48.0, device="cpu").view(2, 1, 3, 8),
    )
    try:
        rotated = rotate(heads.transpose(1, 2), heads.transpose(1, 2), cos, sin)
    except Exception:  # a patch may have put a GPU-only kernel there
        return False
    return all(torch.equal(result.transpose(1, 2), _rotated(heads, cos, sin)) for result in rotated)


def _already_rotated(queries: Tensor, keys: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return queries, keys
