"""Transformer layers, which add each residual in the epilogue of the matmul before it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from epifuse.hf.modules.deferred_matmul import Pending, deferred, dropped, projected, through_hidden
from epifuse.hf.modules.mlps import why_activation_unsupported
from epifuse.hf.patching.swapping import Fused, ModuleProxy, can_bypass
from epifuse.nn.patch_detection import unfamiliar
from epifuse.torch_compat import children_of


class Layer(Fused):
    """Runs the layer's original code, in which `residual + output` launches a Pending matmul."""

    summary = "both residuals in the matmuls before them"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        replaced = {name: deferred(child) for name, child in children_of(self).items()}
        if "dropout" in replaced:
            replaced["dropout"] = partial(dropped, self.dropout)
        return self.original_class.forward(ModuleProxy(self, replaced), *args, **kwargs)


class BertOutput(Fused):
    summary = "a matmul with its dropout, residual and norm"

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        return unfamiliar(type(module).forward, ("dense", "dropout", "LayerNorm"))

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Any:
        return self.finish(projected(self.dense, hidden_states), input_tensor)

    def finish(self, dense: Pending | Tensor, residual: Tensor) -> Any:
        value = dropped(self.dropout, dense)
        norm: Any = self.LayerNorm
        if isinstance(value, Pending) and type(norm) is torch.nn.LayerNorm and can_bypass(norm):
            return value.run(residual, norm)
        return norm(value + residual)


class BertLayer(Fused):
    summary = "a chain, with its activation"

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        return (
            unfamiliar(module.feed_forward_chunk, ("intermediate", "output"))
            or unfamiliar(type(module.intermediate).forward, ("dense", "intermediate_act_fn"))
            or why_activation_unsupported(module.intermediate.intermediate_act_fn)
        )

    def feed_forward_chunk(self, attention_output: Tensor) -> Any:
        inner: Any = self.intermediate
        output = self.output
        if not (isinstance(output, BertOutput) and can_bypass(output) and can_bypass(inner)):
            return self.original_class.feed_forward_chunk(self, attention_output)
        layers = [inner.dense], inner.intermediate_act_fn, output.dense
        return output.finish(through_hidden(attention_output, *layers), attention_output)
