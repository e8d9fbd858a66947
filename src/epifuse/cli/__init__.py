"""The `epifuse` command."""
