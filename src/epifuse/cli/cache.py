"""`epifuse cache`."""

from typing import Annotated

import typer
from rich import filesize

from epifuse.runtime.cache import cache_dir, entries


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the compiled kernels.")] = False,
) -> None:
    """Show the folder of compiled kernels, or empty it."""
    found = entries()
    summary = (
        f"{len(found)} kernels, {filesize.decimal(sum(path.stat().st_size for path in found))}"
    )
    if clear:
        for path in found:
            path.unlink(missing_ok=True)
    typer.echo(f"{cache_dir()}: {'deleted ' if clear else ''}{summary}")
