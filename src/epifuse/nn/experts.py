"""The experts of `ef.nn.MoE`: their weights, and their two grouped matmuls."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.types import Device

from epifuse.api.chain import chain
from epifuse.dispatch.args.precision import Precision, checked_precision
from epifuse.dispatch.args.stage import Fp8Stage, Inverted, Stage, per_group
from epifuse.dispatch.moe_combine import combined
from epifuse.dispatch.run.moe_sort import sort_choices
from epifuse.formats.qtensor import QTensor
from epifuse.fusions import Activation
from epifuse.ir.graph import COPY_BLOCK
from epifuse.moe import check_choices, combine
from epifuse.nn.expert_checkpoints import BIASES, WEIGHTS, fuse_experts
from epifuse.nn.linear import biased, joined_repr, precision_repr
from epifuse.plan.config import Config

Glu = Callable[[Tensor, Tensor], Tensor]  # takes the up projection, and then the gate
Quantizer = Callable[[Tensor], Tensor]
# A low-rank term that is added to the experts' weights, as its (experts, inputs, rank) and
# (experts, rank, outputs) factors.
LowRank = tuple[Tensor, Tensor]
WeightLayout = Literal["mixtral", "gpt_oss"]

# `sort` has checked the choices and made the offsets and indices, so the kernels need not check
# them again.
_UNCHECKED = Config(checked=False)


class Experts(torch.nn.Module):
    """The experts of an MoE layer, with the parameters and call of those in transformers."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    precision: Precision | None = None  # a module that version 0.1.0 pickled has none of its own

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        glu: Glu,
        bias: bool,
        layout: WeightLayout,
        quantize: Quantizer | None,
        precision: Precision | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features = in_features, hidden_features
        self.num_experts, self.glu, self.layout, self.quantize = num_experts, glu, layout, quantize
        self.precision = precision
        self.is_transposed = layout == "gpt_oss"  # PEFT also reads this attribute, by this name

        def empty(*shape: int) -> Parameter:
            return Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        widths = (in_features, 2 * hidden_features), (hidden_features, in_features)
        for weight_name, bias_name, (inputs, outputs) in zip(WEIGHTS, BIASES, widths, strict=True):
            shape = (inputs, outputs) if layout == "gpt_oss" else (outputs, inputs)
            self.register_parameter(weight_name, empty(*shape))
            self.register_parameter(bias_name, empty(outputs) if bias else None)
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "precision" and checked_precision(value) and self.quantize is not None:
            raise ValueError(
                f"precision={value!r} quantizes the input of each expert layer itself. Leave "
                "`quantize` out."
            )
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Initialize each expert's layers as `torch.nn.Linear` does."""
        for name, parameter in self.named_parameters(recurse=False):
            bound = (self.hidden_features if "down" in name else self.in_features) ** -0.5
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts.

        `x` has shape (T, in_features). The chosen `experts` and their `weights` have shape (T, k).
        """
        self._check(x, experts, weights)
        gate_up, down, biases = (
            self.gate_up_proj,
            self.down_proj,
            (self.gate_up_proj_bias, self.down_proj_bias),
        )
        matrices = (gate_up, down) if self.is_transposed else (gate_up.mT, down.mT)
        quantizers = self.quantize, self.quantize
        layers = ExpertLayers(*matrices, *biases, self._activation, *quantizers, self.precision)
        return through_experts(layers, x, experts, weights)

    def _activation(self, acc: Tensor) -> Tensor:
        """gpt-oss interleaves the gate and up columns. Otherwise the gate's come first."""
        gate, up = (acc[..., ::2], acc[..., 1::2]) if self.is_transposed else acc.chunk(2, -1)
        return self.glu(up, gate)

    def _check(self, x: Tensor, experts: Tensor, weights: Tensor) -> None:
        fits = x.shape[1:] == (self.in_features,) and experts.shape[:1] == x.shape[:1]
        if not fits or weights.shape != experts.shape:
            raise ValueError(
                f"The tokens, experts and weights have shapes {tuple(x.shape)}, "
                f"{tuple(experts.shape)} and {tuple(weights.shape)}, but must have "
                f"(T, {self.in_features}), (T, k) and (T, k)."
            )

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        fuse_experts(
            state, prefix, self.num_experts, self.layout == "gpt_oss", self.down_proj.dtype
        )
        for name in WEIGHTS if metadata.get("assign_to_params_buffers") else ():
            if isinstance(state.get(prefix + name), QTensor):
                # An assigned tensor inherits `requires_grad` from the parameter that it replaces,
                # so freeze that parameter first.
                frozen = Parameter(getattr(self, name).detach(), requires_grad=False)
                self.register_parameter(name, frozen)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return joined_repr(
            f"in_features={self.in_features}, hidden_features={self.hidden_features}, "
            f"num_experts={self.num_experts}, bias={self.down_proj_bias is not None}, "
            f"layout={self.layout!r}",
            precision_repr(self.precision),
        )


