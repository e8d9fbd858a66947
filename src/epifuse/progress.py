"""A progress bar for work that takes seconds, such as tuning and warming up."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(label: str, items: Iterable[Item], count: int) -> Iterable[Item]:
    """Iterate over `count` items while a progress bar on standard error follows along."""
    from rich.console import Console  # importing Rich at the top would slow `import epifuse`
    from rich.progress import track

    return track(items, label, count, console=Console(stderr=True))
