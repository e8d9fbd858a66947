"""The one cache between a call and its launches. Every kind of call looks itself up here.

A caller names its *work* with a hashable key, such as an epilogue's steps and options, and passes
its tensors. The cache returns what was prepared for that work and for the same layouts.

A look-up has two levels. The entry that the work used last has a `Guard`, which compares the
layouts in C++. Only if that fails are the layouts read in Python, to make an exact key. A key for
the work should therefore tell a model's layers apart, as the operands' sizes do. That affects only
speed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from epifuse.caching import Memo
from epifuse.dispatch.run.guard import Guard, layouts_key
from epifuse.torch_compat import fp32_precision_of

Prepared = TypeVar("Prepared")

_CAPACITY = 8192


class _Entry:
    """Something that was prepared, and the conditions under which it may be used again."""

    __slots__ = ("constant_slots", "guard", "has_fp32", "prepared", "settings")

    def __init__(
        self,
        prepared: Any,
        tensors: Sequence[Any],
        scalars: Sequence[Any],
        constant_slots: Sequence[int],
    ) -> None:
        self.prepared, self.guard, self.constant_slots = prepared, Guard(tensors), constant_slots
        self.has_fp32 = any(
            tensor is not None and tensor.dtype is torch.float32 for tensor in tensors
        )
        # None for most entries, which depend on nothing but the layouts.
        self.settings = self.current_settings(scalars) if self.has_fp32 or constant_slots else None

    def current_settings(self, scalars: Sequence[Any]) -> tuple[Any, ...]:
        """The TF32 setting if it can matter, and the scalars that are compiled into the kernels."""
        precision = self.has_fp32 and fp32_precision_of("cuda", "matmul")
        if not self.constant_slots:
            return (precision,)
        return precision, *[(slot, repr(scalars[slot])) for slot in self.constant_slots]


# The key is the work and the layouts. If an entry with other settings is there already, the key has
# the settings too.
_entries: Memo[_Entry] = Memo(_CAPACITY)
_last_used: Memo[_Entry] = Memo(_CAPACITY)  # by the work alone


def find(work: Hashable, tensors: Sequence[Any], scalars: Sequence[Any] = ()) -> Any:
    """Return what `store` was given for this work and these layouts, or None.

    Raises TypeError or RuntimeError unless each of `tensors` is None, a dense tensor, a QTensor or
    a K-blocked weight.
    """
    entry = _last_used.get(work)
    if (
        entry is not None
        and entry.guard.holds(tensors)
        and (entry.settings is None or entry.settings == entry.current_settings(scalars))
    ):
        return entry.prepared
    key = work, layouts_key(tensors)
    entry = _entries.get(key)
    if entry is not None and entry.settings is not None:
        settings = entry.current_settings(scalars)
        entry = entry if settings == entry.settings else _entries.get((key, settings))
    if entry is None:
        return None
    # A guard also notices changes that do not matter, such as that to inference mode.
    if not entry.guard.holds(tensors):
        entry.guard = Guard(tensors)
    return _last_used.put(work, entry).prepared


def store(
    work: Hashable,
    tensors: Sequence[Any],
    prepared: Prepared,
    scalars: Sequence[Any] = (),
    constant_slots: Sequence[int] = (),
) -> Prepared:
    """Cache `prepared`, which must keep none of `tensors` alive, and return it.

    `constant_slots` are the `scalars` whose values it depends on.
    """
    entry, key = _Entry(prepared, tensors, scalars, constant_slots), (work, layouts_key(tensors))
    first = _entries.get(key)
    is_variant = first is not None and first.settings != entry.settings
    _entries.put((key, entry.settings) if is_variant else key, entry)
    _last_used.put(work, entry)
    return prepared


def find_or_prepare(
    work: Hashable, tensors: Sequence[Any], prepare: Callable[[], Prepared]
) -> Prepared:
    """Return the cached result of `prepare`, which must not be None."""
    prepared: Prepared | None = find(work, tensors)
    return store(work, tensors, prepare()) if prepared is None else prepared


def forget_all() -> None:
    """Empty the cache, because calls must now be planned or bound differently."""
    _entries.clear()
    _last_used.clear()
