"""Generates the object through which a kernel finds a quantized copy's codes and scales."""

import torch

from epifuse.codegen.cuda_text import CUDA_TYPES, named, template
from epifuse.codegen.expression import Expressions
from epifuse.codegen.kernel_source import copy_scales_name
from epifuse.plan.problem.problem import Store


def copy_of(store: Store, expressions: Expressions) -> str:
    """Return the `QuantizedCopy` to which `store` writes."""
    access, params = expressions.accesses[store.view], expressions.params
    assert access.copy
    assert access.copy_dtype
    (block_rows, transposed, saturates), dtype = access.copy, access.copy_dtype
    layout = named("BlockRows", block_rows), named("Transposed", transposed)
    scale = template("BlockScale", CUDA_TYPES[dtype], named("Saturates", saturates))
    kind = template("QuantizedCopy", scale, *layout, params.batch_axes)
    codes = params.tensor(store.view, dtype)
    scales = params.tensor(copy_scales_name(store.view), torch.float32)
    first_col = named("first_col", store.columns.offset)
    return f"{kind}{{\n    {', '.join(codes)},\n    {', '.join(scales)}, {first_col}}}"
