"""The `epifuse` command."""

import json

import pytest
import torch
from typer.testing import CliRunner

from epifuse.bench.gemm import block_fp8, formats, weight_only
from epifuse.bench.report import Options
from epifuse.cli.main import app
from epifuse.runtime import disk_cache


def run(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


def test_demo_shows_a_hopper_plan_and_its_error():
    outcome = run("demo", "--source")
    assert outcome.exit_code == 0
    assert "wgmma.mma_async" in outcome.output
    assert float(outcome.output.split("float64: epifuse ")[1].split(",")[0]) < 2**-5


def test_doctor_passes_here_and_fails_on_an_unwritable_cache(tmp_path, monkeypatch):
    assert run("doctor").exit_code == 0
    (tmp_path / "file").touch()
    monkeypatch.setenv("EPIFUSE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot write"):
        outcome = run("doctor")
    assert outcome.exit_code == 1
    assert "FAILED  cache" in outcome.output


def test_clearing_the_cache_leaves_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIFUSE_CACHE_DIR", str(tmp_path))
    disk_cache.fetch(["key"], lambda: b"content")
    (tmp_path / "notes.txt").touch()
    assert "1 kernels" in run("cache").output
    assert "deleted 1 kernels" in run("cache", "--clear").output
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_cache_shows_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIFUSE_CACHE_DIR", str(tmp_path / "absent"))
    monkeypatch.delenv("EPIFUSE_CACHE_MB", raising=False)
    assert "0 bytes of at most 2.0 GB" in run("cache").output
    monkeypatch.setenv("EPIFUSE_CACHE_MB", "300")
    assert "of at most 300.0 MB" in run("cache").output
    monkeypatch.setenv("EPIFUSE_CACHE_MB", "lots")
    outcome = run("cache")
    assert outcome.exit_code == 2
    assert "EPIFUSE_CACHE_MB='lots'" in outcome.output


@pytest.mark.parametrize("words", [["nothing"], ["--shape", "4x4"], ["--json", "no/such/out.json"]])
def test_bench_refuses_bad_options(words):
    assert run("bench", *words).exit_code == 2


@pytest.mark.parametrize("words", ["models --shape 8x8x8", "decode --compile", "dense --tune"])
def test_bench_refuses_a_flag_that_the_family_would_ignore(words):
    outcome = run("bench", *words.split())
    assert outcome.exit_code == 2
    assert "only for" in outcome.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_bench_says_that_it_needs_a_gpu():
    outcome = run("bench")
    assert outcome.exit_code == 1
    assert "need an NVIDIA GPU" in outcome.output


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["linear", "decode", "medium_m", "small_outputs", "random", "formats", "weight_only"]
)
def test_the_families_of_shapes(family):
    outcome = run("bench", family, "--shape", "8x256x512", "--shape", "16x256x512")
    assert outcome.exit_code == 0
    assert "cuBLAS" in outcome.output


@pytest.mark.gpu
def test_bench_writes_a_table_and_json(tmp_path):
    outcome = run("bench", "dense", "--shape", "256x320x128", "--json", tmp_path / "out.json")
    assert outcome.exit_code == 0
    rows = json.loads((tmp_path / "out.json").read_text())["families"]["dense"]
    assert {row["case"] for row in rows} == {"256 x 320 x 128"}
    assert "plain / cuBLAS" in {row["comparison"] for row in rows}


@pytest.mark.parametrize(
    ("name", "experts"),
    [(name, 0) for name in block_fp8.DENSE_PASSES]
    + [(name, 2) for name in block_fp8.GROUPED_PASSES],
)
def test_the_block_fp8_check_passes_ours_and_fails_swapped_rows(monkeypatch, name, experts):
    def normal(options, *shape, fan_in=1):
        return (torch.randn(shape) / fan_in**0.5).to(options.dtype)

    monkeypatch.setattr(block_fp8, "normal", normal)
    monkeypatch.setattr(block_fp8.optional_peers, "find_spec", lambda name: None)
    contest = block_fp8.DENSE_PASSES[name](block_fp8.Layer(256, 384, 128, experts), Options())
    result = contest.ours()
    block_fp8.check(result, contest.expected)
    with pytest.raises(AssertionError):
        block_fp8.check(result.flip(-2), contest.expected)


@pytest.mark.parametrize("name", [*formats.FORMAT_CASES, *weight_only.FORMAT_CASES])
def test_the_formats_check_passes_ours_and_fails_swapped_rows(name):
    work = (formats.FORMAT_CASES | weight_only.FORMAT_CASES)[name]
    a = work.convert_a(torch.randn(24, 512).bfloat16())
    w = work.convert_w((torch.randn(256, 512) / 512**0.5).bfloat16())
    result = work.ours(a, w)()
    work.check("ours", result, a, w)
    with pytest.raises(AssertionError, match="peer"):
        work.check("peer", result.flip(0), a, w)
