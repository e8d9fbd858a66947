"""`ef.warm_up`: parallel compilation of the kernels that a model will need."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import as_completed

from epifuse.dispatch.run import call_cache
from epifuse.progress import with_progress
from epifuse.routes.async_compile import WarmUpState


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """Compile, in parallel, the kernels of all the epifuse calls made inside a `with` block.

    Inside the block, calls from every thread take the "reference" route, which runs in plain
    PyTorch. Its results are correct, but it is slow and takes more memory. Leaving the block waits
    until the kernels are in the disk cache, and shows the progress. For a model, any length above
    one token also compiles the kernels of all the other lengths.

    Examples:
        >>> with ef.warm_up():
        ...     for tokens in (1, 16):
        ...         model(ids[:, :tokens])
    """
    if WarmUpState.current:
        yield
        return
    warming = WarmUpState.current = WarmUpState()
    call_cache.forget_all()
    try:
        yield
        if builds := [*warming.builds.values()]:
            for build in with_progress("ef.warm_up: Compiling", as_completed(builds), len(builds)):
                build.result()
    finally:
        WarmUpState.current = None
        call_cache.forget_all()
        warming.pool.shutdown(cancel_futures=True)
