// Shared memory, and how threads, clusters and successive kernels wait for each other.
#pragma once
#include "common/base.cuh"

constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP_THREADS = WARPGROUP_WARPS * WARP_THREADS;

extern __shared__ __align__(1024) u8 shared_memory[];

// The planner lays shared memory out, so everything in it is known by its byte offset.
template <class T> DEV T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}
DEV u32 shared_address(u32 offset) { return __cvta_generic_to_shared(shared_memory) + offset; }

// `volatile`, so that it is never computed ahead for a rank that does not exist, which faults.
DEV u32 address_in_cta(u32 rank, u32 address) {
  asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// True in one lane of a converged warp, the same lane every time.
DEV bool elect_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

struct Barrier {
  static constexpr int BYTES = 8;
  u32 address;

  static DEV Barrier at(u32 offset, u32 index) { return {shared_address(offset + BYTES * index)}; }

  DEV void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  DEV void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Once all that this thread has asked of `cp.async` is there.
  DEV void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  DEV void arrive_in_cta(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(rank, address))
                 : "memory");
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
  // Returns once the phase of this parity is over. On a new barrier, parity 1 passes at once.
  DEV void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra RETRY;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Writes to another CTA's shared memory, and counts the bytes on that CTA's `arrived`.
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

// The same, to addresses from `address_in_cta`.
DEV void send_to_cta(u32 target, float4 values, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4},"
      " [%5];" ::"r"(target),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

// Counters in global memory, which order what CTAs write for each other.
DEV u32 increment_acquiring(u32* counter) {
  u32 before;
  asm volatile("atom.acquire.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}
DEV void increment_releasing(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEV u32 load_acquiring(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// ptxas moves arithmetic past waits, fences and branches, but not past a signal to the profiler.
DEV void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

DEV void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEV void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's shared-memory accesses before TMA's and wgmma's.
DEV void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Hardware barrier 0 belongs to __syncthreads.
DEV void sync_warpgroup(int index) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + index), "n"(WARPGROUP_THREADS) : "memory");
}

DEV bool any_in_warpgroup(int index, bool own) {
  u32 any = own;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
      : "+r"(any)
      : "r"(1 + index), "n"(WARPGROUP_THREADS)
      : "memory");
  return __any_sync(ALL_LANES, any);  // which tells the compiler that the lanes agree
}

template <int Consumers> DEV void sync_consumers() {
  asm volatile("bar.sync %0, %1;" ::"n"(1 + Consumers), "n"(Consumers * WARPGROUP_THREADS)
               : "memory");
}

DEV void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// This kernel may start while the one before it still runs, and must not touch global memory until
// this returns. The compiler may move `__ldg` and `const __restrict__` loads above it: use neither.
DEV void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// It may once a thread of every CTA has called this, or has ended.
DEV void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

template <int Registers> DEV void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers> DEV void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
