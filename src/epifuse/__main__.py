"""Runs the `epifuse` command as `python -m epifuse`."""

from epifuse.cli.main import app

if __name__ == "__main__":
    app(prog_name="epifuse")
