// The mbarrier, the asynchronous stores to another CTA that complete on an mbarrier, and the fences
// that go with them (sm_90).
#pragma once

#include "common/sync.cuh"
#include "ptx/cluster.cuh"

// An mbarrier in shared memory. A phase completes when the expected number of threads have arrived
// and all the transaction bytes announced by `arrive_expecting` have been written.
struct Barrier {
  static constexpr int BYTES = 8;
  u32 address;

  // The barrier at `index` in an array of barriers that starts at byte `offset`.
  static DEV Barrier at(u32 offset, u32 index) { return {shared_address(offset + BYTES * index)}; }

  DEV void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  DEV void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Arrives once all of this thread's earlier `cp.async` copies have completed.
  DEV void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Arrives on the barrier at the same address in the cluster's CTA of that `rank`.
  DEV void arrive_in_cta(u32 rank) const { arrive_in_cluster(address_in_cta(rank, address)); }
  // Arrives on a barrier of this CTA, or on one at an `address` that `address_in_cta` has given.
  static DEV void arrive_in_cluster(u32 address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }
  DEV void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  DEV void arrive_in_cta_expecting(u32 rank, u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     address_in_cta(rank, address)),
                 "r"(bytes)
                 : "memory");
  }
  // Waits until the phase with this `parity` has completed. On a new barrier, parity 1 passes at
  // once.
  DEV void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra RETRY;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Makes this thread's `Barrier::init` calls visible to the cluster. A `sync_cluster` must follow.
DEV void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Writes `words` to `offset` in the shared memory of the cluster's CTA of that `rank`, and counts
// the bytes on that CTA's copy of the barrier `arrived`.
template <int Count>
DEV void send_to_cta(u32 rank, u32 offset, const Array<u32, Count>& words, Barrier arrived) {
  const u32 target = address_in_cta(rank, shared_address(offset));
  const u32 barrier = address_in_cta(rank, arrived.address);
#pragma unroll
  for (int i = 0; i < Count; ++i)
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            target + 4 * i),
        "r"(words[i]), "r"(barrier)
        : "memory");
}

// Writes four floats to another CTA. `target` and `barrier` are addresses from `address_in_cta`.
DEV void send_to_cta(u32 target, float4 values, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4},"
      " [%5];" ::"r"(target),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

// The async proxy fence. It orders this thread's shared-memory accesses before those of TMA and
// wgmma.
DEV void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
