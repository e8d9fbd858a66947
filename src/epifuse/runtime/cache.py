"""Compiled kernels and tuned configs on disk, named by a hash of all that went into them.

An entry appears by an atomic rename and starts with its own checksum. So processes need no lock,
a damaged entry is rebuilt, and the folder can be deleted at any time.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch.hub

# The kinds of entry, which are their files' suffixes.
KERNEL = ".kernel"
WINNER = ".tuned"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    chosen = os.environ.get("EPIFUSE_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else Path(torch.hub.get_dir()).parent / "epifuse"


def entries(kind: str = KERNEL) -> list[Path]:
    return sorted(cache_dir().glob(f"*{kind}"))


def fetch(ingredients: Sequence[str], build: Callable[[], bytes]) -> bytes:
    content = read(ingredients, KERNEL)
    if content is None:
        content = build()
        write(ingredients, KERNEL, content)
    return content


def read(ingredients: Sequence[str], kind: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    path = _path(ingredients, kind)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    return None


def write(ingredients: Sequence[str], kind: str, content: bytes) -> bool:
    """Warns, and returns False, if the folder cannot be written."""
    path = _path(ingredients, kind)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(path, content) + content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"epifuse cannot write to {path.parent} ({error.strerror}), so each process must "
            "compile and tune its kernels again. Set EPIFUSE_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        return False
    return True


def _path(ingredients: Sequence[str], kind: str) -> Path:
    name = hashlib.sha256("\0".join(ingredients).encode()).hexdigest()
    return cache_dir() / f"{name}{kind}"


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.stem.encode() + content).digest()
