// An epilogue that reduces along rows of tensors in global memory. Runs on sm_80 and later.
#pragma once
#include "standalone/indexing.cuh"
#include "common/reducers.cuh"
#include "common/sync.cuh"

template <int BatchAxes> struct Extents {
  i64 jobs, sizes[BatchAxes + 1];
};

// `Threads` threads that share a job, which is one index along the `Outer` axes. A team with no job
// repeats the last, and stores nothing. A thread loads a `Batch` of runs before it uses any,
// even if a result shares their memory.
template <int BatchAxes, u32 Outer, int Threads, int Batch> struct Team {
  Place<BatchAxes> place{};
  int member = threadIdx.x % Threads;
  bool live;

  DEV Team(const Extents<BatchAxes>& extents) {
    const i64 job = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / Threads;
    live = job < extents.jobs;
    // Backwards, since what the kernel before wrote last is still in L2.
    place.template move_to<Outer, u64>(max(extents.jobs - 1 - job, 0ll), extents.sizes);
  }

  // `load(first)` returns what `use(first, loaded)` takes, for the run that starts at that column.
  template <int Run, class Load, class Use> DEV void map(u32 width, Load load, Use use) const {
    constexpr u32 PITCH = Threads * Run;
    if (!live) return;
#pragma unroll 1
    for (u32 first = member * Run; first < width; first += Batch * PITCH) {
      decltype(load(0)) loaded[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        loaded[i] = load(min(first + i * PITCH, (width - 1) / Run * Run));
      keep_order();  // or ptxas would hold loads back, to save registers
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (first + i * PITCH < width) use(first + i * PITCH, loaded[i]);
    }
  }

  // `Lanes` neighbouring threads take each group of columns, which is a whole number of runs.
  template <class Reducer, int Lanes, int Run, class T, class Load, class Use>
  DEV void reduce_columns(int groups, int group_cols, T* results, const Strides<BatchAxes>& strides,
                          Load load, Use use) const {
    for (int first = 0; first < groups; first += Threads / Lanes) {
      const int group = first + member / Lanes;
      const u32 start = min(group, groups - 1) * group_cols;
      const Reducer state = reduce<Reducer, Lanes, Run>(start, start + group_cols, load, use);
      if (live && group < groups && member % Lanes == 0)
#pragma unroll
        for (int rank = 0; rank < Reducer::KEEP; ++rank)
          results[strides.at(place.batch, place.row, group * Reducer::KEEP + rank)] =
              state.result(rank);
    }
    __syncthreads();
  }

  template <class Reducer, int Lanes, int Run, class Load, class Use>
  DEV Reducer reduce(u32 start, u32 end, Load load, Use use) const {
    constexpr u32 PITCH = Lanes * Run;
    Reducer state;
    for (u32 first = start + member % Lanes * Run; first < end; first += Batch * PITCH) {
      Array<typename Reducer::Value, Batch * Run> values;
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const u32 col = min(first + i * PITCH, end - Run);
        const auto terms = use(col, load(col));
#pragma unroll
        for (int j = 0; j < Run; ++j)
          values[i * Run + j] = first + i * PITCH < end ? terms[j] : Reducer::padding();
      }
      state.add(values);
    }
    merge_lanes<(Lanes < WARP_THREADS ? Lanes : WARP_THREADS), 1>(state);
#pragma unroll 1
    for (int distance = WARP_THREADS; distance < Lanes; distance *= 2) {
      shared_at<Reducer>(threadIdx.x * sizeof(Reducer)) = state;
      __syncthreads();
      state.merge(shared_at<Reducer>((threadIdx.x ^ distance) * sizeof(Reducer)));
      __syncthreads();
    }
    return state;
  }
};
