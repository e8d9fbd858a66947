// Thread block clusters: addressing another CTA's shared memory, and the cluster barrier (sm_90).
#pragma once

#include "common/base.cuh"

// Maps a shared-memory address to the same location in the cluster's CTA of that `rank`. The `asm`
// is volatile so that it is never hoisted and run for a rank that does not exist, which faults.
DEV u32 address_in_cta(u32 rank, u32 address) {
  asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Synchronizes all the threads of the cluster. The arrival is relaxed, so it publishes no writes.
DEV void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}
