"""A fixture for the tests that count how often an epilogue is lowered."""

import sys

import pytest

from epifuse.caching import Memo
from epifuse.frontend import shape_queries, trace


@pytest.fixture
def replays(monkeypatch):
    """A list with an entry for each lowering, in a process whose caches start empty.

    Each cache evicts on its own. After other tests, a call could hit one cache and so not refill
    the more general cache behind it, which the next call would then miss.
    """
    modules = [module for name, module in [*sys.modules.items()] if name.startswith("epifuse.")]
    for item in (item for module in modules for item in vars(module).values()):
        if isinstance(item, Memo):
            item.clear()
    seen, replay = [], trace.replay
    monkeypatch.setattr(trace, "replay", lambda *args: seen.append(args) or replay(*args))
    monkeypatch.setattr(shape_queries, "replay", trace.replay)
    return seen
