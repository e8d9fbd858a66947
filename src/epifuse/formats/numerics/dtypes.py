"""The element types that a Program can read, compute in and store."""

import torch

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LOW_PRECISION_FLOATS = (torch.bfloat16, torch.float16, *FP8)
INDEX_DTYPES = (torch.int32, torch.int64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
STORABLE = (torch.float32, *LOW_PRECISION_FLOATS, *INTEGERS, torch.bool)
READABLE = (*STORABLE, torch.float64)
# An integer dtype for each size in bytes. PyTorch can neither pad nor index fp8, so data is moved
# as these types.
RAW_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    """Return the dtype's name without the "torch." prefix."""
    return str(dtype).removeprefix("torch.")


def dtype_names(dtypes: tuple[torch.dtype, ...]) -> str:
    return ", ".join(map(dtype_name, dtypes))


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which an epilogue does arithmetic on values of `dtype`."""
    return torch.float32 if dtype.is_floating_point else dtype


def without_fp64(dtype: torch.dtype) -> torch.dtype:
    """Replace fp64, which arises only as PyTorch's default dtype, with the epilogue's fp32."""
    return torch.float32 if dtype == torch.float64 else dtype
