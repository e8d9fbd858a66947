"""`ef.nn.MoE`: a mixture-of-experts layer with a fused router."""

from functools import partial
from typing import Any, Self, get_args

import torch
from torch import Tensor
from torch.types import Device

from epifuse.api.matmul import matmul
from epifuse.dispatch.args.operands import under_autocast
from epifuse.dispatch.args.precision import Precision
from epifuse.fusions import swiglu
from epifuse.ir.passes.grouping import MAX_GROUPS
from epifuse.lowering.decompositions import MAX_TOP
from epifuse.nn.experts import Experts, Glu, Quantizer, WeightLayout, gated
from epifuse.nn.linear import as_rows, biased, has_hooks
from epifuse.nn.patch_detection import is_unpatched
from epifuse.torch_compat import has_own_hooks, order_children_like

_ROUTER_NAMES = {"mixtral": "gate", "gpt_oss": "router"}
# The blocks of transformers that `MoE` can replace, each with its router and experts classes.
_BLOCKS = {
    "Qwen3MoeSparseMoeBlock": ("Qwen3MoeTopKRouter", "Qwen3MoeExperts"),
    "MixtralSparseMoeBlock": ("MixtralTopKRouter", "MixtralExperts"),
    "GptOssMLP": ("GptOssTopKRouter", "GptOssExperts"),
}
_FOREIGN_ROUTERS = tuple(router for router, _ in _BLOCKS.values())


