"""A TMA descriptor that lives inside a launch's parameters."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from epifuse.codegen.kernel_source import TENSOR_MAP_BYTES
from epifuse.runtime.arguments import Map
from epifuse.runtime.driver import checked

# Except for TF32, TMA only moves bits, so an element's size in bytes decides its type.
_TYPES = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}
_TF32 = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
_PROMOTIONS = (
    driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
)
_NO_SWIZZLE = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE
_SWIZZLES = {
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}


class TensorMap:
    """A `CUtensorMap` in `fields`, which is encoded when it first gets a tensor's address.

    A kernel may take one descriptor in several fields. The driver then writes the first field, and
    the others are copies.
    """

    __slots__ = ("_copies", "_field", "_handle", "_layout", "address", "offset_bytes", "slot")

    def __init__(self, layout: Map, fields: Sequence[Any]) -> None:
        """Each of `fields` is a ctypes array within the kernel's parameters."""
        self.slot, self.offset_bytes = layout.slot
        self.address: int | None = None
        self._layout = layout
        self._handle = driver.CUtensorMap(_ptr=ctypes.addressof(fields[0]))
        self._field, *self._copies = (memoryview(field).cast("B") for field in fields)

    def point_at(self, address: int) -> None:
        """Set the tensor's address. The thread must have a current CUDA context.

        Later calls only patch the address, which takes a tenth of the time of encoding.
        """
        if self.address is None:
            self._encode(address + self.offset_bytes)
        else:
            outcome = driver.cuTensorMapReplaceAddress(self._handle, address + self.offset_bytes)
            if outcome[0]:
                checked(outcome)
        for copy in self._copies:
            copy[:] = self._field
        self.address = address

    def _encode(self, address: int) -> None:
        layout = self._layout
        rank = len(layout.sizes)
        if im2col := layout.im2col:
            encode, steps = driver.cuTensorMapEncodeIm2col, (1, *im2col.stride, 1)
            box = [im2col.first_corner, im2col.last_corner, *layout.box]
        else:
            encode, steps = driver.cuTensorMapEncodeTiled, (1,) * rank
            box = [[driver.cuuint32_t(size) for size in (*layout.box, 1, 1, 1)[:rank]]]
        encoded = checked(
            encode(
                _TF32 if layout.as_tf32 else _TYPES[layout.element_bytes],
                rank,
                address,
                [driver.cuuint64_t(size) for size in layout.sizes],
                [driver.cuuint64_t(stride) for stride in layout.strides_bytes],
                *box,
                [driver.cuuint32_t(step) for step in steps],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                _SWIZZLES.get(layout.box[0] * layout.element_bytes, _NO_SWIZZLE),
                _PROMOTIONS[layout.reads_ahead],
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        ctypes.memmove(self._handle.getPtr(), encoded.getPtr(), TENSOR_MAP_BYTES)
