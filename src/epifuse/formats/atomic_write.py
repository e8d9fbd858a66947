"""Atomic replacement of a file, so that a failed write leaves the old content intact."""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path of a draft, which is renamed to `path` if the block does not raise.

    As `open(path, "wb")` would, this follows a symbolic link, refuses a read-only file, keeps an
    existing file's permissions, and gives a new file those of the umask. Other hard links keep the
    old content, since only a write in place could reach them, and that write could fail halfway.
    """
    target = Path(os.path.realpath(path))
    old_status = _replaceable_status(target)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        default_mode = stat.S_IMODE(draft.stat().st_mode)
        yield draft
        # Without this flush, a power cut could keep the rename and lose the content.
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        # Some file systems, such as FAT and mounted buckets, refuse any change of permissions.
        with contextlib.suppress(OSError):
            if old_status is None:
                draft.chmod(default_mode)  # the writer may have put a private file in its place
            else:
                _copy_owner(old_status, draft)
                shutil.copystat(target, draft)  # copies access control lists, but also the times
                os.utime(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _replaceable_status(target: Path) -> os.stat_result | None:
    """Return the status of `target`, or None if it is absent. Raise if it cannot be replaced."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(f"{target} is a folder. Name a file in it.")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{target} is a device, a pipe or a socket. Name a regular file.")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    return status


def _copy_owner(old_status: os.stat_result, draft: Path) -> None:
    """Give `draft` the old file's group and owner, as far as permissions allow.

    The two are set separately: only root may change the owner, but any member of a group may give a
    file to that group.
    """
    status = draft.stat()
    with contextlib.suppress(PermissionError):
        if status.st_gid != old_status.st_gid:
            os.chown(draft, -1, old_status.st_gid)
        if status.st_uid != old_status.st_uid:
            os.chown(draft, old_status.st_uid, -1)
