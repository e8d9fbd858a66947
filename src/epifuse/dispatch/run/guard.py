"""Two ways to tell whether a call's tensors have the layouts that an earlier call's had.

Equal values of `layouts_key` define that. A `Guard` is several times faster, and holds only where
the keys would be equal, but may also fail there.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from epifuse.dispatch.args.subclass_operands import WRAPPER_TYPES
from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES
from epifuse.torch_compat import is_zero_tensor, tensor_guard

_NULL = 0.5  # stands for a null address, whose remainder then differs from that of any other


def layouts_key(tensors: Sequence[Any]) -> Hashable:
    """Everything about `tensors` that checks and plans depend on, and which are the same object."""
    identities = [*map(id, tensors)]
    return *map(identities.index, identities), *map(_signature, tensors)


def _signature(tensor: Any) -> Hashable:
    if type(tensor) in PLAIN_TYPES:
        return (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            (tensor.data_ptr() or _NULL) % TMA_ALIGNMENT_BYTES,
            tensor.requires_grad,
            tensor.is_neg(),
            is_zero_tensor(tensor),  # a view of one has an address that is not null
        )
    if tensor is None:
        return None
    if type(tensor) not in WRAPPER_TYPES:
        raise TypeError(f"{type(tensor).__name__} is not a plain tensor.")
    format, parts = _format_and_parts(tensor)
    outer = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
    return outer, format, *map(_signature, parts)


def _format_and_parts(wrapper: Any) -> tuple[Hashable, Sequence[Any]]:
    """Take a QTensor or a K-blocked weight apart. A part that it does not have is None."""
    if type(wrapper) is KBlocked:
        return wrapper.transposed, (wrapper.blocks,)
    return wrapper._quant_spec, wrapper._raw_parts


class Guard:
    """A fast test of whether other tensors have the layouts of `tensors`. It keeps no tensor."""

    __slots__ = (
        "_absent",
        "_alignments",
        "_check",
        "_count",
        "_distinct",
        "_is_simple",
        "_repeats",
        "_wrappers",
    )

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._count, flat = len(tensors), [*tensors]
        # The slot, type and format of each wrapper. The wrappers' parts take further slots.
        self._wrappers: list[tuple[int, type, Hashable]] = []
        for slot, tensor in enumerate(tensors):
            if type(tensor) in WRAPPER_TYPES:
                format, parts = _format_and_parts(tensor)
                self._wrappers.append((slot, type(tensor), format))
                flat += parts
        # PyTorch's guard takes neither None nor a tensor twice, so those slots are tested here.
        self._absent: list[int] = []
        self._repeats: list[tuple[int, int]] = []
        first_slots: dict[int, int] = {}
        for slot, tensor in enumerate(flat):
            if tensor is None:
                self._absent.append(slot)
            elif first_slots.setdefault(id(tensor), slot) != slot:
                self._repeats.append((slot, first_slots[id(tensor)]))
        self._distinct = [*first_slots.values()]
        self._check = tensor_guard(*[flat[slot] for slot in self._distinct])
        self._alignments = [
            (slot, (flat[slot].data_ptr() or _NULL) % TMA_ALIGNMENT_BYTES)
            for slot in self._distinct
            if type(flat[slot]) in PLAIN_TYPES
        ]
        # Most calls have only plain, distinct and aligned tensors.
        self._is_simple = self._alignments == [(slot, 0) for slot in range(self._count)]

    def holds(self, tensors: Sequence[Any]) -> bool:
        if len(tensors) != self._count:
            return False
        if self._is_simple:
            if not self._check(*tensors):
                return False
            for tensor in tensors:  # noqa: SIM110 (a generator would slow every call)
                if (tensor.data_ptr() or _NULL) % TMA_ALIGNMENT_BYTES:
                    return False
            return True
        for slot, kind, format in self._wrappers:
            if type(tensors[slot]) is not kind:
                return False
            other_format, parts = _format_and_parts(tensors[slot])
            if other_format != format:
                return False
            tensors = [*tensors, *parts]
        for slot in self._absent:
            if tensors[slot] is not None:
                return False
        for slot, first_slot in self._repeats:
            if tensors[slot] is not tensors[first_slot]:
                return False
        if not self._check(*map(tensors.__getitem__, self._distinct)):
            return False
        for slot, alignment in self._alignments:
            if (tensors[slot].data_ptr() or _NULL) % TMA_ALIGNMENT_BYTES != alignment:
                return False
        return True
