"""`ef.accelerate` under DDP, FSDP2 and tensor parallelism, against the same run without it.

Starting the ranks takes seconds, so each test runs several cases in one group of processes.
"""

import contextlib
import copy
import functools
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from accelerated import batch, distance
from cases.models import random_model
from fake_fp8 import accelerate_in_fp8, assert_errs_as_the_recipe, oracle_of, wide_model
from fine_tuning import (
    FUSED_LOSS,
    accelerate,
    assert_as_accurate,
    assert_compiled,
    assert_fused,
    compiling_at_most,
    compiling_on,
    head_entry,
)
from ranks import spawn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import epifuse as ef

transformers = pytest.importorskip("transformers", minversion="5.0")


def mesh_of(model):
    return init_device_mesh(model.device.type, (dist.get_world_size(),))


def fsdp(model, unit=(), reshards_root=None, **options):
    """Shard each layer, then the modules named in `unit` together, and then the rest."""
    shard = functools.partial(fully_shard, mesh=mesh_of(model), **options)
    for layer in model.model.layers:
        shard(layer)
    if unit:
        shard([*map(model.get_submodule, unit)])
    return shard(model, reshard_after_forward=reshards_root)


def tensor_parallel(model):
    plan = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ColwiseParallel())
    plan |= dict.fromkeys(("o_proj", "down_proj"), RowwiseParallel())
    plan = {f"model.layers.*.*.{name}": style for name, style in plan.items()}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh_of(model), plan)


def own_loss(model, inputs):
    output = model(**inputs)
    return output.loss, output


def smoothed_loss(model, inputs):
    """As in `Trainer`, the model returns no loss, and so FSDP hooks nothing but the logits."""
    output = model(inputs["input_ids"], num_items_in_batch=1)
    return transformers.trainer_pt_utils.LabelSmoother(0.2)(output, inputs["labels"], True), output


def z_loss(model, inputs):
    output = model(**inputs)
    return output.loss + output.logits.logsumexp(-1).square().mean(), output


def hooked_loss(model, inputs):
    output = model(**inputs)
    output.logits.register_hook(lambda grad: 3 * grad)
    return torch.nn.functional.cross_entropy(output.logits[0], inputs["input_ids"][0]), output


READ = "the matmul and the loss. The logits were computed too, for other code"
HEAD_ENTRIES = {own_loss: FUSED_LOSS, smoothed_loss: FUSED_LOSS, z_loss: READ, hooked_loss: READ}


class Run(NamedTuple):
    losses: torch.Tensor
    change: torch.Tensor  # of all the weights
    output: object  # of the last call


def weights_of(model):
    tensors = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train(model, loss_of=own_loss, seed=None, autocasts=False):
    """Take two steps of two batches each, whose lengths differ between the ranks."""
    seed = dist.get_rank() if seed is None else seed
    torch.manual_seed(seed)
    device, start, losses = next(model.parameters()).device.type, weights_of(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02, foreach=False)
    for index, is_last in enumerate((False, True) * 2):
        defers_sync = isinstance(model, DistributedDataParallel) and not is_last
        with model.no_sync() if defers_sync else contextlib.nullcontext():
            with torch.autocast(device, torch.bfloat16, enabled=autocasts):
                loss, output = loss_of(model, batch("llama", device, 19 + 3 * index + seed))
            loss.backward()
        losses.append(loss.detach())
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    return Run(torch.stack(losses), weights_of(model) - start, output)


def assert_same_run(ours, theirs):
    assert distance(ours.losses, theirs.losses) < 1e-5
    assert distance(ours.change, theirs.change) < 1e-4
    assert distance(ours.output.logits, theirs.output.logits) < 1e-4  # first read after the step


def wrapped_pair(name, wrap, accelerate, is_first, device="cpu", layers=1):
    """Return an accelerated model, an unchanged copy, both wrapped, and the report."""
    torch.manual_seed(0)
    theirs = random_model(name, num_hidden_layers=layers).to(device)
    ours = copy.deepcopy(theirs)
    report = is_first and accelerate(ours)
    ours, theirs = wrap(ours), wrap(theirs)
    return ours, theirs, report or accelerate(ours)


# The Llama's head is tied to its embeddings, the Qwen's is not, and the Gemma caps its logits.
LAYOUTS = [
    ("llama", DistributedDataParallel),
    ("llama", fsdp),
    ("gemma2", functools.partial(fsdp, reshards_root=True)),
    ("qwen3", functools.partial(fsdp, unit=["lm_head"])),
    ("qwen3", functools.partial(fsdp, unit=["model.norm", "lm_head"])),
    ("llama", functools.partial(fsdp, unit=["model.embed_tokens", "lm_head"])),
]


