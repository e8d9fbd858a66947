"""Record the launches of a first call, and replay them without the Python that chose them.

For a small layer, that Python takes longer than the kernels do. Which launches it makes, and on
which views, follows from the layouts of its tensors alone. So `repeated` keys the recorded launch
list by those layouts, and `launched` is the hook through which each launch is recorded.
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
# Takes tensors, scalars and `out`s, and returns the results, as a Call does.
Launcher = Callable[[list[torch.Tensor], Sequence[Any], Sequence[torch.Tensor]], Tensors]
# Where a replay finds a tensor: a slot, and the view to take of it, if any. The slots hold the
# inputs, then the parts of quantized inputs, and then the results of each launch.
_Source = tuple[int, Callable[[Any], Any] | None]


class _Launch(NamedTuple):
    """One recorded launch."""

    launcher: Launcher
    tensors: list[_Source]
    outs: list[_Source]
    scalar_count: int  # the launcher takes this many scalars from the end of the call's list
    spent: list[int]  # the slots that nothing reads afterwards, and that can therefore be freed


class _LaunchList(NamedTuple):
    """The recorded launches of one call. Calling it replays them on new tensors in `slots`."""

    steps: list[_Launch]
    results: list[_Source]

    def __call__(self, slots: Tensors, scalars: Sequence[Any]) -> Tensors:
        for launcher, tensors, outs, count, spent in self.steps:
            launch_scalars = scalars[len(scalars) - count :]
            slots += launcher(_fetched(tensors, slots), launch_scalars, _fetched(outs, slots))
            for slot in spent:
                slots[slot] = None
        return _fetched(self.results, slots)


def _fetched(sources: list[_Source], slots: Tensors) -> Tensors:
    return [view(slots[slot]) if view else slots[slot] for slot, view in sources]


class _Recorder:
    """Collects launches, and works out the slot that each of their tensors comes from.

    It holds only weak references, so that the first call takes no more memory than a replay.
    """

    def __init__(self, inputs: Tensors) -> None:
        self.steps: list[_Launch] = []
        # False once a tensor turns up that no recorded launch made. The call then cannot be
        # replayed.
        self.is_complete = True
        self._tensors: list[Any] = []
        self._memory: dict[Hashable, int] = {}
        self.add(inputs)

    def add(self, tensors: Tensors) -> None:
        """Give each of `tensors` the next slot."""
        for tensor in tensors:
            if tensor is not None and type(tensor) not in WRAPPER_TYPES:
                self._memory.setdefault(_memory_of(tensor), len(self._tensors))
            self._tensors.append(None if tensor is None else weakref.ref(tensor))

    def source(self, tensor: torch.Tensor | None) -> _Source:
        """Find `tensor` in the slots, either as itself or as a view with the same start address."""
        if tensor is None:
            return 0, lambda _: None
        for slot, reference in enumerate(self._tensors):
            if reference and reference() is tensor:
                return slot, None
        if not tensor.numel() and not tensor.requires_grad:
            return 0, lambda _: tensor
        base_slot = None if type(tensor) in WRAPPER_TYPES else self._memory.get(_memory_of(tensor))
        self.is_complete &= base_slot is not None
        return base_slot or 0, methodcaller("as_strided", tensor.shape, tensor.stride())

    def launch_list(self, results: Tensors) -> _LaunchList | None:
        """Finish the recording. Returns None if it cannot be replayed."""
        sources = [*map(self.source, results)]
        read = {slot for slot, _ in sources}
        for step in reversed(self.steps):
            step.spent.extend({slot for slot, _ in step.tensors + step.outs} - read)
            read.update(step.spent)
        return _LaunchList(self.steps, sources) if self.is_complete else None


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Identify where `tensor` starts. An address alone could be that of a freed tensor."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr(), tensor.dtype


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)
_launch_lists: CallMemo[tuple[_LaunchList | None, Any]] = CallMemo()


def launched(
    launcher: Launcher,
    tensors: list[torch.Tensor],
    scalars: Sequence[Any],
    outs: Sequence[torch.Tensor] = (),
) -> Tensors:
    """Call `launcher`, and record the launch if `repeated` is recording."""
    recorder = _recorder.get()
    if recorder is None:
        return launcher(tensors, scalars, outs)
    read, written = ([*map(recorder.source, group)] for group in (tensors, outs))
    recorder.steps.append(_Launch(launcher, read, written, len(scalars), []))
    token = _recorder.set(None)  # a replay of this launcher repeats its inner launches
    try:
        results = launcher(tensors, scalars, outs)
    finally:
        _recorder.reset(token)
    recorder.add(results)
    return results


def repeated(
    key: Hashable,
    tensors: Tensors,
    scalars: Sequence[Any],
    work: Callable[[Tensors], tuple[Tensors, Facts]],
) -> tuple[Tensors, Facts]:
    """Return `work(tensors)`, by replaying its launches if `key` and the layouts have been seen.

    `work` returns its results and some *facts*: any Python value, which is cached and returned by
    replays too. `work` may change the list `tensors`. It must write to tensors only through
    `launched`, and must pass each launch a suffix of `scalars`.
    """
    parts = unwrapped([tensor for tensor in tensors if type(tensor) in WRAPPER_TYPES])
    addresses = [
        None if tensor is None or type(tensor) in WRAPPER_TYPES else tensor.data_ptr()
        for tensor in tensors + parts
    ]
    # The key also says which tensors have the same address, as the recorder cannot tell them apart.
    key = (key, allows_tf32(), *map(addresses.index, addresses), *map(signature, tensors))
    entry = _launch_lists.get(key)
    if entry:
        launch_list, facts = entry
        if launch_list is None:
            return work(tensors)[0], facts
        tensors += parts
        parts.clear()
        return launch_list(tensors, scalars), facts
    recorder = _Recorder(tensors + parts)
    token = _recorder.set(recorder)
    try:
        results, facts = work(tensors)
    finally:
        _recorder.reset(token)
    _launch_lists.put(key, (None if 0 in addresses else recorder.launch_list(results), facts))
    return results, facts
