"""`epifuse cache`: shows or clears the disk cache of compiled kernels and tuned configs."""

from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from epifuse.runtime.disk_cache import KERNEL, TUNED_CONFIG, cache_dir, files, limit_bytes


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete them all.")] = False,
) -> None:
    """Show the folder of compiled kernels and tuned configs and its size limit, or empty it."""
    try:
        limit = filesize.decimal(limit_bytes())
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    cache_files = files()
    kinds = [file.kind for file in cache_files]
    size = filesize.decimal(sum(file.size for file in cache_files))
    summary = f"{kinds.count(KERNEL)} kernels, {kinds.count(TUNED_CONFIG)} tuned configs, {size}"
    if clear:
        for file in cache_files:
            Path(file.path).unlink(missing_ok=True)
        typer.echo(f"{cache_dir()}: deleted {summary}")
    else:
        typer.echo(f"{cache_dir()}: {summary} of at most {limit} (EPIFUSE_CACHE_MB)")
