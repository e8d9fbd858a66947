"""Recognizes a matmul of any form."""

import operator

from torch.fx import Node

from epifuse.backend.forms.convolutions import convolution_of
from epifuse.backend.forms.explicit import explicit_of
from epifuse.backend.forms.fp8 import fp8_matmul_of
from epifuse.backend.forms.grouped import grouped_of
from epifuse.backend.forms.matmuls import Matmul, matmul_of
from epifuse.backend.forms.scaled import scaled_of

_RECOGNIZERS = (matmul_of, convolution_of, grouped_of, scaled_of, fp8_matmul_of, explicit_of)


def any_matmul_of(node: Node) -> Matmul | None:
    """Return the Matmul that `node` is, of whatever form, if it is one."""
    return next(filter(None, (recognize(node) for recognize in _RECOGNIZERS)), None)


def multiplies(node: Node) -> bool:
    """Whether `node` is a Matmul, or has one among its several results."""
    results = (user for user in node.users if user.target is operator.getitem)
    return any(map(any_matmul_of, [node, *results]))
