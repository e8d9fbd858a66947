"""The tensors of a folder's weight files, each of which is read only when it is needed."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import safetensors
import torch
from torch import Tensor

# The names that safetensors gives to the dtypes of unquantized weights.
_DENSE = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"}


class Files:
    """The tensors of safetensors files or pickles, by key.

    A safetensors file is not mapped. Its pages would count as the process's memory, beside the
    repacked codes, and the model would break if the file were overwritten.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._open_files = contextlib.ExitStack()
        self._holders: dict[str, Any] = {}
        for path in paths:
            holder = self._opened(path)
            self._holders |= dict.fromkeys(holder.keys(), holder)

    def _opened(self, path: str) -> Any:
        if not os.path.isfile(path):
            raise FileNotFoundError(f"The shard {path} is missing. Copy or download it again.")
        if not path.endswith(".safetensors"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        try:
            file = safetensors.safe_open(path, framework="pt", backend="pread")
        except safetensors.SafetensorError as error:
            raise ValueError(f"The shard {path} is damaged or incomplete: {error}") from error
        return self._open_files.enter_context(file)

    def close(self) -> None:
        self._open_files.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __contains__(self, key: str) -> bool:
        return key in self._holders

    def read(self, key: str) -> Tensor:
        holder = self._holders[key]
        tensor: Tensor = holder[key].clone() if isinstance(holder, dict) else holder.get_tensor(key)
        return tensor

    def unread(self, key: str) -> Any:
        """Return what transformers' loading takes for a tensor, and reads by slicing."""
        holder = self._holders[key]
        return holder[key] if isinstance(holder, dict) else holder.get_slice(key)

    def dtype_name(self, key: str) -> str:
        unread = self.unread(key)
        if isinstance(unread, Tensor):
            return _DENSE.get(unread.dtype, str(unread.dtype))
        return str(unread.get_dtype())

    def is_dense(self, key: str) -> bool:
        """Whether the tensor is a float of 16 bits or more, and so holds no codes."""
        return self.dtype_name(key) in _DENSE.values()

    def nbytes(self, key: str) -> int:
        unread = self.unread(key)
        if isinstance(unread, Tensor):
            return unread.nbytes
        digits = "".join(filter(str.isdigit, self.dtype_name(key).partition("_")[0]))
        return math.prod(unread.get_shape()) * int(digits or 8) // 8
