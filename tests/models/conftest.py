"""Fixtures that the tests of the loss and of the log-probabilities share."""

import pytest

from epifuse.dispatch.run.prepared_call import Call
from epifuse.loss import chunks


@pytest.fixture
def matmul_shapes(monkeypatch):
    """Collect the (M, K, N) of each matmul that runs."""
    shapes, launch = [], Call.__call__

    def noted(call, tensors, *args):
        shapes.append((*tensors[0].shape, tensors[1].shape[1]))
        return launch(call, tensors, *args)

    monkeypatch.setattr(Call, "__call__", noted)
    return shapes


@pytest.fixture
def _small_chunks(monkeypatch):
    """Split even a small call's tokens into several chunks."""
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(chunks, "_FEWEST_LOGITS", 1)