class ExpertLayers(NamedTuple):
    """The weights and options of all the experts. Each weight is (experts, inputs, outputs)."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Activation  # from the first layer's output to the second layer's input
    quantize_input: Quantizer | None
    quantize_hidden: Quantizer | None
    precision: Precision | None
    updates: tuple[LowRank | None, LowRank | None] = None, None  # of `gate_up` and of `down`
    # Whether `quantize_hidden` gives int8 with a calibrated scale. That scale is too coarse for
    # rows that the routing weights have already made smaller.
    hidden_is_static_int8: bool = False


def through_experts(layers: ExpertLayers, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Sort the tokens `x` by their `experts`, run both layers, and sum the weighted results."""
    gate_up, gate_up_bias = layers.gate_up, layers.gate_up_bias
    down, down_bias = layers.down, layers.down_bias
    activation, quantize, precision = layers.activation, layers.quantize_hidden, layers.precision
    inputs = x, weights, gate_up, down, gate_up_bias, down_bias
    needs_grad = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in inputs
    )
    has_update = layers.updates[0] is not None or layers.updates[1] is not None
    if has_update or (needs_grad and layers.hidden_is_static_int8):
        return _with_routing_weights_last(layers, x, experts, weights)
    # An fp8 wgrad sums over blocks of rows that share a scale, so no block may span two experts.
    pads = needs_grad and precision is not None
    check_choices(experts, gate_up.shape[0])
    offsets, gather, slots, order = sort_choices(
        experts, gate_up.shape[0], COPY_BLOCK if pads else 1
    )
    tokens, stage = Inverted(gather, slots), Fp8Stage if precision else Stage

    def hidden(acc: Tensor, bias: Tensor | None, weight: Tensor | None, token: Any) -> Tensor:
        acc = biased(acc, bias)
        if token is None:
            return _quantized(_weighted(activation(acc), weight), quantize)
        # A padding row's weight of 0 would not cancel a NaN in the activation or its derivative.
        has_token = token >= 0
        acc = torch.where(has_token, acc, acc.detach())
        return torch.where(has_token, _weighted(activation(acc), weight), 0.0)

    # In training, the routing weights multiply the hidden rows, so that the backward pass does not
    # need each expert's output. Otherwise `combine` applies the weights, which saves the launch
    # that sorts them by row.
    row_weights = (
        combined(weights.reshape(-1, 1), order, inverse=slots.flatten()) if needs_grad else None
    )
    y: Tensor = chain(
        _quantized(x, layers.quantize_input),
        stage(
            *(gate_up, hidden, _per_expert(gate_up_bias), row_weights),
            gather[:, None] if pads else None,
            offsets=offsets,
            gather=tokens,
        ),
        stage(
            *(down, _output, _per_expert(down_bias), None if down_bias is None else row_weights),
            offsets=offsets,
            scatter=tokens if needs_grad else None,
        ),
        config=_UNCHECKED,
    )
    return y if needs_grad else combine(y, slots, weights)


def _with_routing_weights_last(
    layers: ExpertLayers, x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    """Run each layer with any low-rank update in its epilogue, and only then apply `weights`."""
    check_choices(experts, layers.down.shape[0])
    offsets, gather, slots, _ = sort_choices(experts, layers.down.shape[0])
    quantize = layers.quantize_hidden

    def hidden(acc: Tensor, bias: Tensor | None, term: Tensor | None) -> Any:
        values = layers.activation(_summed(acc, bias, term))
        return values if quantize is None else (quantize(values), values)

    tokens = Inverted(gather, slots)
    term = _low_rank_product(x, layers.updates[0], offsets, tokens)
    bias = _per_expert(layers.gate_up_bias)
    first = Stage(layers.gate_up, hidden, bias, term, offsets=offsets, gather=tokens)
    results = chain(_quantized(x, layers.quantize_input), first, config=_UNCHECKED)
    # An adapter reads its input before that is quantized, as it does in a linear layer.
    operand, rows = (results, results) if quantize is None else results
    term = _low_rank_product(rows, layers.updates[1], offsets, None)
    second = Stage(layers.down, _summed, _per_expert(layers.down_bias), term, offsets=offsets)
    return combine(chain(operand, second, config=_UNCHECKED), slots, weights)


def _low_rank_product(
    x: Tensor, update: LowRank | None, offsets: Tensor, gather: Inverted | None
) -> Any:
    if update is None:
        return None
    stages = Stage(update[0], offsets=offsets, gather=gather), Stage(update[1], offsets=offsets)
    return chain(x, *stages, config=_UNCHECKED)


def _summed(acc: Tensor, bias: Tensor | None, term: Tensor | None) -> Tensor:
    return biased(biased(acc, bias), term)


def _quantized(x: Tensor, quantize: Quantizer | None) -> Tensor:
    return x if quantize is None else quantize(x)


def gated(activation: Activation, up: Tensor, gate: Tensor) -> Tensor:
    """A GLU with any activation, in the argument order of `Glu` once `activation` is bound."""
    return activation(gate) * up


def _per_expert(bias: Tensor | None) -> Any:
    return None if bias is None else per_group(bias)


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def _output(acc: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
    """The down projection's epilogue. If the hidden rows were weighted, the bias must be too."""
    return acc if bias is None else acc + _weighted(bias, weight)
