"""`Quantizer`, which lets a kernel that only makes fp8 copies be built as an epilogue is."""

from dataclasses import dataclass

from epifuse.backend.forms.matmuls import Matmul


@dataclass(frozen=True)
class Quantizer(Matmul):
    """A matmul with K = 0, whose node is a copy of its `bias`.

    Its Region takes in the producers of the bias, which become the kernel's prologue.
    """

    HAS_PRODUCT = False
