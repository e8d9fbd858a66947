// An epilogue over tensors in global memory. Runs on sm_80 and later.
#pragma once
#include "reducers.cuh"
#include "sync.cuh"
#include "view.cuh"

constexpr int SWEEP_BATCH = 4;  // loaded before any is used, even if a result shares their memory

template <int BatchAxes> struct Place {
  Array<i64, BatchAxes> batch;
  i64 row;

  DEV i64& operator[](int axis) { return axis < BatchAxes ? batch[axis] : row; }

  // Sets the axes in `Mask` from their row-major position.
  template <u32 Mask> DEV void move_to(u64 position, const i64 (&sizes)[BatchAxes + 1]) {
#pragma unroll
    for (int axis = BatchAxes; axis >= 0; --axis) {
      if (!(Mask >> axis & 1)) continue;
      const bool outermost = Mask % (1u << axis) == 0;
      (*this)[axis] = outermost ? position : position % sizes[axis];
      if (!outermost) position /= sizes[axis];
    }
  }
};

// The partial sums of a product that was split along K. They are added in order.
struct Slices {
  i64 count, stride;
  static constexpr int FEW = 8;

  // A few need no loop, so the loads of several elements overlap.
  template <int AtOnce> DEV float sum(const float* term) const {
    float total = 0;
    int left = count;
    do {
      float terms[AtOnce];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i, term += stride) terms[i] = i < left ? *term : 0;
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) total += terms[i];
    } while (AtOnce > FEW && (left -= AtOnce) > 0);
    return total;
  }
};

template <int BatchAxes> struct Extents {
  i64 jobs, slabs, sizes[BatchAxes + 1];
};

// `Threads` threads that share a job: one index along the `Outer` axes, and either `SlabCols`
// columns or, with 0, all of them. A team with no job repeats the last, and stores nothing.
template <int BatchAxes, u32 Outer, int Threads, int SlabCols> struct Team {
  using Place = ::Place<BatchAxes>;
  const Extents<BatchAxes>& extents;
  Place place{};
  int member = threadIdx.x % Threads, first_col = 0;
  bool live;

  DEV Team(const Extents<BatchAxes>& extents) : extents(extents) {
    i64 job = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / Threads;
    live = job < extents.jobs;
    job = min(job, extents.jobs - 1);
    if constexpr (SlabCols) {
      first_col = job % extents.slabs * SlabCols;
      job /= extents.slabs;
    }
    place.template move_to<Outer>(job, extents.sizes);
  }

  // `compute(place, col)` returns what `store(place, col, results)` takes.
  template <class Compute, class Store>
  DEV void map(int width, Compute compute, Store store) const {
    const u32 end = SlabCols ? min(first_col + SlabCols, width) : width;
    constexpr int BATCH = SlabCols && SlabCols <= Threads ? 1 : SWEEP_BATCH;
    for (u32 first = first_col + member; first < end; first += BATCH * Threads) {
      decltype(compute(place, 0)) results[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        results[i] = compute(place, min(first + i * Threads, end - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (live && first + i * Threads < end) store(place, first + i * Threads, results[i]);
    }
  }

  // `Lanes` neighbouring threads take each group of columns.
  template <class Reducer, int Lanes, class T, class Compute>
  DEV void reduce_columns(int groups, int group_cols, T* results, const Strides<BatchAxes>& strides,
                          Compute compute) const {
    for (int first = 0; first < groups; first += Threads / Lanes) {
      const int group = first + member / Lanes;
      const u32 start = min(group, groups - 1) * group_cols;
      const Reducer state = reduce<Reducer, Lanes, 1>(
          u32(group_cols), [&](u32 i) { return compute(place, start + i); });
      if (live && group < groups && member % Lanes == 0)
#pragma unroll
        for (int rank = 0; rank < Reducer::KEEP; ++rank)
          results[strides.at(place.batch, place.row, group * Reducer::KEEP + rank)] =
              state.result(rank);
    }
    __syncthreads();
  }

  // Over the `Axes`. Neighbouring threads take neighbouring columns.
  template <class Reducer, u32 Axes, class T, class Compute>
  DEV void reduce_rows(int width, T* results, const Strides<BatchAxes>& strides,
                       Compute compute) const {
    i64 depth = 1;
#pragma unroll
    for (int axis = 0; axis <= BatchAxes; ++axis)
      depth *= Axes >> axis & 1 ? extents.sizes[axis] : 1;
    const int col = first_col + member % SlabCols;
    const Reducer state = reduce<Reducer, Threads / SlabCols, SlabCols>(depth, [&](i64 i) {
      Place there = place;
      there.template move_to<Axes>(i, extents.sizes);
      return compute(there, min(col, width - 1));
    });
    if (live && col < width && member < SlabCols)
      results[strides.at(place.batch, place.row, col)] = state.result(0);
    __syncthreads();
  }

  // Over `count` values, by `Lanes` threads that are `Stride` apart.
  template <class Reducer, int Lanes, int Stride, class Index, class Value>
  DEV Reducer reduce(Index count, Value value) const {
    Reducer state;
    for (Index first = member / Stride % Lanes; first < count; first += SWEEP_BATCH * Lanes) {
      Array<typename Reducer::Value, SWEEP_BATCH> values;
#pragma unroll
      for (int i = 0; i < SWEEP_BATCH; ++i) {
        values[i] = value(min(first + i * Lanes, count - 1));
        if (first + i * Lanes >= count) values[i] = Reducer::padding();
      }
      state.add(values);
    }
    constexpr int IN_WARP = Lanes * Stride < WARP_THREADS ? Lanes : WARP_THREADS / Stride;
    merge_lanes<IN_WARP, Stride>(state);
#pragma unroll 1
    for (int distance = WARP_THREADS; distance < Lanes * Stride; distance *= 2) {
      shared_at<Reducer>(threadIdx.x * sizeof(Reducer)) = state;
      __syncthreads();
      state.merge(shared_at<Reducer>((threadIdx.x ^ distance) * sizeof(Reducer)));
      __syncthreads();
    }
    return state;
  }
};
