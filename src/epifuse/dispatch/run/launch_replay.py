"""Several calls in a row, noted once and then repeated without the Python that chose them.

That Python would take longer than a layer's kernels. Which calls it makes, and on which views,
follows from the layouts of its tensors alone.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from epifuse.dispatch.args.subclass_operands import WRAPPER_TYPES, unwrapped
from epifuse.dispatch.run.prepared_call import CallMemo, signature
from epifuse.routes.select import allows_tf32

Facts = TypeVar("Facts")
Tensors = list[Any]  # some may be None
# Takes tensors, numbers and `out`s, as a Call does.
Launcher = Callable[[list[torch.Tensor], Sequence[Any], Sequence[torch.Tensor]], Tensors]
# A slot, which counts the inputs, their parts and then each call's results, and how to view it.
_Source = tuple[int, Callable[[Any], Any] | None]


class _Step(NamedTuple):
    launcher: Launcher
    tensors: list[_Source]
    outs: list[_Source]
    number_count: int  # it takes so many from the end of the routine's
    spent: list[int]  # the slots that nothing reads after it


class _LaunchList(NamedTuple):
    steps: list[_Step]
    results: list[_Source]

    def __call__(self, slots: Tensors, numbers: Sequence[Any]) -> Tensors:
        for launcher, tensors, outs, count, spent in self.steps:
            own = numbers[len(numbers) - count :]
            slots += launcher(_fetched(tensors, slots), own, _fetched(outs, slots))
            for slot in spent:
                slots[slot] = None
        return _fetched(self.results, slots)


def _fetched(sources: list[_Source], slots: Tensors) -> Tensors:
    return [view(slots[slot]) if view else slots[slot] for slot, view in sources]


class _Notes:
    """Holds no tensor, so that the first run takes no more memory than the others."""

    def __init__(self, inputs: Tensors) -> None:
        self.steps: list[_Step] = []
        self.is_complete = True  # until a tensor turns up that PyTorch has made
        self._tensors: list[Any] = []
        self._memory: dict[Hashable, int] = {}
        self.add(inputs)

    def add(self, tensors: Tensors) -> None:
        for own in tensors:
            if own is not None and type(own) not in WRAPPER_TYPES:
                self._memory.setdefault(_memory_of(own), len(self._tensors))
            self._tensors.append(None if own is None else weakref.ref(own))

    def source(self, tensor: torch.Tensor | None) -> _Source:
        if tensor is None:
            return 0, lambda _: None
        for slot, own in enumerate(self._tensors):
            if own and own() is tensor:
                return slot, None
        if not tensor.numel() and not tensor.requires_grad:
            return 0, lambda _: tensor
        found = None if type(tensor) in WRAPPER_TYPES else self._memory.get(_memory_of(tensor))
        self.is_complete &= found is not None
        return found or 0, methodcaller("as_strided", tensor.shape, tensor.stride())

    def routine(self, results: Tensors) -> _LaunchList | None:
        sources = [*map(self.source, results)]
        read = {slot for slot, _ in sources}
        for step in reversed(self.steps):
            step.spent.extend({slot for slot, _ in step.tensors + step.outs} - read)
            read.update(step.spent)
        return _LaunchList(self.steps, sources) if self.is_complete else None


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """An address alone could be a freed tensor's."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr(), tensor.dtype


_notes: ContextVar[_Notes | None] = ContextVar("notes", default=None)
_routines: CallMemo[tuple[_LaunchList | None, Any]] = CallMemo()


def launched(
    launcher: Launcher,
    tensors: list[torch.Tensor],
    numbers: Sequence[Any],
    outs: Sequence[torch.Tensor] = (),
) -> Tensors:
    notes = _notes.get()
    if notes is None:
        return launcher(tensors, numbers, outs)
    read, written = ([*map(notes.source, each)] for each in (tensors, outs))
    notes.steps.append(_Step(launcher, read, written, len(numbers), []))
    token = _notes.set(None)  # a launcher repeats its own launches
    try:
        results = launcher(tensors, numbers, outs)
    finally:
        _notes.reset(token)
    notes.add(results)
    return results


def repeated(
    key: Hashable,
    tensors: Tensors,
    numbers: Sequence[Any],
    work: Callable[[Tensors], tuple[Tensors, Facts]],
) -> tuple[Tensors, Facts]:
    """What `work(tensors)` returns. The list is its to change, and the facts are remembered.

    It must write to tensors only through `launched`, and pass that the last of `numbers`.
    """
    parts = unwrapped([own for own in tensors if type(own) in WRAPPER_TYPES])
    addresses = [
        None if own is None or type(own) in WRAPPER_TYPES else own.data_ptr()
        for own in tensors + parts
    ]
    key = (key, allows_tf32(), *map(addresses.index, addresses), *map(signature, tensors))
    known = _routines.get(key)
    if known:
        routine, facts = known
        if routine is None:
            return work(tensors)[0], facts
        tensors += parts
        parts.clear()
        return routine(tensors, numbers), facts
    notes = _Notes(tensors + parts)
    token = _notes.set(notes)
    try:
        results, facts = work(tensors)
    finally:
        _notes.reset(token)
    _routines.put(key, (None if 0 in addresses else notes.routine(results), facts))
    return results, facts