def check_losses(*_):
    for index, (name, wrap) in enumerate(LAYOUTS):
        ours, theirs, report = wrapped_pair(name, wrap, ef.accelerate, is_first=index % 2 == 0)
        for loss_of, entry in HEAD_ENTRIES.items():
            runs = train(ours, loss_of), train(theirs, loss_of)
            assert head_entry(report) == entry, (name, wrap, loss_of)
            assert_same_run(*runs)
        report.undo()
        assert_same_run(run := train(ours), train(theirs))
        assert type(run.output.logits) is torch.Tensor


def test_any_loss_is_the_same_wherever_the_head_is_sharded(tmp_path):
    spawn(2, tmp_path, check_losses)


def check_blocks(_, __, device, *wrappers):
    for wrapper in wrappers:
        with compiling_on(device), compiling_at_most(2, device):  # a layer and the last norm
            assert_accurate_runs(device, wrapper)


def assert_accurate_runs(device, wrapper):
    """DDP keeps fp32 weights under autocast, and FSDP2 gathers them in bf16."""
    is_ddp, policy = wrapper == "ddp", MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    exactly = DistributedDataParallel if is_ddp else fsdp
    wrap = exactly if is_ddp else functools.partial(fsdp, mp_policy=policy)
    torch.manual_seed(0)
    exact = train(exactly(random_model("llama").to(device)))
    for is_first in (True, False):
        *models, report = wrapped_pair(
            "llama", wrap, lambda model: accelerate(model, device), is_first, device, layers=2
        )
        ours, plain = (train(model, autocasts=is_ddp) for model in models)
        assert distance(ours.losses, exact.losses) < 2**-8
        assert_as_accurate(ours.change, plain.change, exact.change)
        assert_fused(report)


def test_blocks_are_fused_in_either_order(tmp_path):
    spawn(2, tmp_path, check_blocks, "cpu", "ddp", "fsdp2")


@pytest.mark.gpu
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_blocks_are_fused_on_a_gpu(wrapper, tmp_path):
    spawn(1, tmp_path, check_blocks, "cuda", wrapper, backend="nccl")


def check_fp8(_, __, device, *wrappers):
    """Two steps show that each one quantizes the weights that were gathered for it."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for wrapper in wrappers:
        is_ddp = wrapper == "ddp"
        exactly = DistributedDataParallel if is_ddp else fsdp
        wrap = exactly if is_ddp else functools.partial(fsdp, mp_policy=policy)
        torch.manual_seed(0)
        model = wide_model("llama").to(device)
        recipe, exact = (train(exactly(each)) for each in (oracle_of(model), copy.deepcopy(model)))
        with compiling_on(device):
            report = accelerate_in_fp8(model, device)
            ours = train(wrap(model), autocasts=is_ddp)
        assert_errs_as_the_recipe(ours.change, recipe.change, exact.change)
        assert "In fp8: 21 matmuls" in str(report), report


def test_sharded_blocks_train_in_fp8(tmp_path):
    spawn(2, tmp_path, check_fp8, "cpu", "ddp", "fsdp2")


@pytest.mark.gpu
def test_sharded_blocks_train_in_fp8_on_a_gpu(tmp_path):
    spawn(1, tmp_path, check_fp8, "cuda", "ddp", "fsdp2", backend="nccl")


def check_checkpointing_and_tensor_parallelism(*_):
    def checkpointed(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return fsdp(model, unit=["model.norm", "lm_head"])

    compile_blocks = functools.partial(accelerate, device="cpu")
    with compiling_on("cpu"):
        ours, theirs, report = wrapped_pair("qwen3", checkpointed, compile_blocks, is_first=False)
        runs = train(ours), train(theirs)
        assert_compiled(report)
        assert_same_run(*runs)
        for is_first in (True, False):
            ours, theirs, report = wrapped_pair("qwen3", tensor_parallel, compile_blocks, is_first)
            assert_same_run(train(ours, seed=0), train(theirs, seed=0))
            assert "ordinary tensors" in report.left["lm_head"]
            assert "has a hook" in report.left["model.layers.0"]


def test_checkpointed_and_tensor_parallel_blocks_give_the_same_run(tmp_path):
    spawn(2, tmp_path, check_checkpointing_and_tensor_parallelism)
