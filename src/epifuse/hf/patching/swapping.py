"""How a module is given a fused forward pass: it stays the same object, of a new subclass."""

import copy
import functools
from typing import Any, ClassVar, Self

import torch

from epifuse.torch_compat import has_own_hooks, is_compiled_in_place


class Fused(torch.nn.Module):
    """A subclass is mixed in ahead of a module's own class, which is then its `super()`."""

    summary: ClassVar[str]  # of what it fuses, for the report
    own_class: ClassVar[Any]

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        """Why the module cannot become one, if it cannot. What may change later is not checked."""
        return None

    @classmethod
    def members(cls, own_class: Any) -> dict[str, Any]:
        """Of the subclass for that class."""
        return {}

    @classmethod
    def fuses_around(cls, name: str) -> bool:
        """Whether it does less if the module of that name within it is left."""
        return True

    def unswap(self) -> None:
        self.__class__ = self.own_class

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the module's own class, so that it needs nothing of ours."""
        return object.__new__, (self.own_class,), self._pickled_state()

    def _pickled_state(self) -> dict[str, Any]:
        return dict(self.own_class.__getstate__(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        made = memo[id(self)] = object.__new__(type(self))
        made.__dict__.update(copy.deepcopy(self.own_class.__getstate__(self), memo))
        return made


def subclass(fused: Any, own_class: Any) -> type[Fused]:
    """It keeps the name, by which transformers saves a model and finds the layers to shard."""
    fused_forward = fused.forward

    @functools.wraps(own_class.forward)  # `generate` and `Trainer` read its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Mixed precision and offloading keep hold of this function, past an `undo`.
        run = fused_forward if isinstance(self, Fused) else own_class.forward
        return run(self, *args, **kwargs)

    members = {name: getattr(own_class, name) for name in ("__module__", "__qualname__")}
    members |= {"own_class": own_class, **fused.members(own_class)}
    if fused_forward is not torch.nn.Module.forward:
        members["forward"] = forward
    return type(own_class.__name__, (fused, own_class), members)


def unswap_all(model: torch.nn.Module) -> None:
    swapped = {name: own for name, own in model.named_modules() if isinstance(own, Fused)}
    for name, module in swapped.items():
        if module.own_class not in type(module).__bases__:
            raise RuntimeError(
                f"{name or 'The model'} has changed its class since it was accelerated, as "
                "`fully_shard` does, so that cannot be undone. Load its state dict elsewhere."
            )
    for module in swapped.values():
        module.unswap()


def is_unwatched(module: Any) -> bool:
    """Whether nothing would notice if it were not called."""
    is_wrapped = "forward" in module.__dict__ or is_compiled_in_place(module)
    return not (is_wrapped or has_own_hooks(module))


class StandIn:
    """Takes the place of `self` in a module's own forward pass, with some attributes replaced.

    So caches, masks and attention work as they do in whichever release is installed.
    """

    forward = None  # by which a layer learns that its checkpoint is further out

    def __init__(self, module: torch.nn.Module, replaced: dict[str, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)
