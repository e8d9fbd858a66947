"""Which calls compile kernels for their other lengths, and the threads that do that work."""

import dataclasses
import io
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from builds import meta, route_of
from dry_run import DryRun

import epifuse as ef
from epifuse.arch import Gpu
from epifuse.codegen.standalone.moe_rows import generate_rows
from epifuse.plan.problem.layout import Layout
from epifuse.plan.standalone.moe_rows import Work, plan_rows
from epifuse.routes.other_lengths import layer_of, segment_sum_layer
from epifuse.runtime import compile_queue, compile_threads, nvrtc

LENGTHS = (2, 5, 16, 17, 100, 140, 333, 700, 1531, 2049, 3000, 8192, 20000, 100000)
TIMEOUT_SECONDS = 60  # ends a test that would otherwise hang


def with_statistics(acc):
    return acc.relu(), acc.sum(0), acc.amax(-1)


LAYERS = {
    "forward": lambda m: (meta(m, 4096), meta(1024, 4096).T, F.gelu),
    "long K": lambda m: (meta(m, 32768), meta(32768, 256)),
    "reductions": lambda m: (meta(m, 2048), meta(8192, 2048).T, with_statistics),
    "weight gradient": lambda k: (meta(k, 2048).T, meta(k, 8192)),
    "small weight gradient": lambda k: (meta(k, 256).T, meta(k, 512)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_any_one_length_lists_the_kernels_of_all(name):
    routes = [route_of(*LAYERS[name](length)) for length in LENGTHS]
    needed = {source.text for route in routes for source in route.sources}
    assert len({layer_of(route).key for route in routes}) == 1
    for route in routes:
        assert needed <= {source.text for source in layer_of(route).list_sources()}


def test_a_sum_over_each_group_lists_the_kernels_of_all_lengths():
    gpu, ends, out = Gpu.named("sm_90"), Layout(torch.int32, (8,), (1,)), Layout.of(meta(8, 2880))
    listed = set(segment_sum_layer(Layout.of(meta(64, 2880)), ends, out, gpu).list_sources())
    for rows in LENGTHS:
        plan = plan_rows(Work.SEGMENTS, Layout.of(meta(rows, 2880)), ends, None, out, gpu)
        assert generate_rows(plan.spec, gpu) in listed


def linear(length, weight):
    """Tests give this weights of different widths, so that no call finds another's trace."""
    return ef.matmul(torch.empty(length, 256, dtype=torch.bfloat16), weight, F.gelu)


def test_a_plain_call_compiles_ahead_only_from_its_second_length():
    weight = torch.empty(256, 512, dtype=torch.bfloat16)
    with DryRun() as run:
        linear(64, weight)
        assert (len(run.bound), len(run.foreseen)) == (1, 0)
        assert run.unforeseen(lambda length: linear(length, weight), 65, LENGTHS[:-2]) == {}


def test_a_call_that_trains_compiles_ahead_from_its_first_length():
    weight = torch.empty(256, 544, dtype=torch.bfloat16, requires_grad=True)
    with DryRun() as run:
        assert run.unforeseen(lambda n: linear(n, weight).sum().backward(), 64, LENGTHS[:-2]) == {}


def test_a_call_whose_sizes_are_static_compiles_nothing_ahead():
    weight = torch.empty(256, 560, dtype=torch.bfloat16, requires_grad=True)
    x, config = torch.empty(64, 256, dtype=torch.bfloat16), ef.Config(dynamic=False)
    with DryRun() as run:
        ef.matmul(x, weight, F.gelu, config=config).sum().backward()
        assert run.bound
        assert not run.foreseen


def test_the_variable_turns_it_off(monkeypatch):
    weight = torch.empty(256, 560, dtype=torch.bfloat16, requires_grad=True)
    with DryRun() as run, monkeypatch.context() as patch:
        patch.setenv("EPIFUSE_COMPILE_AHEAD_THREADS", "0")
        linear(64, weight)
        assert run.bound
        assert not run.foreseen
        patch.setenv("EPIFUSE_COMPILE_AHEAD_THREADS", "many")
        with pytest.raises(ValueError, match="whole number of threads"):
            linear(65, weight)


def test_a_warm_up_covers_a_model_at_every_length(monkeypatch):
    built = set()
    monkeypatch.setattr(nvrtc, "build", lambda source: built.add(source.text))
    weight = torch.zeros(256, 528, dtype=torch.bfloat16, requires_grad=True)
    with DryRun() as run:
        with ef.warm_up():
            linear(64, weight).sum().backward()
        for length in LENGTHS[:-2]:
            linear(length, weight).sum().backward()
    assert set(run.bound) <= built


@pytest.mark.parametrize(
    ("quota", "ranks", "threads"),
    [("max 100000", "1", 16), ("max 100000", "8", 7), ("400000 100000", "1", 3), ("5 10", "1", 1)],
)
def test_the_threads_fit_the_cores_of_this_process(quota, ranks, threads, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.delenv("EPIFUSE_COMPILE_AHEAD_THREADS")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(compile_threads, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(compile_threads, "cores", compile_threads.cores.__wrapped__)
    assert compile_threads.thread_count() == threads


@pytest.fixture
def sources():
    (source,) = route_of(meta(64, 64), meta(64, 64), split_k=1).sources
    return [dataclasses.replace(source, text=text) for text in ("first", "second", "third")]


@pytest.mark.parametrize("is_urgent", [False, True])
def test_a_needed_kernel_does_not_wait_its_turn(sources, monkeypatch, is_urgent):
    built, release = [], threading.Event()

    def build(source):
        if source.text == "first":
            release.wait(TIMEOUT_SECONDS)
        built.append(source.text)
        return source.text

    monkeypatch.setattr(compile_queue, "build", build)
    queue = compile_queue.CompileQueue()
    queue.start_later(sources, threads=1)
    if is_urgent:
        queue.start_now(sources[2:])
    assert queue.take(sources[2]) == "third"
    assert built == ["third"]
    assert not queue.is_compiled(sources[0])
    release.set()
    queue.start_later(sources, threads=1)
    assert [queue.take(source) for source in sources[:2]] == ["first", "second"]
    assert sorted(built) == ["first", "second", "third"]


def test_only_the_call_that_needs_a_kernel_sees_its_error(sources):
    queue = compile_queue.CompileQueue()
    queue.start_later(sources[:1], threads=1)
    assert queue._builds["first"].exception(TIMEOUT_SECONDS)
    assert not queue.is_compiled(sources[0])
    with pytest.raises(RuntimeError, match="cannot build"):
        queue.take(sources[0])


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_wait_shows_a_progress_bar_on_a_terminal(sources, monkeypatch, is_terminal):
    started, shown = threading.Event(), threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            if not is_terminal:
                shown.set()
            return is_terminal

        def write(self, text):
            if "Compiling" in text:
                shown.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(compile_queue, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(
        compile_queue, "build", lambda _: started.set() or shown.wait(TIMEOUT_SECONDS)
    )
    queue = compile_queue.CompileQueue()
    queue.start_now(sources[:1])
    started.wait(TIMEOUT_SECONDS)
    assert queue.take(sources[0])
    assert ("Compiling kernels" in screen.getvalue()) == is_terminal


EXITS = """
import threading, time, types
from concurrent.futures import ThreadPoolExecutor
from epifuse.runtime import compile_queue

def build(source):
    print(source.text, flush=True)
    started.set()
    while other_pool.submit(bool):  # this raises once the interpreter is exiting
        time.sleep(0.01)

started, other_pool, compile_queue.build = threading.Event(), ThreadPoolExecutor(), build
compile_queue.QUEUE.start_later([types.SimpleNamespace(text=str(n)) for n in range(100)], 1)
started.wait()
"""


def test_a_process_that_exits_drops_the_waiting_kernels():
    environment = os.environ | {"PYTHONPATH": str(Path(ef.__file__).parents[1])}
    assert subprocess.check_output((sys.executable, "-c", EXITS), env=environment) == b"0\n"
