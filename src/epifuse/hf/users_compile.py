"""Has the backend compile a graph of the user's own `torch.compile` around an accelerated model."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from epifuse.backend.entry import compile_graph, compile_with
from epifuse.plan.config import Config
from epifuse.torch_compat.backend import inductor_options
from epifuse.torch_compat.shared_graphs import inductor_settings, replace_backend, traced_backend


class _Joined:
    """The backend, in place of the one that the user named.

    Attributes:
        fp8_blocks: The modules that run in fp8. Any other in the graph, such as a teacher or a
            reference model, keeps its precision.
    """

    def __init__(self, settings: dict[str, Any], config: Config) -> None:
        self._settings, self._config = settings, config
        self.fp8_blocks: list[Module] = []

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        weights = {id(weight) for block in self.fp8_blocks for weight in block.parameters()}
        positions = tuple(at for at, item in enumerate(example_inputs) if id(item) in weights)
        precision: Any = "fp8" if positions else None
        return compile_with(
            *(module, example_inputs, self._settings, self._config),
            precision=precision,
            fp8_weights=positions,
        )


def join_graph(context: Any, config: Config, fp8_block: Module | None = None) -> None:
    """Give the graph that is being traced to the backend, if it is for Inductor.

    `fp8_block` is to run in fp8 there, even if the user has named the backend without a precision.
    """
    backend, keywords = traced_backend(context)
    if (settings := inductor_settings(backend)) is not None:
        replace_backend(context, backend := _Joined(settings, config))
    elif backend is compile_graph and fp8_block is not None and not _asks_for_fp8(keywords):
        options = dict(keywords.get("options", {}))
        config, _ = options.pop("config", None) or config, options.pop("precision", None)
        settings = inductor_options(keywords.get("mode"), options)
        replace_backend(context, backend := _Joined(settings, config))
    if isinstance(backend, _Joined) and fp8_block is not None:
        backend.fp8_blocks.append(fp8_block)


def runs_in_fp8(context: Any, block: Module) -> bool:
    """Whether the graph that is being traced has the start of `block`, and runs that in fp8."""
    backend, keywords = traced_backend(context)
    if isinstance(backend, _Joined):
        return block in backend.fp8_blocks
    return backend is compile_graph and _asks_for_fp8(keywords)


def _asks_for_fp8(keywords: dict[str, Any]) -> bool:
    return bool(keywords.get("options", {}).get("precision"))
