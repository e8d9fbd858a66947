"""Give a module a fused forward pass. It stays the same object, but gets a new class."""

import copy
import functools
from typing import Any, ClassVar, Self

import torch

from epifuse.torch_compat import has_own_hooks, is_compiled_in_place


class Fused(torch.nn.Module):
    """The base of the fused forms. Each is mixed in ahead of a module's class, its `super()`."""

    summary: ClassVar[str]  # of what it fuses, for the report
    original_class: ClassVar[Any]

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        """Why `module` cannot take this form, or None. What may change later is not checked."""
        return None

    @classmethod
    def members(cls, original_class: Any) -> dict[str, Any]:
        """Extra attributes for the fused subclass of `original_class`."""
        return {}

    @classmethod
    def fuses_around(cls, name: str) -> bool:
        """Whether this module fuses less if its submodule `name` is left unswapped."""
        return True

    def unswap(self) -> None:
        self.__class__ = self.original_class

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the module as its original class, so that loading it does not need epifuse."""
        return object.__new__, (self.original_class,), self._pickled_state()

    def _pickled_state(self) -> dict[str, Any]:
        return dict(self.original_class.__getstate__(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__dict__.update(copy.deepcopy(self.original_class.__getstate__(self), memo))
        return duplicate


def subclass(fused: Any, original_class: Any) -> type[Fused]:
    """Create the class that mixes `fused` into `original_class`.

    It keeps the original name, by which transformers saves a model and finds the layers to shard.
    """
    fused_forward = fused.forward

    @functools.wraps(original_class.forward)  # `generate` and `Trainer` read its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Mixed precision and offloading keep hold of this function, past an `undo`.
        run = fused_forward if isinstance(self, Fused) else original_class.forward
        return run(self, *args, **kwargs)

    members = {name: getattr(original_class, name) for name in ("__module__", "__qualname__")}
    members |= {"original_class": original_class, **fused.members(original_class)}
    if fused_forward is not torch.nn.Module.forward:
        members["forward"] = forward
    return type(original_class.__name__, (fused, original_class), members)


def unswap_all(model: torch.nn.Module) -> None:
    swapped = {name: module for name, module in model.named_modules() if isinstance(module, Fused)}
    for name, module in swapped.items():
        if module.original_class not in type(module).__bases__:
            raise RuntimeError(
                f"{name or 'The model'} has changed its class since it was accelerated, as "
                "`fully_shard` does, so that cannot be undone. Load its state dict elsewhere."
            )
    for module in swapped.values():
        module.unswap()


def can_bypass(module: Any) -> bool:
    """Whether `module` has no hook or wrapper that would notice if it were not called."""
    is_wrapped = "forward" in module.__dict__ or is_compiled_in_place(module)
    return not (is_wrapped or has_own_hooks(module))


class ModuleProxy:
    """Takes the place of `self` in a module's original forward pass, with some attributes replaced.

    Caches, masks and attention thus work as they do in whichever release of transformers is
    installed.
    """

    forward = None  # tells a layer that its checkpoint is applied further out

    def __init__(self, module: torch.nn.Module, replaced: dict[str, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)
