"""Plans calls on CPU tensors as if they were on an H100, and notes their kernels."""

import pytest

from epifuse.arch import Gpu
from epifuse.caching import Memo
from epifuse.dispatch.run import call_cache
from epifuse.loss import chunks
from epifuse.routes import select
from epifuse.routes.bind.fused_base import KernelRoute
from epifuse.routes.compile_ahead import Ahead
from epifuse.routes.library import LibraryRoute


class DryRun:
    """Within a `with` block, calls fill their results with zeros, and compile nothing.

    Attributes:
        bound: The kernels that calls have needed, as a dict from text to name.
        foreseen: The texts of the kernels that were sent to be compiled ahead.
    """

    def __init__(self):
        self.bound, self.foreseen, self._patch = {}, set(), pytest.MonkeyPatch()

    def __enter__(self):
        from epifuse.runtime.compile_queue import QUEUE

        def bind(route, device):
            self.bound |= {source.text: source.name for source in route.sources}
            written = {slot for step in route.steps for slot in step.writes}

            def run(tensors, scalars):
                for slot in written.intersection(range(len(tensors))):
                    tensors[slot].zero_()

            return run

        def start_later(sources, threads):
            self.foreseen |= {source.text for source in sources}

        patch = self._patch
        patch.setenv("EPIFUSE_COMPILE_AHEAD_THREADS", "1")
        patch.setattr(select, "gpu_of", lambda device: Gpu.named("sm_90"))
        patch.setattr(select, "tuned_config_key", lambda *call: "")
        patch.setattr(KernelRoute, "bind", bind)
        patch.setattr(LibraryRoute, "bind", bind)
        patch.setattr(QUEUE, "start_now", lambda sources: None)
        patch.setattr(QUEUE, "start_later", start_later)
        patch.setattr(Ahead, "runs_a_model", False)
        patch.setattr(Ahead, "lengths", Memo(4096))
        patch.setattr(chunks, "_foreseen", Memo(64))
        call_cache.forget_all()
        return self

    def __exit__(self, *_):
        self._patch.undo()
        call_cache.forget_all()

    def unforeseen(self, step, first_length, lengths):
        """Return the names of the kernels that each length needs and the first did not prepare."""
        step(first_length)
        assert self.bound
        ready, missing = self.foreseen | set(self.bound), {}
        for length in lengths:
            step(length)
            if names := [name for text, name in self.bound.items() if text not in ready]:
                missing[length] = names
                ready |= set(self.bound)
        return missing
