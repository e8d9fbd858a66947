"""Where Inductor cannot build its kernels, an accelerated model runs its own code and says why."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import epifuse as ef
from epifuse.bench.timing import cache_variables

pytest.importorskip("transformers", minversion="5.0")

STEPS = """
import sys, torch
from accelerated import accelerated_and_original, batch, distance, step

device = sys.argv[1]
ours, theirs, report = accelerated_and_original("llama", torch.bfloat16, device, device == "cpu")
for tokens in (9, 14):
    inputs = batch("llama", device, tokens)
    assert distance(step(ours, inputs)[1], step(theirs, inputs)[1]) < 2**-6
print(report.left["model.layers.1"])
print(report.swapped["lm_head"])
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_blocks_run_as_they_were_and_the_loss_is_still_fused(device, tmp_path):
    paths = Path(ef.__file__).parents[1], Path(__file__).parents[1] / "support"
    environment = {
        **cache_variables(str(tmp_path)),
        **dict.fromkeys(("CC", "CXX"), str(tmp_path / "no compiler")),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    command = sys.executable, "-c", STEPS, device
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    block, head = output.splitlines()
    assert block.startswith("Inductor cannot compile it")
    assert "without the logits" in head
