"""Follows transformers' renamings and conversions from a checkpoint's keys to a model's names."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers.core_model_loading import WeightConverter, rename_source_key


class Target(NamedTuple):
    """The parameter or buffer that a checkpoint's tensor goes to."""

    name: str  # the first one, if `converter` cuts the tensor into several
    converter: Any = None  # a `WeightConverter`, if the tensor is not just renamed
    pattern: str = ""  # the converter's source pattern that matched


class Names:
    """Finds the target of a key, as transformers does for a dense checkpoint."""

    def __init__(self, model: Any, conversions: Iterable[Any]) -> None:
        conversions = [*conversions]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
        self._by_pattern = {
            pattern: each for each in self._converters for pattern in each.source_patterns
        }
        self._prefix, self.tensors = model.base_model_prefix, model.state_dict()

    def renamed(self, key: str) -> str:
        """Return `key` with the renamings applied, and no converter."""
        return self._followed(key, self._renamings, [])[0]

    def target(self, key: str) -> Target | None:
        """Return where `key` goes, or None if the model has no place for it."""
        name, pattern = self._followed(key, self._renamings, self._converters)
        if name in self.tensors:
            return Target(name, self._by_pattern[pattern], pattern) if pattern else Target(name)
        return Target(key) if key in self.tensors else None

    def _followed(self, key: str, renamings: Any, converters: Any) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, self._prefix, self.tensors)


def owner(name: str) -> str:
    """Return the name of the module that holds the tensor `name`."""
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    """Return the name of the tensor `name` within its module."""
    return name.rpartition(".")[2]
