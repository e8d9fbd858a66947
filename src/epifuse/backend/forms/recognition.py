"""Recognizes a matmul of any form."""

from torch.fx import Node

from epifuse.backend.forms.convolutions import convolution_of
from epifuse.backend.matmuls import Matmul, matmul_of

_RECOGNIZERS = (matmul_of, convolution_of)


def any_matmul_of(node: Node) -> Matmul | None:
    """Return the Matmul that `node` is, of whatever form, if it is one."""
    return next(filter(None, (recognize(node) for recognize in _RECOGNIZERS)), None)
