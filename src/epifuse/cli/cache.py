"""`epifuse cache`."""

from typing import Annotated

import typer
from rich import filesize

from epifuse.runtime.cache import KERNEL, WINNER, cache_dir, entries


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete them all.")] = False,
) -> None:
    """Show the folder of compiled kernels and tuned configs, or empty it."""
    kernels, winners = entries(KERNEL), entries(WINNER)
    found = kernels + winners
    size = filesize.decimal(sum(path.stat().st_size for path in found))
    summary = f"{len(kernels)} kernels, {len(winners)} tuned configs, {size}"
    if clear:
        for path in found:
            path.unlink(missing_ok=True)
    typer.echo(f"{cache_dir()}: {'deleted ' if clear else ''}{summary}")
