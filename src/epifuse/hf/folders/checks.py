"""Refuses a loaded model that would have a random layer, or has left out part of its folder."""

import re
from collections.abc import Iterable, Sequence

from torch.nn import Module, ModuleList

from epifuse.hf.weights import has_quantized_weights

# The ends of the keys that only a quantized weight has.
_QUANTIZED = re.compile(r"\.(qweight|qzeros|scales|absmax|weight_(packed|scale|scale_inv))$")
_LISTED = 5


def check_nothing_missing(keys: Iterable[str]) -> None:
    """Raise ValueError if there are `keys`, whose tensors transformers has made at random."""
    if keys := sorted(keys):
        raise ValueError(f"The folder has no {_listed(keys)}, which the config's model needs.")


def check_shapes(shapes: Iterable[tuple[str, Sequence[int], Sequence[int]]]) -> None:
    """Compare, for each name, the shape in the folder with the shape in the model."""
    for name, actual, wanted in shapes:
        if (*actual,) != (*wanted,):
            raise ValueError(
                f"Cannot load `{name}`. It has shape {(*actual,)}, but the config's model needs "
                f"{(*wanted,)}."
            )


def check_nothing_dropped(model: Module, keys: Iterable[str], may_drop_layers: bool) -> None:
    """Raise ValueError if one of `keys`, which were not loaded, would change what the model does.

    Others, such as the weights of a head that this class does not have, only get a warning from
    transformers.
    """
    dropped = []
    for key in sorted(keys):
        module, rest = _deepest_module(model, key)
        is_extra_layer = isinstance(module, ModuleList) and not may_drop_layers
        is_quantized = has_quantized_weights(module, recurse=is_extra_layer)
        if is_quantized or (len(rest) == 1 and _QUANTIZED.search(key)):
            dropped.append(key)
    if dropped:
        raise ValueError(
            f"The folder has {_listed(dropped)}, for which the config's model and its "
            "`quantization_config` have no place."
        )


def _deepest_module(model: Module, key: str) -> tuple[Module, list[str]]:
    """Return the innermost module that `key` names, and the rest of the key's components."""
    module, rest = model, key.split(".")
    while rest and isinstance(child := getattr(module, rest[0], None), Module):
        module, rest = child, rest[1:]
    return module, rest


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _LISTED:,} more" if len(keys) > _LISTED else ""
    return ", ".join(f"`{key}`" for key in keys[:_LISTED]) + more
