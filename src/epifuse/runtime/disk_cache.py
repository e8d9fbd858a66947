"""Compiled kernels and tuned configs on disk, named by a hash of all that went into them.

An entry appears by an atomic rename and starts with its own checksum. So processes need no lock,
a damaged entry is rebuilt, and the folder can be deleted at any time.

An entry's modification time is that of its last use. Each write, which follows a far slower
compilation or tuning, deletes the least recently used entries that exceed the size limit.
"""

import contextlib
import hashlib
import os
import re
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch.hub

# The kinds of entry, which are their files' suffixes.
KERNEL = ".kernel"
TUNED_CONFIG = ".tuned"
PARTIAL = ".partial"  # an entry that is being written, or whose writer was killed
DEFAULT_LIMIT_MB = 2000
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder may be one that holds other files too, and those must never be deleted.
_FILE_NAME = re.compile(
    rf"[0-9a-f]{{64}}(?:\.[0-9a-f]{{32}})?(\{KERNEL}|\{TUNED_CONFIG}|\{PARTIAL})"
)
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60


class CacheFile(NamedTuple):
    last_used: float
    path: str
    kind: str
    size: int


def cache_dir() -> Path:
    override = os.environ.get("EPIFUSE_CACHE_DIR")
    return Path(override).expanduser() if override else Path(torch.hub.get_dir()).parent / "epifuse"


def limit_bytes() -> int:
    megabytes = os.environ.get("EPIFUSE_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not megabytes.isdecimal() or int(megabytes) == 0:
        raise ValueError(
            f"EPIFUSE_CACHE_MB={megabytes!r} must be a positive whole number of megabytes. Unset "
            f"it for the default of {DEFAULT_LIMIT_MB}."
        )
    return int(megabytes) * 10**6


def files() -> list[CacheFile]:
    """The cache's entries and partial files, from the least recently used."""
    cache_files = []
    with contextlib.suppress(OSError), os.scandir(cache_dir()) as listing:
        for item in listing:
            if name := _FILE_NAME.fullmatch(item.name):
                with contextlib.suppress(OSError):  # another process has just deleted the file
                    status = item.stat()
                    cache_files.append(
                        CacheFile(status.st_mtime, item.path, name[1], status.st_size)
                    )
    return sorted(cache_files)


def entries(kind: str = KERNEL) -> list[Path]:
    return sorted(Path(file.path) for file in files() if file.kind == kind)


def fetch(key_parts: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """Return the cached kernel under `key_parts`, or else `build` it and cache it."""
    content = read(key_parts, KERNEL)
    if content is None:
        content = build()
        write(key_parts, KERNEL, content)
    return content


def read(key_parts: Sequence[str], kind: str) -> bytes | None:
    """Return an entry's content, or None if the entry is absent or damaged."""
    path = _path(key_parts, kind)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, stored[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):  # a read-only folder still serves its entries
                os.utime(path)
            return stored[_CHECKSUM_BYTES:]
    return None


def write(key_parts: Sequence[str], kind: str, content: bytes) -> bool:
    """Store an entry and return True. If the folder cannot be written, warn and return False."""
    path, limit = _path(key_parts, kind), limit_bytes()
    partial_path = path.with_suffix(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.write_bytes(_checksum(path, content) + content)
        partial_path.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial_path.unlink()
        warnings.warn(
            f"epifuse cannot write to {path.parent} ({error.strerror}), so each process must "
            "compile and tune its kernels again. Set EPIFUSE_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        return False
    _trim(limit, newest=path)
    return True


def _trim(limit: int, newest: Path) -> None:
    """Delete abandoned partial files, and the least recently used entries that exceed `limit`.

    Tuned configs take their room first, because tuning costs far more than compiling. The `newest`
    entry always stays, because its writer is about to use it. Processes that trim at once choose
    the same files, and a reader that loses its entry only compiles it again.
    """
    cache_files = files()
    abandoned_before = time.time() - _ABANDONED_AFTER_SECONDS
    evicted = [
        file for file in cache_files if file.kind == PARTIAL and file.last_used < abandoned_before
    ]
    room = limit
    for kind in (TUNED_CONFIG, KERNEL):
        of_kind = [file for file in cache_files if file.kind == kind]
        size = sum(file.size for file in of_kind)
        for file in of_kind:
            if size > room and os.path.basename(file.path) != newest.name:
                evicted.append(file)
                size -= file.size
        room -= size
    for file in evicted:
        with contextlib.suppress(OSError):
            os.unlink(file.path)


def _path(key_parts: Sequence[str], kind: str) -> Path:
    name = hashlib.sha256("\0".join(key_parts).encode()).hexdigest()
    return cache_dir() / f"{name}{kind}"


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.stem.encode() + content).digest()
