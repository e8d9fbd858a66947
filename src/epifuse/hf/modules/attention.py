"""Attention whose Q, K and V are one product, and whose output waits for its residual."""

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
from epifuse.hf.patching.rebinding import rebinding_obstacle, rebound
from epifuse.hf.patching.swapping import StandIn, is_unwatched
from epifuse.nn.linear import biased
from epifuse.nn.patch_detection import names_read

_ROTATION = "apply_rotary_pos_emb"
_NORMS = ("q_norm", "k_norm")


class Attention(Deferring):
    """It runs the module's own code, whose projections hand over what is already computed."""

    summary = "Q, K and V in one product"
    inputs: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")
    output: ClassVar[str | None] = "o_proj"

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        missing = {*cls.inputs, cls.output} - {None} - names_read(type(module).forward)
        return f"its code does not use `{missing.pop()}`" if missing else None

    def pending(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers, replaced = [getattr(self, name) for name in self.inputs], self._after_attention()
        if layers and are_fusable(*layers):
            weights, biases = [own.matrix() for own in layers], [own.bias for own in layers]
            replaced.update(self._handing(matmul(hidden_states, weights, _each_biased, *biases)))
        return self.own_class.forward(StandIn(self, replaced), hidden_states, *args, **kwargs)

    def _handing(self, projections: Sequence[Tensor]) -> dict[str, Any]:
        return {
            name: partial(_first, own) for name, own in zip(self.inputs, projections, strict=True)
        }

    def _after_attention(self) -> dict[str, Any]:
        return {self.output: partial(projected, getattr(self, self.output))} if self.output else {}


class BertAttention(Attention):
    inputs, output = ("query", "key", "value"), None


class GPT2Attention(Attention):
    summary = "dropout in its last product"
    inputs, output = (), "c_proj"

    def _after_attention(self) -> dict[str, Any]:
        return {**super()._after_attention(), "resid_dropout": partial(dropped, self.resid_dropout)}


class RotaryAttention(Attention):
    summary = "Q, K and V in one product, with their norms and rotation"
    unrotating_forward: ClassVar[Any]

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        forward = inspect.unwrap(type(module).forward)
        if _ROTATION not in names_read(forward) or not _rotates_halves(
            forward.__globals__[_ROTATION]
        ):
            return "it rotates Q and K in another way"
        return rebinding_obstacle(type(module).forward) or super().obstacle(module)

    @classmethod
    def members(cls, own_class: Any) -> dict[str, Any]:
        forward = rebound(own_class.forward, _ROTATION, _already_rotated)
        return {"unrotating_forward": staticmethod(forward)}

    def pending(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers, angles = (
            [getattr(self, name) for name in self.inputs],
            kwargs.get("position_embeddings"),
        )
        norms = [getattr(self, name) for name in _NORMS if hasattr(self, name)]
        known_norms = all(isinstance(own, RMSNorm) and is_unwatched(own) for own in norms)
        if angles is None or not (known_norms and are_fusable(*layers)):
            return super().pending(hidden_states, *args, **kwargs)
        head_dim: Any = self.head_dim

        def epilogue(*inputs: Any) -> Any:
            *heads, values = _each_biased(*inputs[:6])
            heads = [own.unflatten(-1, (-1, head_dim)) for own in heads]
            for index, norm in enumerate(norms):
                heads[index] = F.rms_norm(
                    heads[index], (head_dim,), inputs[8 + index], norm.variance_epsilon
                )
            return *[_rotated(own, *inputs[6:8]).flatten(-2) for own in heads], values

        # With angles of its own for each sequence, the batch is one matrix, however short they are.
        cos, sin = (own.expand(*hidden_states.shape[:-1], -1).contiguous() for own in angles)
        arguments = *[own.bias for own in layers], cos, sin, *[own.weight for own in norms]
        projections = matmul(hidden_states, [own.matrix() for own in layers], epilogue, *arguments)
        replaced = {**self._after_attention(), **self._handing(projections)}
        replaced.update(dict.fromkeys(_NORMS, _first))
        return self.unrotating_forward(StandIn(self, replaced), hidden_states, *args, **kwargs)


def _first(value: Any, *_: Any) -> Any:
    return value


def _each_biased(*inputs: Any) -> tuple[Tensor, ...]:
    """It takes the products, and then their biases."""
    return tuple(map(biased, inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, -1)
    return heads * cos.unsqueeze(-2) + torch.cat([-high, low], -1) * sin.unsqueeze(-2)


def _rotates_halves(rotate: Any) -> bool:
    """Whether the model's function agrees with ours, on whole numbers."""
    heads, (cos, sin) = (
        torch.arange(48.0, device="cpu").view(1, 3, 2, 8),
        torch.arange(48.0, device="cpu").view(2, 1, 3, 8),
    )
    try:
        found = rotate(heads.transpose(1, 2), heads.transpose(1, 2), cos, sin)
    except Exception:  # a patch may have put a GPU's kernel there
        return False
    return all(torch.equal(own.transpose(1, 2), _rotated(heads, cos, sin)) for own in found)


def _already_rotated(queries: Tensor, keys: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return queries, keys
