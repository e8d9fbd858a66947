"""Plan the fused all-reduce kernels of several ranks for a single GPU."""

from helpers import Target

import epifuse as ef
from epifuse.api.recorders import recorded
from epifuse.arch import HOPPER, Gpu
from epifuse.distributed.fused import FusedCall
from epifuse.plan.fusion.allreduce import SEATS_PER_SM

META, H100 = Target("hopper", "meta"), Gpu.of(HOPPER.capability)

SEATS = H100.sm_count * SEATS_PER_SM


def fused_all_reduce_call(call, peers, two_shot, **choice):
    recording = recorded(*call, config=ef.Config(route="reference"))
    return FusedCall(
        recording.call.program, recording.tensors, ef.Config(**choice), peers, two_shot, 60
    )
