"""What a launch puts in each field of a kernel's parameters."""

from typing import NamedTuple


class Slot(NamedTuple):
    """One of the call's values, by its position in their list: a tensor's address, or a scalar."""

    position: int
    offset_bytes: int = 0


class Im2col(NamedTuple):
    """Where the filter is placed on an image, in TMA's im2col mode. Inner axes come first."""

    first_corner: tuple[int, ...]
    last_corner: tuple[int, ...]  # counted from the image's last pixel
    stride: tuple[int, ...]


class Map(NamedTuple):
    """A TMA descriptor of the tensor in a slot. Axes go from the innermost outwards."""

    slot: Slot
    element_bytes: int
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the innermost
    box: tuple[int, int]  # swizzled over the whole width of its rows, if TMA has such a swizzle
    as_tf32: bool = False  # TMA rounds fp32 as it loads, whereas wgmma would truncate
    reads_ahead: bool = False  # each miss in L2 fetches 256 bytes, and so the next step's line too
    im2col: Im2col | None = None  # if set, the box's rows are successive positions of the filter


class Semaphores(NamedTuple):
    """`length` words of global memory, which are zero when the kernel starts and when it ends."""

    length: int


Argument = Slot | Map | Semaphores | int | tuple[int, ...]
