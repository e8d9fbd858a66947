"""Shows a key-value cache to Dynamo so that one graph serves every layer.

A layer looks itself up by `cache.layers[self.layer_idx]`. Indexing a list makes Dynamo specialize
on the index, and compile once for each layer. During a layer's call, the list is therefore replaced
by an object that only compares the index with its own, which Dynamo can do with symbols.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from epifuse.torch_compat.shared_graphs import mark_dynamic

INDEX_NAMES = "layer_idx", "layer_id"  # the attributes in which a module may keep its layer's index
# Dynamo's names for the integers that it must trace as symbols.
_DYNAMIC_NAMES = (
    *INDEX_NAMES,
    "layer_count",
    "cumulative_length",
    "cumulative_length_int",
    "max_cache_len",
)
DYNAMIC_SOURCES = rf".*\b({'|'.join(_DYNAMIC_NAMES)})\b('\])?$"


class _ByLayer:
    """Stands for a list or a dictionary that has an item for each layer."""

    def __init__(self, items: Any, layer_idx: int, item: Any) -> None:
        self.items, self.layer_count = items, len(items)
        self.layer_idx, self.item = layer_idx, item

    def _is_own(self, index: Any) -> bool:
        return isinstance(index, int) and index == self.layer_idx

    def __getitem__(self, index: Any) -> Any:
        return self.item if self._is_own(index) else self.items[index]

    def __setitem__(self, index: Any, item: Any) -> None:
        if self._is_own(index):
            self.item = item
        else:
            self.items[index] = item

    def get(self, index: Any) -> Any:
        return self.item if self._is_own(index) else self.items.get(index)

    def __len__(self) -> int:
        return self.layer_count

    def __iter__(self) -> Iterator[Any]:
        yield from self.items


@contextlib.contextmanager
def hiding_layer_index(arguments: Iterable[Any], layer_idx: int | None) -> Iterator[None]:
    """Replace the lists of each cache among `arguments`, for a call of the layer `layer_idx`."""
    replaced = []
    if layer_idx is not None:
        for argument in arguments:
            if not (argument is None or isinstance(argument, Tensor)):
                replaced += _replace_lists(argument, layer_idx)
    try:
        yield
    finally:
        for cache, name, item in replaced:
            by_layer = getattr(cache, name)
            setattr(cache, name, by_layer.items)
            if by_layer.item is not item:
                by_layer.items[layer_idx] = by_layer.item


def mark_cached_tokens(arguments: Iterable[Any]) -> None:
    """Have one graph serve any batch and length of the running layer's keys and values."""
    for argument in arguments:
        if isinstance(layers := getattr(argument, "layers", None), _ByLayer):
            for tensor in (getattr(layers.item, name, None) for name in ("keys", "values")):
                if isinstance(tensor, Tensor) and tensor.dim() == 4:
                    mark_dynamic(tensor, [0, 2])


def _replace_lists(cache: Any, layer_idx: int) -> list[tuple[Any, str, Any]]:
    """Return the owner, the name and the layer's item of each list that has been replaced."""
    if type(getattr(cache, "is_updated", None)) is dict:  # an `EncoderDecoderCache`
        parts = cache.self_attention_cache, cache.cross_attention_cache
        replaced = [each for part in parts for each in _replace_lists(part, layer_idx)]
        name, item = "is_updated", cache.is_updated.get(layer_idx)
    elif type(getattr(cache, "layers", None)) is list:
        make_layer = getattr(cache, "layer_class_to_replicate", None)
        while make_layer and len(cache.layers) <= layer_idx:
            cache.layers.append(make_layer())
        if len(cache.layers) <= layer_idx:  # the layer shares the keys of an earlier one
            return []
        replaced, name, item = [], "layers", cache.layers[layer_idx]
    else:
        return []
    setattr(cache, name, _ByLayer(getattr(cache, name), layer_idx, item))
    return [*replaced, (cache, name, item)]
