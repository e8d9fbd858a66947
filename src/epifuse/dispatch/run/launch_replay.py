"""Record the launches of a first call, and replay them without the Python that chose them.

For a small layer, that Python takes longer than the kernels do. Which launches it makes, and on
which views, follows from the layouts of its tensors alone. So an entry of the call cache may hold a
`Replay`, and `launched` is the hook through which each launch is recorded.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from epifuse.dispatch.args.subclass_operands import WRAPPER_TYPES, unwrapped
from epifuse.dispatch.run import call_cache

Facts = TypeVar("Facts")
Tensors = list[Any]  # some may be None
# Takes tensors, scalars and `out`s, and returns the results, as a Call does.
Launcher = Callable[[list[torch.Tensor], Sequence[Any], Sequence[torch.Tensor]], Tensors]
Work = Callable[..., tuple[Tensors, Facts]]


class _Sources(NamedTuple):
    """Where a replay finds a list of tensors.

    The slots hold the inputs, then the parts of quantized inputs, and then the results of the
    launches and any constants.
    """

    slots: list[int]
    # The position in the list, the shape and the strides of each tensor that is a view of its slot.
    views: list[tuple[int, tuple[int, ...], tuple[int, ...]]]

    def fetch(self, slots: Tensors) -> Tensors:
        tensors = [*map(slots.__getitem__, self.slots)]
        for position, shape, strides in self.views:
            tensors[position] = tensors[position].as_strided(shape, strides)
        return tensors


class _Launch(NamedTuple):
    """One recorded launch."""

    launcher: Launcher
    tensors: _Sources
    outs: _Sources | None
    scalars: slice  # the end of the call's list that the launcher takes
    results: slice  # the slots of its results
    spent: list[int]  # the slots that nothing reads afterwards, and that can therefore be freed


class _LaunchList(NamedTuple):
    """The recorded launches of one call."""

    launches: list[_Launch]
    later_slots: Tensors  # the constants, with None where a launch will put a result
    results: _Sources


class _Recording(NamedTuple):
    """What the first call of a `Replay` leaves for the later ones."""

    launch_list: _LaunchList | None  # None if the work must be done again on every call
    facts: Any
    wrapper_slots: list[int]  # the inputs that are QTensors or K-blocked weights
    # The pairs of inputs that had the same address. The recorder could not tell their views apart,
    # so the launch list is right only while they have.
    overlaps: list[tuple[int, int]]


class _Recorder:
    """Collects launches, and works out the slot that each of their tensors comes from.

    It holds only weak references, so that the first call takes no more memory than a replay.
    """

    def __init__(self, inputs: Tensors) -> None:
        self._launches: list[_Launch] = []
        # False once a tensor turns up that no recorded launch made. The call then cannot be
        # replayed.
        self._is_complete = True
        self._input_count = len(inputs)
        self._tensors: list[Any] = []
        self._constants: dict[int, torch.Tensor | None] = {}  # None, or an empty tensor, by slot
        self._memory: dict[Hashable, int] = {}
        self._add(inputs)

    def run(
        self,
        launcher: Launcher,
        tensors: Tensors,
        scalars: Sequence[Any],
        outs: Sequence[Any],
        needs_views: bool,
    ) -> Tensors:
        """Call `launcher`, and record that."""
        read, written = self._sources(tensors), self._sources(outs) if outs else None
        token = _recorder.set(None)  # a replay of this launcher repeats its inner launches
        try:
            results = launcher(tensors, scalars, outs)
        finally:
            _recorder.reset(token)
        if not needs_views:
            read.views.clear()
        taken_scalars = slice(-len(scalars), None) if scalars else slice(0)
        self._launches.append(
            _Launch(launcher, read, written, taken_scalars, self._add(results), [])
        )
        return results

    def _add(self, tensors: Tensors) -> slice:
        """Give each of `tensors` the next slot, and return those slots."""
        first_slot = len(self._tensors)
        for tensor in tensors:
            if tensor is not None and type(tensor) not in WRAPPER_TYPES:
                self._memory.setdefault(_memory_of(tensor), len(self._tensors))
            self._tensors.append(None if tensor is None else weakref.ref(tensor))
        return slice(first_slot, len(self._tensors))

    def _sources(self, tensors: Sequence[Any]) -> _Sources:
        """Find each tensor in the slots, as itself or as a view with the same start address."""
        sources = _Sources([], [])
        for position, tensor in enumerate(tensors):
            slot = None if tensor is None else self._slot_of(tensor)
            if slot is None and (tensor is None or not (tensor.numel() or tensor.requires_grad)):
                slot = self._add([None]).start
                self._constants[slot] = tensor
            elif slot is None:
                if type(tensor) not in WRAPPER_TYPES:
                    slot = self._memory.get(_memory_of(tensor))
                self._is_complete &= slot is not None
                sources.views.append((position, tuple(tensor.shape), tensor.stride()))
            sources.slots.append(slot or 0)
        return sources

    def _slot_of(self, tensor: torch.Tensor) -> int | None:
        for slot, reference in enumerate(self._tensors):
            if reference and reference() is tensor:
                return slot
        return None

    def launch_list(self, results: Tensors) -> _LaunchList | None:
        """Finish the recording. Returns None if it cannot be replayed."""
        sources = self._sources(results)
        read = {*sources.slots, *self._constants}
        for launch in reversed(self._launches):
            slots = launch.tensors.slots + (launch.outs.slots if launch.outs else [])
            launch.spent.extend({*slots} - read)
            read.update(slots)
        later_slots = [*map(self._constants.get, range(self._input_count, len(self._tensors)))]
        return _LaunchList(self._launches, later_slots, sources) if self._is_complete else None


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Identify where `tensor` starts. An address alone could be that of a freed tensor."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr(), tensor.dtype


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def launched(
    launcher: Launcher,
    tensors: list[torch.Tensor],
    scalars: Sequence[Any],
    outs: Sequence[torch.Tensor] = (),
    needs_views: bool = True,
) -> Tensors:
    """Call `launcher`, and record the launch if a `Replay` is recording.

    With `needs_views=False`, the launcher reads only the addresses of `tensors`. A replay then
    passes it the base of a view, which saves making the view again.
    """
    recorder = _recorder.get()
    if recorder is None:
        return launcher(tensors, scalars, outs)
    return recorder.run(launcher, tensors, scalars, outs, needs_views)


class Replay:
    """The launches of some work, for one set of layouts. The first call records them.

    A `Replay` does not check layouts. The entry of the call cache that holds it does.
    """

    __slots__ = ("_recording", "_without_overlaps")

    def __init__(self) -> None:
        self._recording: _Recording | None = None
        self._without_overlaps: Replay | None = None  # for inputs that lack a recorded overlap

    def run(
        self, tensors: Tensors, scalars: Sequence[Any], work: Work[Facts], *options: Any
    ) -> tuple[Tensors, Facts]:
        """Return `work(tensors, *options)`. Only the first call needs to run `work`.

        `work` returns its results and some *facts*: any Python value, which replays return too.
        `work` and a replay may change the list `tensors`. `work` must write to tensors only through
        `launched`, and must pass each launch a suffix of `scalars`.
        """
        if _recorder.get() is not None:  # the launches belong to the recording that is under way
            return work(tensors, *options)
        if self._recording is None:
            return self._record(tensors, work, options)
        launch_list, facts, wrapper_slots, overlaps = self._recording
        if launch_list is None:
            return work(tensors, *options)[0], facts
        input_count = len(tensors)
        if wrapper_slots:
            tensors += unwrapped([tensors[slot] for slot in wrapper_slots])
        for slot, other_slot in overlaps:
            if tensors[slot].data_ptr() != tensors[other_slot].data_ptr():
                del tensors[input_count:]
                self._without_overlaps = self._without_overlaps or Replay()
                return self._without_overlaps.run(tensors, scalars, work, *options)

        launches, later_slots, results = launch_list
        tensors += later_slots
        for launcher, read, outs, taken_scalars, written, spent in launches:
            tensors[written] = launcher(
                read.fetch(tensors), scalars[taken_scalars], outs.fetch(tensors) if outs else ()
            )
            for slot in spent:
                tensors[slot] = None
        return results.fetch(tensors), facts

    def _record(
        self, tensors: Tensors, work: Work[Facts], options: Sequence[Any]
    ) -> tuple[Tensors, Facts]:
        wrapper_slots = [slot for slot, item in enumerate(tensors) if type(item) in WRAPPER_TYPES]
        inputs = tensors + unwrapped([tensors[slot] for slot in wrapper_slots])
        addresses = {
            slot: tensor.data_ptr()
            for slot, tensor in enumerate(inputs)
            if tensor is not None and slot not in wrapper_slots
        }
        first_slots = {address: slot for slot, address in reversed(addresses.items())}
        pairs = [(slot, first_slots[address]) for slot, address in addresses.items()]
        overlaps = [(slot, first_slot) for slot, first_slot in pairs if slot != first_slot]
        recorder = _Recorder(inputs)
        del inputs  # `work` may free a tensor after its last use
        token = _recorder.set(recorder)
        try:
            results, facts = work(tensors, *options)
        finally:
            _recorder.reset(token)
        launch_list = None if 0 in first_slots else recorder.launch_list(results)
        self._recording = _Recording(launch_list, facts, wrapper_slots, overlaps)
        return results, facts


def replay_for(key: Hashable, tensors: Tensors) -> Replay:
    """Return the cached `Replay` of the work that `key` names, for the layouts of `tensors`."""
    return call_cache.find_or_prepare(key, tensors, Replay)
