"""The `epifuse` command.

- `main.py`: the Typer application, which registers the subcommands.
- `demo.py`: fuses, checks and times one small example.
- `bench.py`: runs the benchmarks in `epifuse.bench`.
- `doctor.py`: checks the installation.
- `cache.py`: shows or clears the disk cache.
"""
