"""A progress bar for work that takes seconds, such as tuning and warming up."""

import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
_REFRESH_SECONDS = 0.1


def with_progress(label: str, items: Iterable[Item], count: int) -> Iterable[Item]:
    """Iterate over `count` items while a progress bar on standard error follows along."""
    from rich.console import Console  # importing Rich at the top would slow `import epifuse`
    from rich.progress import track

    return track(items, label, count, console=Console(stderr=True))


def wait_with_progress(label: str, awaited: Future[Any], futures: Sequence[Future[Any]]) -> None:
    """Wait for `awaited`. Meanwhile, a terminal shows how many of `futures` are done."""
    if not (sys.stderr and sys.stderr.isatty()):
        wait([awaited])
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    label_column, bar_column, *_ = Progress.get_default_columns()
    with Progress(
        *(label_column, bar_column, MofNCompleteColumn()),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task(label, visible=False, total=len(futures))
        while not awaited.done():
            done = sum(future.done() for future in futures)
            progress.update(task, completed=done, visible=True, refresh=True)
            wait([awaited], _REFRESH_SECONDS)