class MoE(torch.nn.Module):
    """A mixture-of-experts layer: a linear router sends each token to `top_k` gated MLPs.

    Args:
        in_features: The size of the last axis of the input and of the output.
        hidden_features: The hidden width of one expert.
        num_experts: The number of experts, at most 1,024.
        top_k: The number of experts that each token goes to.
        glu: An expert's activation, `glu(up, gate)`: any function that can be traced as part of an
            epilogue.
        renormalize: Whether each token's `top_k` routing weights sum to 1. Otherwise they are taken
            from its softmax over all the experts.
        bias: Whether the router and the experts have biases.
        layout: The model whose state dict the layer has: "mixtral", which is also Qwen3's, or
            "gpt_oss".
        quantize: A function that turns the input of each expert layer into an `ef.QTensor`. For fp8
            experts, use `partial(ef.quantize, format="e4m3", block=128)`.
        precision: "fp8" runs the experts' matmuls, forward and backward, on quantized copies of
            their operands. The parameters and the results keep their dtypes, and so does the
            router's matmul. It cannot be combined with `quantize`.
        jitter_noise: In training, each input element is multiplied by a random factor between
            `1 - jitter_noise` and `1 + jitter_noise`.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Examples:
        >>> layer = ef.nn.MoE(2048, 768, num_experts=128, top_k=8)
        >>> y = layer(x)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        glu: Glu = swiglu,
        renormalize: bool = True,
        bias: bool = False,
        layout: WeightLayout = "mixtral",
        quantize: Quantizer | None = None,
        precision: Precision | None = None,
        jitter_noise: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_options(num_experts, top_k, glu, layout, quantize)
        self.in_features = in_features
        self.top_k, self.renormalize, self.jitter_noise = top_k, renormalize, jitter_noise
        self._router_name, self._returns_weights = _ROUTER_NAMES[layout], False
        router = torch.nn.Linear(in_features, num_experts, bias, device, dtype)
        self.add_module(self._router_name, router)
        sizes = in_features, hidden_features, num_experts
        self.experts = Experts(*sizes, glu, bias, layout, quantize, precision, device, dtype)

    @property
    def precision(self) -> Precision | None:
        """The precision of the experts' matmuls."""
        return self.experts.precision

    @precision.setter
    def precision(self, precision: Precision | None) -> None:
        self.experts.precision = precision

    @classmethod
    def from_transformers(
        cls, block: Any, *, quantize: Quantizer | None = None, precision: Precision | None = None
    ) -> Self:
        """Build a replacement for an MoE block of transformers, sharing the block's parameters.

        Args:
            block: The MoE block of a Qwen3-MoE, Mixtral or gpt-oss model.
            quantize: A function that turns the input of each expert layer into an `ef.QTensor`.
            precision: "fp8" runs the experts' matmuls in fp8, forward and backward.

        Returns:
            The new layer. Like the original block, a replacement for gpt-oss returns the routing
            weights after its output.

        Raises:
            TypeError: If `block` is of another kind.
            ValueError: If `block` has a hook or patched code, which the new layer would not run.
        """
        kind = _checked_kind(block)
        _check_unchanged(block)
        experts, is_gpt_oss = block.experts, kind == "GptOssMLP"
        layout: WeightLayout = "gpt_oss" if is_gpt_oss else "mixtral"
        router = getattr(block, _ROUTER_NAMES[layout])
        if is_gpt_oss:
            glu = partial(swiglu, alpha=experts.alpha, beta=1.0, limit=experts.limit)
        else:  # calling `forward` directly skips hooks, which expect real tensors
            glu = partial(gated, experts.act_fn.forward)
        module = cls(
            router.hidden_dim,
            experts.down_proj.shape[1 if is_gpt_oss else 2],
            router.num_experts,
            router.top_k,
            glu=glu,
            renormalize=getattr(router, "norm_topk_prob", True),
            bias=is_gpt_oss,
            layout=layout,
            quantize=quantize,
            precision=precision,
            jitter_noise=getattr(block, "jitter_noise", 0.0),
            device="meta",
        )
        module._returns_weights = is_gpt_oss
        # Keep the original router, by whose class transformers finds the logits for its auxiliary
        # loss.
        module.add_module(module._router_name, router)
        for name, parameter in experts.named_parameters(recurse=False, remove_duplicate=False):
            module.experts.register_parameter(name, parameter)
        # Keep the block's order of parameters, on which an optimizer's saved state depends.
        order_children_like(module, block)
        return module.train(block.training)

    def forward(self, x: Tensor, *, return_logits: bool = False) -> Any:
        """Route each token to its experts, and return the weighted sum of their outputs.

        Args:
            x: The tokens, of shape (..., in_features).
            return_logits: Whether to return the router's logits too, as for an auxiliary loss.

        Returns:
            The output, with the shape of `x`. With `return_logits`, a tuple that starts with the
            output and ends with the fp32 logits, of shape (tokens, num_experts).
        """
        tokens = as_rows(x, self.in_features).flatten(0, -2)
        if self.training and self.jitter_noise:
            noise = torch.empty_like(tokens).uniform_(1 - self.jitter_noise, 1 + self.jitter_noise)
            tokens = tokens * noise
        (tokens,) = under_autocast([tokens])  # cast once, for both the router and the experts
        weights, experts, *logits = self._route(tokens, return_logits)
        y = self.experts(tokens, experts, weights).reshape(x.shape)
        others = [weights, *logits] if self._returns_weights else logits
        return (y, *others) if others else y

    def _route(self, tokens: Tensor, with_logits: bool) -> tuple[Tensor, ...]:
        """Return the routing weights, the chosen experts and, with `with_logits`, the logits."""

        def choose(acc: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
            logits = biased(acc, bias)
            top, experts = logits.topk(self.top_k)
            if self.renormalize:
                weights = top.softmax(-1)
            else:
                weights = (top - logits.logsumexp(-1, keepdim=True)).exp()
            return (weights, experts, logits.float()) if with_logits else (weights, experts)

        router = getattr(self, self._router_name)
        if _is_fusable(router):
            return tuple(matmul(tokens, router.weight.T, choose, getattr(router, "bias", None)))
        routed = router(tokens)
        if isinstance(routed, Tensor):
            return choose(routed.float(), bias=None)
        logits, weights, experts = routed  # as a router of transformers returns them
        return (weights, experts, logits.float()) if with_logits else (weights, experts)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, renormalize={self.renormalize}"


def _is_fusable(router: torch.nn.Module) -> bool:
    """Whether `router` is of a known class, and unmodified.

    A fused router is never called, so an adapter or a hook on it would be skipped.
    """
    known = type(router) is torch.nn.Linear or type(router).__name__ in _FOREIGN_ROUTERS
    return known and "forward" not in router.__dict__ and not has_hooks(router)


def _checked_kind(block: Any) -> str:
    """Return the class name of `block`, after checking that `MoE` can replace it."""
    kind = type(block).__name__
    if kind not in _BLOCKS:
        raise TypeError(
            f"The block is a {kind}, and must be one of {', '.join(_BLOCKS)}. For another, use "
            "the constructor and `load_state_dict`."
        )
    child_kinds = sorted(type(child).__name__ for child in block.children())
    if child_kinds != sorted(_BLOCKS[kind]):
        raise TypeError(
            f"This {kind} holds {' and '.join(child_kinds)}, and must hold "
            f"{' and '.join(_BLOCKS[kind])}, as an unquantized one of transformers 5 does. Use the "
            "constructor and `load_state_dict`."
        )
    return kind


def _check_unchanged(block: Any) -> None:
    """Raise if `block` has hooks or patched code, which its replacement would not run."""
    experts = block.experts
    (router,) = (child for child in block.children() if child is not experts)
    # A `device_map` wraps `forward` only to move tensors, and keeps the original as `_old_forward`.
    code = [
        (module, getattr(module, "_old_forward", module.forward)) for module in (block, experts)
    ]
    code += [(experts, experts._apply_gate), (router, type(router).forward)]
    changed = [module for module, function in code if not is_unpatched(function)]
    if changed := changed + [module for module in (block, experts) if has_own_hooks(module)]:
        raise ValueError(
            f"This {type(changed[0]).__name__} has a hook or patched code, which its replacement "
            "would not run. Remove that first, or use the constructor and `load_state_dict`."
        )


def _check_options(num_experts: int, top_k: int, glu: Any, layout: Any, quantize: Any) -> None:
    if not 1 <= num_experts <= MAX_GROUPS:
        raise ValueError(f"num_experts={num_experts} must be from 1 to {MAX_GROUPS:,}.")
    if not 1 <= top_k <= min(num_experts, MAX_TOP):
        raise ValueError(
            f"top_k={top_k} must be at least 1, and at most {MAX_TOP} and the number of experts, "
            f"which is {num_experts}."
        )
    if layout not in get_args(WeightLayout):
        raise ValueError(
            f"layout={layout!r} must be 'mixtral', which is Qwen3's too, or 'gpt_oss'."
        )
    if isinstance(glu, type) or not callable(glu):
        raise TypeError(f"glu={glu!r} must be a function of (up, gate), such as ef.fusions.geglu.")
    if quantize is not None and not callable(quantize):
        raise TypeError(
            f"quantize={quantize!r} must be a function, such as "
            "functools.partial(ef.quantize, format='e4m3', block=128)."
        )
