"""A model's first step starts compiling every kernel that a step of another length will need."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerated import no_codegen
from backend import assert_as_accurate, compiled_without_codegen
from cases.models import random_model
from dry_run import DryRun
from fake_fp8 import wide_model

import epifuse as ef

pytest.importorskip("epifuse.runtime.nvrtc", reason="needs cuda-bindings")

LENGTHS = (2, 3, 8, 17, 64, 65, 129, 257, 513, 1025)


@pytest.fixture(autouse=True)
def _interpreted():
    with no_codegen():
        yield


def accelerated(name, vocabulary=1000, weights=None):
    options = {"num_hidden_layers": 1, "max_position_embeddings": 2048, "vocab_size": vocabulary}
    model = random_model(name, **options, intermediate_size=256).bfloat16()
    ef.accelerate(model, weights=weights, config=ef.Config(route="hopper"))
    return model


def training_step(model, sequences):
    def step(length):
        model.zero_grad()
        ids = torch.randint(100, (sequences, length))
        model(input_ids=ids, labels=ids).loss.backward()

    return step


@pytest.mark.parametrize(("sequences", "first_length"), [(1, 40), (3, 700)])
@pytest.mark.parametrize("name", ["qwen3", "gpt2", "mixtral"])
def test_a_training_step_needs_no_new_kernel(name, sequences, first_length):
    with DryRun() as run:
        step = training_step(accelerated(name), sequences)
        assert run.unforeseen(step, first_length, LENGTHS) == {}


def test_a_step_in_fp8_needs_no_new_kernel():
    """A wgrad over a single block of tokens has kernels of its own, so these steps have more."""
    lengths = [length for length in LENGTHS if 3 * length > 128]
    with DryRun() as run:
        model = wide_model("llama", num_hidden_layers=1, max_position_embeddings=2048).bfloat16()
        ef.accelerate(model, precision="fp8", config=ef.Config(route="hopper"))
        assert run.unforeseen(training_step(model, sequences=3), 700, lengths) == {}


@pytest.mark.parametrize("first_length", [40, 1100])
def test_a_loss_with_more_chunks_or_fewer_needs_no_new_kernel(first_length):
    with DryRun() as run:
        step = training_step(accelerated("llama", vocabulary=33001), sequences=1)
        assert run.unforeseen(step, first_length, LENGTHS) == {}


@pytest.mark.parametrize("weights", [None, "int4"])
@torch.no_grad()
def test_a_frozen_model_needs_no_new_kernel(weights):
    with DryRun() as run:
        model = accelerated("llama", weights=weights).requires_grad_(False).eval()
        assert run.unforeseen(lambda n: model(torch.randint(100, (1, n))), 40, LENGTHS) == {}


@pytest.mark.parametrize("rereads", [False, True])
def test_contiguous_heads_need_no_new_kernel(rereads):
    """The distance between such heads depends on the length."""

    def heads(x, weight, earlier):
        y = (x @ weight.T).unflatten(-1, (-1, 32)).transpose(1, 2)
        return (y.relu() + earlier if rereads else y.relu()).contiguous()

    def inputs(length):
        shapes = (2, length, 128), (256, 128), (2, 8, length, 32)
        return [torch.randn(shape).bfloat16() for shape in shapes]

    def compiled(route):
        function = compiled_without_codegen(heads, ef.Config(route=route))

        def run(x, weight, earlier):
            torch._dynamo.mark_dynamic(x, 1)
            torch._dynamo.mark_dynamic(earlier, 2)
            return function(x, weight, earlier)

        return function, run

    with DryRun() as dry_run:
        function, run = compiled("hopper")
        assert dry_run.unforeseen(lambda n: run(*inputs(n)), 40, (48, 70, 300)) == {}
    assert ("aten.relu.default" in function.fused[0]) != rereads
    _, run = compiled("reference")
    assert_as_accurate(run, heads, inputs(70), trains=False)
    assert run(*inputs(48)).is_contiguous()


STEPS = """
import sys, torch, epifuse as ef
from cases.models import random_model
from epifuse.runtime import compile_queue, nvrtc

torch.manual_seed(0)
# The math backend is deterministic, and leaves attention's matmuls to cuBLAS, in fp32. Fused, those
# would not compile ahead.
for backend in ("cudnn", "flash", "mem_efficient"):
    getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
model = random_model("mixtral", num_hidden_layers=1).to("cuda", torch.bfloat16)
ef.accelerate(model, config=ef.Config(route="hopper"))
for length in (24, 3, 70, 300, 1100):
    model.zero_grad()
    ids = torch.randint(100, (1, length), device="cuda")
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    gradient = model.model.layers[0].self_attn.q_proj.weight.grad
    print(loss.item(), gradient.view(torch.int16).sum().item())
    if sys.argv[1] == "ahead":
        for future in compile_queue.QUEUE._builds.values():
            future.result()
        nvrtc._compile = None
"""


@pytest.mark.gpu
def test_later_steps_compile_nothing_and_give_the_same_bits(tmp_path):
    def run(role, threads):
        paths = Path(ef.__file__).parents[1], Path(__file__).parents[1] / "support"
        environment = {
            "EPIFUSE_CACHE_DIR": str(tmp_path),
            "EPIFUSE_COMPILE_AHEAD_THREADS": threads,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
        }
        command = sys.executable, "-c", STEPS, role
        return subprocess.check_output(command, env=os.environ | environment)

    assert run("ahead", "8") == run("on demand", "0")
