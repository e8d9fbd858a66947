"""How many threads may compile kernels that no call is waiting for."""

import functools
import os
from pathlib import Path

THREADS_VARIABLE = "EPIFUSE_COMPILE_AHEAD_THREADS"
_MOST_THREADS = 16  # each compilation takes a few hundred megabytes
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def thread_count() -> int:
    """Return how many threads may compile ahead. 0 turns that off."""
    setting = os.environ.get(THREADS_VARIABLE)
    if not setting:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's processes on this machine
        share = cores() // max(int(ranks) if ranks.isdecimal() else 1, 1)
        return min(max(share - 1, 1), _MOST_THREADS)
    if not setting.isdecimal():
        raise ValueError(
            f"{THREADS_VARIABLE}={setting!r} must be a whole number of threads, or 0 to "
            "compile only what each call needs. Unset it to use the machine's cores."
        )
    return int(setting)


@functools.cache
def cores() -> int:
    """Return the cores that this process may keep busy.

    A container that exceeds its quota has all its threads paused, whatever their priority.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # there is no such file, or the quota is "max"
        return count or 1
    return min(count or 1, quota // period)
