// Elementwise work and reductions over rows, of tensors in global memory. Runs on sm_80 and later.
#pragma once
#include "standalone/indexing.cuh"
#include "common/reducers.cuh"
#include "common/sync.cuh"

template <int BatchAxes> struct ColReduceExtents {
  i64 col_chunks, strips, sizes[BatchAxes + 1];
};

template <class Reducer, int Count>
DEV void merge_each(Array<Reducer, Count>& states, const Array<Reducer, Count>& others) {
#pragma unroll
  for (int i = 0; i < Count; ++i) states[i].merge(others[i]);
}

// Whether `members` CTAs have now arrived, which puts the counter back to zero. The last one sees
// what all the others wrote.
DEV bool arrives_last(u32* counter, u32 members) {
  __syncthreads();
  u32 before = members;
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(members - 1)
                 : "memory");
  return __syncthreads_or(before == members - 1);
}

// A CTA as `Down` rows of `Lanes` threads. Threads of one lane hold states of the same columns.
template <int Lanes, int Down> struct Lattice {
  static DEV u32 lane() { return threadIdx.x % Lanes; }
  static DEV u32 down() { return threadIdx.x / Lanes; }

  // The first row of threads gets the result.
  template <class States> static DEV void merge_down(States& states) {
    constexpr int IN_WARP = Lanes < WARP_THREADS ? WARP_THREADS / Lanes : 1;
    merge_lanes<IN_WARP, Lanes>(states);
    if constexpr (Down > IN_WARP) {
      const auto slot = [](u32 layer) -> States& {
        return shared_at<States>((layer * Lanes + lane()) * sizeof(States));
      };
      if (down() % IN_WARP == 0) slot(down() / IN_WARP) = states;
      __syncthreads();
      if (down() == 0)
#pragma unroll(sizeof(States) <= 32 ? 8 : 1)
        for (int layer = 1; layer < Down / IN_WARP; ++layer) states.merge(slot(layer));
      __syncthreads();
    }
  }

  // Each of a group's CTAs leaves its states in `parts`. The last merges them all, in an order that
  // does not depend on who it is. True for the threads that then hold the result.
  template <class States>
  static DEV bool meet(States& states, u32 member, u32 members, States* parts, u32* counter) {
    merge_down(states);
    if (members > 1) {
      if (down() == 0) parts[member * Lanes + lane()] = states;
      if (!arrives_last(counter, members)) return false;
      constexpr int BATCH = sizeof(States) <= 16 ? 8 : sizeof(States) <= 64 ? 2 : 1;
      states = States();
#pragma unroll 1
      for (u32 first = down(); first < members; first += BATCH * Down) {
        States others[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          others[i] = parts[min(first + i * Down, members - 1) * Lanes + lane()];
        keep_order();
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (first + i * Down < members) states.merge(others[i]);
      }
      merge_down(states);
    }
    return down() == 0;
  }
};

// A CTA's share: one index along the `Outer` axes, a slab of columns, and a strip of rows. A thread
// has a `Run` of the columns. It loads a `Batch` of rows before it uses any, even if a result
// shares their memory. The strips take batches in turn, so that they move through memory together.
template <int BatchAxes, u32 Outer, int Run, int Lanes, int Down, int Batch> struct Strip {
  using Place = ::Place<BatchAxes>;
  using Threads = Lattice<Lanes, Down>;
  const ColReduceExtents<BatchAxes>& extents;
  const u32 col_chunks = extents.col_chunks, strips = extents.strips;
  const u32 col_chunk = blockIdx.x % col_chunks, strip = blockIdx.x / col_chunks % strips;
  const int col = (col_chunk * Lanes + Threads::lane()) * Run;
  Place place{};

  DEV Strip(const ColReduceExtents<BatchAxes>& extents) : extents(extents) {
    place.template move_to<Outer>(blockIdx.x / col_chunks / strips, extents.sizes);
  }

  // Along the `Axes`. `load(place)` returns what `use(place, loaded)` takes.
  template <u32 Axes, class Index, class Load, class Use> DEV void walk(Load load, Use use) const {
    const Index depth = Place::template count<Axes>(extents.sizes);
    constexpr int BATCH = Axes ? Batch : 1;
#pragma unroll 1
    for (Index first = Index(strip) * BATCH * Down + Threads::down(); first < depth;
         first += Index(strips) * BATCH * Down) {
      Place places[BATCH];
      decltype(load(place)) loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        places[i] = place;
        places[i].template move_to<Axes>(min(first + i * Down, depth - 1), extents.sizes);
        loaded[i] = load(places[i]);
      }
      keep_order();  // or ptxas would hold loads back, to save registers
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * Down < depth) use(places[i], loaded[i]);
    }
  }

  // Of the strips, the `Joined` ones among the outer axes, and the slabs too if it goes `Across`.
  // The kernel's meetings take the `counters` in turn.
  template <u32 Joined, bool Across, int Meetings, class States>
  DEV bool meet(States& states, void* parts, u32* counters) {
    u32 member = place.template position<Joined>(extents.sizes) * strips + strip;
    u32 members = Place::template count<Joined>(extents.sizes) * strips;
    u64 group = place.template position<Outer & ~Joined>(extents.sizes);
    if constexpr (Across) {
      member = member * col_chunks + col_chunk;
      members *= col_chunks;
    } else {
      group = group * col_chunks + col_chunk;
    }
    constexpr int LANES = Across ? 1 : Lanes;
    return Lattice<LANES, Lanes * Down / LANES>::meet(
        states, member, members, static_cast<States*>(parts) + group * members * LANES,
        counters + group * Meetings);
  }
};
