"""The call cache returns an entry only for the layouts and settings that it was stored with."""

import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import epifuse as ef
from epifuse.dispatch.run import call_cache
from epifuse.dispatch.run.guard import Guard, layouts_key


def matrix(dtype=torch.bfloat16, device="cpu"):
    return torch.ones(64, 64, dtype=dtype, device=device)


def without_memory():
    tensor = matrix()
    tensor.untyped_storage().resize_(0)
    return tensor


def quantized(format="int8", block=32):
    return ef.quantize(matrix(), format, block)


def twice(tensor):
    return [tensor, tensor]


# Each function makes the tensors of a call, and no two of them may share an entry.
CALLS = {
    "plain": lambda: [matrix(), matrix()],
    "longer": lambda: [matrix(), matrix(), matrix()],
    "one tensor twice": lambda: twice(matrix()),
    "absent": lambda: [matrix(), None],
    "shape": lambda: [matrix(), matrix()[:32]],
    "rank": lambda: [matrix(), matrix()[None]],
    "strides": lambda: [matrix(), matrix().T],
    "dtype": lambda: [matrix(), matrix(torch.float16)],
    "device": lambda: [matrix(), matrix(device="meta")],
    "misaligned": lambda: [matrix(), torch.ones(4097).bfloat16()[1:].view(64, 64)],
    "half aligned": lambda: [matrix(), torch.ones(4100).bfloat16()[4:].view(64, 64)],
    "freed": lambda: [matrix(), without_memory()],
    "requires grad": lambda: [matrix(), matrix().requires_grad_()],
    "negated": lambda: [matrix(), torch._neg_view(matrix())],
    "lazily zero": lambda: [matrix(), torch._efficientzerotensor(65, 64, dtype=torch.bfloat16)[1:]],
    "quantized": lambda: [matrix(), quantized()],
    "quantized twice": lambda: twice(quantized()),
    "two quantized": lambda: [quantized(), quantized()],
    "block": lambda: [matrix(), quantized(block=16)],
    "format": lambda: [matrix(), quantized("int4")],
    "transposed codes": lambda: [matrix(), quantized().T],
    "blocked": lambda: [matrix(), ef.block_k(matrix())],
    "transposed blocks": lambda: [matrix(), ef.block_k(matrix()).T],
}


@pytest.fixture(autouse=True)
def _empty_cache():
    call_cache.forget_all()


def test_a_guard_and_a_key_agree():
    first, second = ({name: make() for name, make in CALLS.items()} for _ in range(2))
    for one, other in itertools.product(CALLS, repeat=2):
        is_same = one == other
        assert (layouts_key(first[one]) == layouts_key(second[other])) == is_same, (one, other)
        assert Guard(first[one]).holds(second[other]) == is_same, (one, other)


def test_one_work_has_an_entry_for_each_layout():
    for name, make in CALLS.items():
        assert call_cache.find("work", make()) is None
        call_cache.store("work", make(), name)
    for name, make in CALLS.items():
        assert call_cache.find("work", make()) == name
        assert call_cache.find("other work", make()) is None


def test_an_entry_serves_inference_mode_and_parameters_too():
    call_cache.store("work", [matrix()], "entry")
    with torch.inference_mode():
        assert call_cache.find("work", [matrix()]) == "entry"
    assert call_cache.find("work", [torch.nn.Parameter(matrix(), requires_grad=False)]) == "entry"
    assert call_cache.find("work", [matrix()]) == "entry"


def test_only_the_constant_scalars_select_an_entry():
    constants = 0.0, -0.0, 1.0, 1, float("nan")
    for index, constant in enumerate(constants):
        assert call_cache.find("work", [matrix()], [5.0, constant]) is None
        call_cache.store("work", [matrix()], index, [5.0, constant], constant_slots=[1])
    for index, constant in enumerate(constants):
        assert call_cache.find("work", [matrix()], [6.0, constant]) == index


def test_a_subclass_is_refused_though_a_plain_tensor_is_cached():
    class Subclass(torch.Tensor):
        pass

    call_cache.store("work", [matrix()], "entry")
    with pytest.raises(TypeError, match="Subclass is not a plain tensor"):
        call_cache.find("work", [matrix().as_subclass(Subclass)])


def test_an_entry_keeps_no_tensor():
    tensors = [matrix(), quantized()]
    storages = [StorageWeakRef(part.untyped_storage()) for part in (tensors[0], tensors[1].codes)]
    call_cache.store("work", tensors, "entry")
    del tensors
    assert all(storage.expired() for storage in storages)


def test_chains_that_end_alike_do_not_share_launches(cpu):
    (a, b), last = cpu.operands(n=64), ef.Stage(cpu.grid(64, 16))
    for epilogue in (torch.relu, torch.neg) * 2:
        expected = ef.matmul(ef.matmul(a, b, epilogue), last.b)
        assert torch.equal(ef.chain(a, ef.Stage(b, epilogue), last), expected)


def test_one_call_with_and_without_gradients(cpu):
    a, b = cpu.operands()
    a.requires_grad_()
    for is_enabled in (True, False) * 2:
        with torch.set_grad_enabled(is_enabled):
            assert ef.matmul(a, b).requires_grad == is_enabled
            assert ef.chain(a, ef.Stage(b), ef.Stage(b.T)).requires_grad == is_enabled
