// The standalone kernel for reductions along rows, such as softmax or a norm, in which a group of
// threads takes each row. `codegen/standalone/row_reduce.py` generates its body. Runs on sm_80 and
// later.
#pragma once

#include "common/reducers.cuh"
#include "common/sync.cuh"
#include "standalone/indexing.cuh"

// The run-time sizes: the number of jobs, and the size of each batch axis and of the rows.
template <int BatchAxes> struct RowReduceExtents {
  i64 jobs, sizes[BatchAxes + 1];
};

// The `Threads` threads that share a job, which is one index along the `Outer` axes. Threads that
// have no job repeat another one, and store nothing. A thread loads a `Batch` of vectors before it
// uses any, even if a result shares their memory.
template <int BatchAxes, u32 Outer, int Threads, int Batch> struct RowReduceThreads {
  Coord<BatchAxes> place{};
  int member = threadIdx.x % Threads;
  bool live;

  DEV RowReduceThreads(const RowReduceExtents<BatchAxes>& extents) {
    const i64 job = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / Threads;
    live = job < extents.jobs;
    // Jobs run backwards, because what the previous kernel wrote last is still in L2.
    place.template move_to<Outer, u64>(max(extents.jobs - 1 - job, 0ll), extents.sizes);
  }

  // Runs pointwise work over a row of `width` columns. For the vector that starts at column
  // `first`, `load(first)` returns the values that `use(first, loaded)` takes.
  template <int VectorWidth, class Load, class Use>
  DEV void map(u32 width, Load load, Use use) const {
    constexpr u32 PITCH = Threads * VectorWidth;
    if (!live) return;
#pragma unroll 1
    for (u32 first = member * VectorWidth; first < width; first += Batch * PITCH) {
      decltype(load(0)) loaded[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        loaded[i] = load(min(first + i * PITCH, (width - 1) / VectorWidth * VectorWidth));
      keep_order();  // or ptxas would hold loads back, to save registers
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (first + i * PITCH < width) use(first + i * PITCH, loaded[i]);
    }
  }

  // Reduces each of a row's `groups` of `group_cols` columns into `results`. `Lanes` adjacent
  // threads take each group, which is a whole number of vectors. Here `use` returns the terms to
  // reduce.
  template <class Reducer, int Lanes, int VectorWidth, class T, class Load, class Use>
  DEV void reduce_columns(int groups, int group_cols, T* results, const Strides<BatchAxes>& strides,
                          Load load, Use use) const {
    for (int first = 0; first < groups; first += Threads / Lanes) {
      const int group = first + member / Lanes;
      const u32 start = min(group, groups - 1) * group_cols;
      const Reducer state =
          reduce<Reducer, Lanes, VectorWidth>(start, start + group_cols, load, use);
      if (live && group < groups && member % Lanes == 0)
#pragma unroll
        for (int rank = 0; rank < Reducer::KEEP; ++rank)
          results[strides.at(place.batch, place.row, group * Reducer::KEEP + rank)] =
              state.result(rank);
    }
    __syncthreads();
  }

  // Reduces the columns from `start` to `end`. All `Lanes` threads get the result.
  template <class Reducer, int Lanes, int VectorWidth, class Load, class Use>
  DEV Reducer reduce(u32 start, u32 end, Load load, Use use) const {
    constexpr u32 PITCH = Lanes * VectorWidth;
    Reducer state;
    for (u32 first = start + member % Lanes * VectorWidth; first < end; first += Batch * PITCH) {
      Array<typename Reducer::Value, Batch * VectorWidth> values;
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const u32 col = min(first + i * PITCH, end - VectorWidth);
        const auto terms = use(col, load(col));
#pragma unroll
        for (int j = 0; j < VectorWidth; ++j)
          values[i * VectorWidth + j] = first + i * PITCH < end ? terms[j] : Reducer::padding();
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
