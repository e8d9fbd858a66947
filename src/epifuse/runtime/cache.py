"""Compiled kernels on disk, named by a hash of all that went into them.

An entry appears by an atomic rename and starts with its own checksum. So processes need no lock,
a damaged entry is rebuilt, and the folder can be deleted at any time.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch.hub

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    chosen = os.environ.get("EPIFUSE_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else Path(torch.hub.get_dir()).parent / "epifuse"


def entries() -> list[Path]:
    return sorted(cache_dir().glob(f"*{_SUFFIX}"))


def fetch(ingredients: Iterable[str], build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256("\0".join(ingredients).encode()).hexdigest()
    path = cache_dir() / f"{name}{_SUFFIX}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(name, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    content = build()
    _publish(path, _checksum(name, content) + content)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _publish(path: Path, content: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"epifuse cannot write to {path.parent} ({error.strerror}), so each process will "
            "compile its kernels again. Set EPIFUSE_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
