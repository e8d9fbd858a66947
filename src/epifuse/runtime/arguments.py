"""What a launch puts in each field of a kernel's parameters."""

from typing import NamedTuple


class Slot(NamedTuple):
    """One of the call's values: a tensor's address, or a number."""

    position: int
    offset_bytes: int = 0


class Im2col(NamedTuple):
    """Where the windows of an image start. Each field has the inner axis first."""

    first_corner: tuple[int, ...]
    last_corner: tuple[int, ...]  # counted from the image's last pixel
    stride: tuple[int, ...]


class Map(NamedTuple):
    """A tensor map over the address in a slot. Axes go from the innermost outwards."""

    slot: Slot
    element_bytes: int
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the innermost
    box: tuple[int, int]  # swizzled over the whole width of its rows, if TMA has such a swizzle
    as_tf32: bool = False  # it rounds fp32 as it loads, where wgmma would truncate
    reads_ahead: bool = False  # each miss in L2 fetches 256 bytes, and so the next step's line too
    im2col: Im2col | None = None  # with this, the box's rows are successive windows


class Semaphores(NamedTuple):
    """So many of them, which the kernel finds and leaves at zero."""

    length: int


Argument = Slot | Map | Semaphores | int | tuple[int, ...]
