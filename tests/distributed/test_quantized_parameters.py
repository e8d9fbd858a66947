"""Frozen `QTensor` parameters under DDP and `fully_shard`, on two ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same_quantized
from ranks import spawn
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn import Module, ModuleList, Parameter
from torch.nn.parallel import DistributedDataParallel

import epifuse as ef

WIDTH = 64


def permuted(*shape):
    q, perm = ef.quantize(torch.randn(shape), "int4", 16), torch.rand(*shape[:-2], WIDTH).argsort()
    return ef.QTensor.from_parts(q.codes, "int4", 16, scale=q.scale, perm=perm, dtype=q.dtype)


def quantized(rows, *recipe, **options):
    return ef.quantize(torch.randn(rows, WIDTH), *recipe, **options)


def weights():
    """Even and uneven shards, an empty one, and each kind of part."""
    return [
        quantized(8, "uint4", 16),
        quantized(7, "uint4", 16, scale_dtype=torch.float16),
        quantized(1, "nf4", 32),
        quantized(5, "e4m3"),
        quantized(32, "e4m3", (16, 16)),
        quantized(3, "nvfp4"),
        quantized(256, "nvfp4", swizzle=True),
        torch.cat([quantized(2, "nvfp4"), quantized(1, "nvfp4")]),
        torch.stack([quantized(4, "nvfp4") for _ in range(3)]),
        ef.quantize(torch.randn(32, WIDTH), "int4", 16, axis=-2),
        ef.sparsify(quantized(5, "int8", (1, -1)), prune=True),
        permuted(5, WIDTH),
        permuted(3, 4, WIDTH),
    ]


class Layer(Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.gain = Parameter(weight, False), Parameter(torch.rand(WIDTH))

    def forward(self, x):
        assert type(self.weight) is ef.QTensor
        return ef.matmul((x * self.gain).bfloat16(), self.weight.mT, out_dtype=torch.float32)


class Model(Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = ModuleList(map(Layer, weights()))
        self.register_buffer("table", quantized(3, "mxfp6").half())

    def forward(self, x):
        return sum(layer(x).square().sum() for layer in self.layers)


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        whole = actual[name].full_tensor() if hasattr(actual[name], "placements") else actual[name]
        if isinstance(tensor, ef.QTensor):
            assert_same_quantized(whole, tensor)
        else:
            assert torch.equal(whole, tensor)


def assert_trains_like(model, gains, reference):
    x = torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH)
    for _ in range(2):  # the second step refills the memory that the first has freed
        losses = model(x), reference(x)
        assert torch.equal(*losses)
        for loss in losses:
            loss.backward()
    for gain, layer in zip(gains, reference.layers, strict=True):
        whole = gain.grad.full_tensor() if hasattr(gain, "placements") else gain.grad
        assert torch.equal(whole, layer.gain.grad)


def replicates(rank):
    model, first = Model(seed=rank), Model(seed=0)
    wrapped = DistributedDataParallel(model)
    assert_same_state(model.state_dict(), first.state_dict())
    assert_trains_like(wrapped, [layer.gain for layer in model.layers], first)
    own = Model(seed=rank).layers[1].weight
    dist.broadcast(own, 0)
    assert_same_quantized(own, first.layers[1].weight)
    with pytest.raises(NotImplementedError, match="dequantize"):
        dist.all_reduce(own)


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def shards(rank, folder):
    for options in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}):
        model, reference = sharded(Model(seed=0), **options), Model(seed=0)
        assert_trains_like(model, [layer.gain for layer in model.layers], reference)
    shard = model.layers[0].weight.to_local()
    assert_same_quantized(shard, reference.layers[0].weight.chunk(2)[rank])
    assert_same_state(model.state_dict(), reference.state_dict())

    def loads_shards(other):
        other.load_state_dict(model.state_dict())

    def loads_checkpoint(other):
        dcp.save(model.state_dict(), checkpoint_id=folder / "checkpoint")
        dcp.load(other.state_dict(), checkpoint_id=folder / "checkpoint")

    def loads_whole_tensors(other):
        options = state_dicts.StateDictOptions(full_state_dict=True)
        whole = state_dicts.get_model_state_dict(model, options=options)
        assert_same_state(whole, reference.state_dict())
        state_dicts.set_model_state_dict(other, whole, options=options)

    for load in (loads_shards, loads_checkpoint, loads_whole_tensors):
        other = sharded(Model(seed=1).to("meta")).to_empty(device="cpu")
        load(other)
        assert_trains_like(other, [layer.gain for layer in other.layers], Model(seed=0))

    unsharded = Model(seed=1).state_dict()
    dcp.load(unsharded, checkpoint_id=folder / "checkpoint")
    assert_same_state(unsharded, reference.state_dict())


def casts_and_refuses():
    mesh, layer = init_device_mesh("cpu", (2,)), Layer(quantized(8, "uint4", 16))
    policy, cast = MixedPrecisionPolicy(torch.bfloat16), copy.deepcopy(layer).bfloat16()
    fully_shard(layer, mesh=mesh, mp_policy=policy).unshard()
    assert_same_quantized(layer.weight, cast.weight)
    with pytest.raises(NotImplementedError, match="multiples of 16"):
        fully_shard(Layer(quantized(48, "e4m3", (16, 16))), mesh=mesh)
    with pytest.raises(NotImplementedError, match="another axis than 0"):
        fully_shard(cast, mesh=mesh, shard_placement_fn=lambda weight: Shard(weight.dim() - 1))


def every_check(rank, size, folder):
    replicates(rank)
    shards(rank, folder)
    casts_and_refuses()


def test_ddp_and_fully_shard(tmp_path):
    spawn(2, tmp_path, every_check, tmp_path)
