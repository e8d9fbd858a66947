"""`ef.warm_up`, and the cache that it leaves."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import in_cuda_graph

import epifuse as ef
from epifuse.api.recorders import unbound_call
from epifuse.runtime import disk_cache

pytest.importorskip("epifuse.runtime.nvrtc", reason="needs cuda-bindings")


def test_calls_stay_right_while_their_kernels_compile(cpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("EPIFUSE_CACHE_DIR", str(tmp_path))
    (a, b), config = cpu.operands(), ef.Config(arch="sm_90")
    with ef.warm_up(), ef.warm_up():
        for epilogue in (torch.relu, torch.abs, torch.relu):
            cpu.check(a, b, epilogue, config=config)
    assert len(disk_cache.entries()) == 2
    assert "Compiling" in capsys.readouterr().err
    with pytest.raises(ValueError, match="does not match the tensors' device"):
        ef.matmul(a, b, torch.relu, config=config)  # the fallback is no longer in use


def test_a_call_that_outlives_the_block_runs_its_own_route(cpu):
    a, b = cpu.operands()
    with ef.warm_up():
        call = unbound_call(a, b, config=ef.Config(arch="sm_90"))
        call([a, b], [])
        with pytest.raises(RuntimeError, match="before the block"):
            ef.tune(ef.matmul, a, b)
    with pytest.raises(ValueError, match="does not match the tensors' device"):
        call([a, b], [])


def test_an_unchecked_fallback_gives_what_the_kernels_give(target):
    def epilogue(acc, i, table):
        zeros = torch.zeros_like(acc)
        guarded = torch.where(i < 8, table[i], 0)
        return zeros + guarded, zeros + table[i], acc.gather(1, i), zeros.scatter(1, i, 1.0)

    (a, b), table = target.operands(3, 8), target.grid(8)
    i = torch.tensor([[2], [8], [2**32 + 1]], device=target.device)
    on_cpu = target.device == "cpu"
    config = ef.Config(arch="sm_90", checked=False) if on_cpu else target.config(checked=False)
    with ef.warm_up():
        guarded, read, picked, placed = ef.matmul(a, b, epilogue, i, table, config=config)
    assert guarded[:, 0].tolist() == [table[2].item(), 0, 0]
    assert read[:, 0].isnan().tolist() == picked[:, 0].isnan().tolist() == [False, True, True]
    assert placed.sum(1).tolist() == [1, 0, 0]


def test_an_error_ends_the_warm_up(cpu):
    with pytest.raises(ZeroDivisionError), ef.warm_up():
        ef.matmul(*cpu.operands(), lambda acc: 1 / 0)
    with pytest.raises(ValueError, match="does not match the tensors' device"):
        ef.matmul(*cpu.operands(), config=ef.Config(arch="sm_90"))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_capture_the_fallback(hopper):
    a, b = hopper.operands()
    with pytest.raises(RuntimeError, match="after the block"), ef.warm_up():
        in_cuda_graph(lambda: ef.matmul(a, b))


STEPS = """
import contextlib, sys, torch, epifuse as ef
from epifuse.runtime import nvrtc

if sys.argv[1] == "serve":
    nvrtc._compile = None
torch.manual_seed(0)
options = {"device": "cuda", "dtype": torch.bfloat16}
layers = ef.nn.GatedMLP(128, 512, **options), ef.nn.MoE(128, 64, 4, 2, **options)
layers = torch.nn.Sequential(*layers)
head = ef.nn.LinearCrossEntropy(128, 1000, **options)
with ef.warm_up() if sys.argv[1] == "warm" else contextlib.nullcontext():
    for rows in (1, 300):
        loss = head(layers(torch.randn(rows, 128, **options)), torch.arange(rows, device="cuda"))
        loss.backward()
print(loss.item())
"""


@pytest.mark.gpu
def test_a_copy_of_the_cache_serves_another_process_without_a_write(tmp_path):
    def run(role, folder):
        environment = {
            "EPIFUSE_CACHE_DIR": str(folder),
            "PYTHONPATH": str(Path(ef.__file__).parents[1]),
        }
        command = sys.executable, "-c", STEPS, role
        return float(subprocess.check_output(command, env=os.environ | environment))

    slow = run("warm", tmp_path / "built")
    copy = shutil.copytree(tmp_path / "built", tmp_path / "copy")
    copy.chmod(0o555)
    written = copy.stat().st_mtime_ns
    assert run("serve", copy) == pytest.approx(slow, rel=2**-8)
    assert copy.stat().st_mtime_ns == written
