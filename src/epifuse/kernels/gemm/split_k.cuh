// How the slices of a tile's sum over K come together, in fp32 and in a fixed order, before the
// epilogue. A thread's registers go to the same thread of another CTA, so their layout is no
// matter.
//
// `join` is true in the one consumer that ends up with the whole sum. `finishes` is true if that is
// known before the main loop, when the epilogue's arguments should be requested.
#pragma once
#include "gemm/pipeline.cuh"

template <class Sums> struct Quads {
  static constexpr int COUNT = sizeof(Sums) / sizeof(float4);

  static DEV float* at(Sums& sums, int index) {
    return reinterpret_cast<float*>(&sums) + 4 * index;
  }
  static DEV float4 get(Sums& sums, int index) {
    const float* own = at(sums, index);
    return {own[0], own[1], own[2], own[3]};
  }
  static DEV void set(Sums& sums, int index, float4 other) {
    float* own = at(sums, index);
    own[0] = other.x, own[1] = other.y, own[2] = other.z, own[3] = other.w;
  }
  static DEV void add(Sums& sums, int index, float4 other) {
    float* own = at(sums, index);
    own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
  }
};

struct NoSplitK {
  static constexpr bool DECIDES_LATE = false;

  static DEV void init() {}
  DEV void on_loaded() {}
  template <class... Context> DEV bool finishes(const Context&...) const { return true; }
  template <class... Context> DEV bool join(const Context&...) { return true; }
};

// Through a cluster's shared memory. Each consumer's rows have an owner among the slices, and the
// other slices write their sums over its stages.
template <class Tile, u32 BarrierOffset> struct ClusterSplitK {
  using Team = typename Tile::Team;
  using Thread = typename Tile::Thread;
  static constexpr bool DECIDES_LATE = false;
  u32 parity = 0;

  static DEV Barrier stages_back() { return Barrier::at(BarrierOffset, 0); }
  // A warp is always an owner or always a sender, so one barrier serves either.
  static DEV Barrier invited(int warp) { return Barrier::at(BarrierOffset, 1 + warp); }
  static DEV Barrier arrived(int warp) { return invited(warp); }

  static DEV void init() {
    stages_back().init(Team::SIZE * Tile::CONSUMER_WARPS);
    for (int warp = 0; warp < Tile::CONSUMER_WARPS; ++warp) invited(warp).init(1);
  }

  DEV void on_loaded() {
    if (Team::slices() > 1) stages_back().wait(parity);
    parity ^= 1;
  }

  static DEV u32 owner(Thread thread) { return thread.consumer() % Team::slices(); }
  static DEV u32 rank_in(u32 slice) { return slice * Team::SIZE + Team::rank(); }
  DEV bool finishes(const typename Tile::Work&, Thread thread) const {
    return owner(thread) == Team::slice();
  }

  template <class Sums> DEV bool join(Sums& sums, const typename Tile::Work& work, Thread thread) {
    using Parts = Quads<Sums>;
    constexpr u32 WARP_BYTES = WARP_THREADS * sizeof(Sums), QUAD_BYTES = WARP_THREADS * 16;
    const u32 senders = Team::slices() - 1;
    if (!senders) return true;
    const auto place = [&](u32 sender) {
      const u32 block = thread.consumer() / Team::slices() * senders + sender;
      return (block * WARPGROUP_WARPS + thread.warp_in_group()) * WARP_BYTES + thread.lane * 16;
    };

    sync_consumers<Tile::CONSUMERS>();  // none reads the stages any more
    const bool owns = finishes(work, thread);
    if (owns) {
      if (elect_lane()) arrived(thread.warp).arrive_expecting(senders * WARP_BYTES);
      if (thread.lane <= senders && thread.lane != Team::slice())
        invited(thread.warp).arrive_in_cta(rank_in(thread.lane));
      arrived(thread.warp).wait(parity);
#pragma unroll 1
      for (u32 sender = 0; sender < senders; ++sender)
#pragma unroll
        for (int i = 0; i < Parts::COUNT; ++i)
          Parts::add(sums, i, shared_at<float4>(place(sender) + i * QUAD_BYTES));
      fence_for_tma();
    } else {
      const u32 rank = rank_in(owner(thread));
      const u32 own = place(Team::slice() - (Team::slice() > owner(thread)));
      const u32 target = address_in_cta(rank, shared_address(own));
      const u32 barrier = address_in_cta(rank, arrived(thread.warp).address);
      invited(thread.warp).wait(parity);
#pragma unroll
      for (int i = 0; i < Parts::COUNT; ++i)
        send_to_cta(target + i * QUAD_BYTES, Parts::get(sums, i), barrier);
    }
    __syncwarp();
    if (thread.lane < Team::SIZE)
      stages_back().arrive_in_cta(Team::first_in_cluster() + thread.lane);
    parity ^= 1;
    return owns;
  }
};

// Through global memory. Slices meet in pairs, then pairs of pairs. The first to reach a meeting
// leaves its sums there and moves on, and the second adds them. So nothing waits for a CTA that has
// not started, and since x + y is y + x, the bits do not depend on who comes first.
template <class Tile> struct StreamK {
  using Team = typename Tile::Team;
  using Thread = typename Tile::Thread;
  static constexpr bool DECIDES_LATE = true;
  static constexpr u32 READY = 3;  // both have come, and the first has written
  const u32 slices;
  float4* const partials;
  u32* const counters;  // one for each meeting, zero before and after

  static DEV void init() {}
  DEV void on_loaded() {}
  DEV bool finishes(const typename Tile::Work& work, Thread) const { return work.tail_index < 0; }

  template <class Sums> DEV bool join(Sums& sums, const typename Tile::Work& work, Thread thread) {
    using Parts = Quads<Sums>;
    if (work.tail_index < 0) return true;
#pragma unroll 1
    for (u32 span = 1; span < slices; span *= 2) {
      const u32 upper = (work.slice & -span) | span;  // the first slice of the later party
      if (upper >= slices) continue;
      const u32 cta = (work.tail_index * (slices - 1) + upper - 1) * Team::SIZE + Team::rank();
      const u32 meeting = cta * Tile::CONSUMERS_PER_TILE + (Tile::PINGPONG ? 0 : thread.consumer());
      float4* const left =
          partials + meeting * Parts::COUNT * WARPGROUP_THREADS + thread.in_group();

      const bool leads = thread.in_group() == 0;
      if (any_in_warpgroup(thread.consumer(), leads && comes_first(counters + meeting))) {
#pragma unroll
        for (int i = 0; i < Parts::COUNT; ++i)
          __stcg(left + i * WARPGROUP_THREADS, Parts::get(sums, i));
        sync_warpgroup(thread.consumer());
        if (leads) increment_releasing(counters + meeting);
        return false;
      }
#pragma unroll
      for (int i = 0; i < Parts::COUNT; ++i)
        Parts::add(sums, i, __ldcg(left + i * WARPGROUP_THREADS));
    }
    return true;
  }

  // If not, it returns once the first one's sums can be read.
  static DEV bool comes_first(u32* counter) {
    u32 count = increment_acquiring(counter) + 1;
    if (count == 1) return true;
    while (count != READY) count = load_acquiring(counter);
    *counter = 0;
    return false;
  }
};
