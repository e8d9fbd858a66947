// The fence, commit and wait that surround Hopper's warpgroup MMA (sm_90a). The wgmma instruction
// itself depends on the tile and the types, so `codegen/gemm/wgmma.py` generates its wrapper.
#pragma once

#include "common/base.cuh"

// `wgmma_fence` orders earlier register accesses before the wgmma instructions that follow.
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` committed groups of wgmma instructions are still running.
template <int Pending> DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
