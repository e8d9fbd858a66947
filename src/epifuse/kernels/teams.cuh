// An epilogue that reduces along rows of tensors in global memory. Runs on sm_80 and later.
#pragma once
#include "place.cuh"
#include "reducers.cuh"
#include "sync.cuh"

template <int BatchAxes> struct Extents {
  i64 jobs, sizes[BatchAxes + 1];
};

// `Threads` threads that share a job, which is one index along the `Outer` axes. A team with no job
// repeats the last, and stores nothing. A thread loads a `Batch` of elements before it uses any,
// even if a result shares their memory.
template <int BatchAxes, u32 Outer, int Threads, int Batch> struct Team {
  Place<BatchAxes> place{};
  int member = threadIdx.x % Threads;
  bool live;

  DEV Team(const Extents<BatchAxes>& extents) {
    const i64 job = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / Threads;
    live = job < extents.jobs;
    place.template move_to<Outer, u64>(min(job, extents.jobs - 1), extents.sizes);
  }

  // `compute(place, col)` returns what `store(place, col, results)` takes.
  template <class Compute, class Store>
  DEV void map(u32 width, Compute compute, Store store) const {
    for (u32 first = member; first < width; first += Batch * Threads) {
      decltype(compute(place, 0)) results[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        results[i] = compute(place, min(first + i * Threads, width - 1));
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (live && first + i * Threads < width) store(place, first + i * Threads, results[i]);
    }
  }

  // `Lanes` neighbouring threads take each group of columns.
  template <class Reducer, int Lanes, class T, class Compute>
  DEV void reduce_columns(int groups, int group_cols, T* results, const Strides<BatchAxes>& strides,
                          Compute compute) const {
    for (int first = 0; first < groups; first += Threads / Lanes) {
      const int group = first + member / Lanes;
      const u32 start = min(group, groups - 1) * group_cols;
      const Reducer state =
          reduce<Reducer, Lanes>(group_cols, [&](u32 i) { return compute(place, start + i); });
      if (live && group < groups && member % Lanes == 0)
#pragma unroll
        for (int rank = 0; rank < Reducer::KEEP; ++rank)
          results[strides.at(place.batch, place.row, group * Reducer::KEEP + rank)] =
              state.result(rank);
    }
    __syncthreads();
  }

  template <class Reducer, int Lanes, class Value>
  DEV Reducer reduce(u32 count, Value value) const {
    Reducer state;
    for (u32 first = member % Lanes; first < count; first += Batch * Lanes) {
      Array<typename Reducer::Value, Batch> values;
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        values[i] = value(min(first + i * Lanes, count - 1));
        if (first + i * Lanes >= count) values[i] = Reducer::padding();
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
