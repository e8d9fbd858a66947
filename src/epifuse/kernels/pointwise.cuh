// The epilogue alone, over a product that is already in global memory. Runs on sm_80 and later.
#pragma once
#include "math.cuh"
#include "view.cuh"

template <int BatchAxes> struct Place {
  Array<i64, BatchAxes> batch;
  i64 row, col;

  template <class T> DEV T& in(T* data, const Strides<BatchAxes>& strides) const {
    return data[strides.of_matrix(batch) + row * strides.row + col * strides.col];
  }
};

template <int BatchAxes> struct Extents {
  i64 batch[BatchAxes], rows, cols;
};

// A warp takes a run of columns in one row. It computes the whole run before it stores any of it,
// so that its loads overlap even though a result may share memory with an argument.
template <class Epilogue, int PerLane, int BatchAxes>
DEV void run_pointwise(const Epilogue& epilogue, const Extents<BatchAxes>& extents) {
  constexpr int RUN_COLS = PerLane * WARP_THREADS;
  const i64 runs_per_row = (extents.cols + RUN_COLS - 1) / RUN_COLS;
  const i64 run = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP_THREADS;
  const i64 first_col = run % runs_per_row * RUN_COLS + threadIdx.x % WARP_THREADS;

  Place<BatchAxes> place;
  place.row = run / runs_per_row % extents.rows;
  i64 matrix = run / runs_per_row / extents.rows;
#pragma unroll
  for (int axis = BatchAxes - 1; axis >= 0; --axis) {
    place.batch[axis] = matrix % extents.batch[axis];
    matrix /= extents.batch[axis];
  }
  if (matrix > 0) return;

  typename Epilogue::Results results[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    place.col = min(first_col + i * WARP_THREADS, extents.cols - 1);
    results[i] = epilogue.compute(place);
  }
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    place.col = first_col + i * WARP_THREADS;
    if (place.col < extents.cols) epilogue.store(place, results[i]);
  }
}
