"""The kernel cache: concurrent processes, damage, the size limit and unwritable folders."""

import dataclasses
import errno
import multiprocessing
import os
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

import epifuse as ef
from epifuse.api.recorders import unbound_call
from epifuse.runtime import disk_cache

nvrtc = pytest.importorskip("epifuse.runtime.nvrtc", reason="needs cuda-bindings")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIFUSE_CACHE_DIR", str(tmp_path / "cache"))


def small_kernel():
    x = torch.empty(64, 64, dtype=torch.bfloat16)
    return unbound_call(x, x, torch.relu, config=ef.Config(arch="sm_90")).route.source


def build_when_all_are_ready(barrier, folder):
    os.environ["EPIFUSE_CACHE_DIR"] = folder  # the fork server may have an earlier test's folder
    source = small_kernel()
    barrier.wait()
    assert nvrtc.build(source).cubin.startswith(b"\x7fELF")


def test_eight_processes_fill_one_empty_folder():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["epifuse"])
    arguments = context.Barrier(8, timeout=120), str(disk_cache.cache_dir())
    processes = [context.Process(target=build_when_all_are_ready, args=arguments) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert list(disk_cache.cache_dir().iterdir()) == disk_cache.entries()
    assert len(disk_cache.entries()) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"X" + b[-8:]]
)
def test_a_damaged_entry_is_rebuilt(damage):
    cubin = nvrtc.build(small_kernel()).cubin
    (entry,) = disk_cache.entries()
    damaged = damage(entry.read_bytes())
    entry.write_bytes(damaged)
    assert nvrtc.build(small_kernel()).cubin == cubin
    assert entry.read_bytes() != damaged


def test_a_hit_does_not_compile_and_a_change_does(monkeypatch):
    source = small_kernel()
    first = nvrtc.build(source)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: b"log\0new")
    assert nvrtc.build(source) == first
    assert nvrtc.build(dataclasses.replace(source, text=source.text + "\n")).cubin == b"new"
    monkeypatch.setitem(nvrtc._headers(), "common/base.cuh", "")
    assert nvrtc.build(source).cubin == b"new"


def test_an_unwritable_folder_warns_and_carries_on():
    disk_cache.cache_dir().write_text("a file is in the way")
    with pytest.warns(UserWarning, match="EPIFUSE_CACHE_DIR"):
        assert disk_cache.fetch(["key"], lambda: b"content") == b"content"


def test_a_full_disk_warns_and_leaves_no_part_of_an_entry(monkeypatch):
    def write_some(path, content):
        path.write_text("the start")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert disk_cache.fetch(["old"], lambda: b"kept") == b"kept"
    monkeypatch.setattr(Path, "write_bytes", write_some)
    with pytest.warns(UserWarning, match="No space left"):
        assert disk_cache.fetch(["new"], lambda: b"content") == b"content"
    assert disk_cache.fetch(["old"], lambda: b"built again") == b"kept"
    assert len([*disk_cache.cache_dir().iterdir()]) == 1


THREE_FIT = bytes(300_000)  # three entries of this size fit a limit of 1 MB


@pytest.fixture
def _one_megabyte(monkeypatch):
    monkeypatch.setenv("EPIFUSE_CACHE_MB", "1")


def write_in_turn(keys, kind=disk_cache.KERNEL, content=THREE_FIT):
    """Write each key, and then age all the entries by a minute, so that no two times tie."""
    for key in keys:
        assert disk_cache.write([key], kind, content)
        for file in disk_cache.files():
            os.utime(file.path, (file.last_used - 60, file.last_used - 60))


def kept(keys, kind=disk_cache.KERNEL):
    return "".join(key for key in keys if disk_cache.read([key], kind) is not None)


@pytest.mark.usefixtures("_one_megabyte")
def test_the_least_recently_used_kernels_go_first():
    write_in_turn("abc")
    assert kept("a") == "a"
    write_in_turn("de")
    assert kept("abcde") == "ade"


@pytest.mark.usefixtures("_one_megabyte")
def test_tuned_configs_go_only_when_they_alone_exceed_the_limit():
    write_in_turn("xy", disk_cache.TUNED_CONFIG)
    write_in_turn("abc")
    assert kept("abc") == "c"
    write_in_turn("d", content=THREE_FIT * 4)
    assert (kept("cd"), len(disk_cache.entries(disk_cache.TUNED_CONFIG))) == ("d", 2)
    write_in_turn("zw", disk_cache.TUNED_CONFIG)
    assert (kept("d"), kept("xyzw", disk_cache.TUNED_CONFIG)) == ("", "yzw")


@pytest.mark.usefixtures("_one_megabyte")
def test_trimming_takes_abandoned_drafts_and_no_foreign_file():
    disk_cache.cache_dir().mkdir()
    names = "mine.kernel", "mine.partial", *(f"{c * 64}.{c * 32}.partial" for c in "ab")
    *foreign, abandoned, in_progress = paths = [disk_cache.cache_dir() / name for name in names]
    for path in paths:
        path.write_bytes(THREE_FIT * 4)
    for path in (*foreign, abandoned):
        os.utime(path, (0, 0))
    write_in_turn("ab")
    assert [path for path in paths if path.exists()] == [*foreign, in_progress]
    assert kept("ab") == "ab"


def test_a_hit_lists_no_folder_and_needs_no_right_to_write(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    write_in_turn("a")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda *_: pytest.fail("a hit listed the folder"))
        patch.setattr(os, "utime", refuse)
        assert disk_cache.fetch(["a"], lambda: b"built again") == THREE_FIT


def fetch_more_than_fits(barrier, folder):
    os.environ.update(EPIFUSE_CACHE_DIR=folder, EPIFUSE_CACHE_MB="1")
    warnings.simplefilter("error")
    barrier.wait()
    for turn in range(200):
        content = bytes([turn % 23]) * 100_000
        assert disk_cache.fetch([str(turn % 23)], partial(bytes, content)) == content


def test_processes_trim_one_folder_at_once():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["epifuse"])
    arguments = context.Barrier(3, timeout=120), str(disk_cache.cache_dir())
    processes = [context.Process(target=fetch_more_than_fits, args=arguments) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert 0 < sum(path.stat().st_size for path in disk_cache.cache_dir().iterdir()) <= 10**6


@pytest.mark.parametrize("text", ["0", "-1", "2GB", "1.5"])
def test_a_limit_that_is_not_a_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("EPIFUSE_CACHE_MB", text)
    with pytest.raises(ValueError, match=r"EPIFUSE_CACHE_MB=.* whole number of megabytes"):
        disk_cache.fetch(["key"], lambda: b"content")
