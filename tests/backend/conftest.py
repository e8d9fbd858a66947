"""The backend makes fused calls only where they have a kernel, so it has no `library` route."""

import pytest
from helpers import Target


@pytest.fixture(
    params=[
        pytest.param(Target("reference", "cpu"), id="reference"),
        pytest.param(Target("hopper", "cuda"), id="hopper", marks=pytest.mark.gpu),
    ]
)
def target(request):
    return request.param
