"""A transformer's layers, whose residuals are added in the products that end their halves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from epifuse.hf.modules.deferred_matmul import Pending, deferred, dropped, projected, through_hidden
from epifuse.hf.modules.mlps import activation_obstacle
from epifuse.hf.patching.swapping import Fused, StandIn, is_unwatched
from epifuse.nn.patch_detection import unfamiliar
from epifuse.torch_compat import children_of


class Layer(Fused):
    """It runs the layer's own code, whose `residual + half` finishes a Pending product."""

    summary = "both residuals in the products before them"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        replaced = {name: deferred(child) for name, child in children_of(self).items()}
        if "dropout" in replaced:
            replaced["dropout"] = partial(dropped, self.dropout)
        return self.own_class.forward(StandIn(self, replaced), *args, **kwargs)


class BertOutput(Fused):
    summary = "a product with its dropout, residual and norm"

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return unfamiliar(type(module).forward, ("dense", "dropout", "LayerNorm"))

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Any:
        return self.finish(projected(self.dense, hidden_states), input_tensor)

    def finish(self, dense: Pending | Tensor, residual: Tensor) -> Any:
        value = dropped(self.dropout, dense)
        norm: Any = self.LayerNorm
        if isinstance(value, Pending) and type(norm) is torch.nn.LayerNorm and is_unwatched(norm):
            return value.run(residual, norm)
        return norm(value + residual)


class BertLayer(Fused):
    summary = "a chain, with its activation"

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return (
            unfamiliar(module.feed_forward_chunk, ("intermediate", "output"))
            or unfamiliar(type(module.intermediate).forward, ("dense", "intermediate_act_fn"))
            or activation_obstacle(module.intermediate.intermediate_act_fn)
        )

    def feed_forward_chunk(self, attention_output: Tensor) -> Any:
        inner: Any = self.intermediate
        output = self.output
        if not (isinstance(output, BertOutput) and is_unwatched(output) and is_unwatched(inner)):
            return self.own_class.feed_forward_chunk(self, attention_output)
        layers = [inner.dense], inner.intermediate_act_fn, output.dense
        return output.finish(through_hidden(attention_output, *layers), attention_output)
