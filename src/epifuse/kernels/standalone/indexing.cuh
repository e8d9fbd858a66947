// Indexing that the standalone kernels share. Those are the pointwise and reduction kernels over
// global memory, which run no GEMM. Runs on sm_80 and later.
#pragma once

#include "common/sync.cuh"
#include "common/view.cuh"
#include "ptx/dependent_launch.cuh"

// The coordinates of one row: an index along each batch axis, and then along the rows. In a `Mask`,
// bit i selects axis i in that order.
template <int BatchAxes> struct Coord {
  using Sizes = i64[BatchAxes + 1];
  Array<i64, BatchAxes> batch;
  i64 row;

  DEV i64& operator[](int axis) { return axis < BatchAxes ? batch[axis] : row; }

  // The product of the sizes of the axes in `Mask`.
  template <u32 Mask> static DEV i64 count(const Sizes& sizes) {
    i64 product = 1;
#pragma unroll
    for (int axis = 0; axis <= BatchAxes; ++axis) product *= Mask >> axis & 1 ? sizes[axis] : 1;
    return product;
  }

  // `position` flattens the coordinates along the axes in `Mask`, row-major. `move_to` is its
  // inverse.
  template <u32 Mask> DEV i64 position(const Sizes& sizes) {
    i64 flat = 0;
#pragma unroll
    for (int axis = 0; axis <= BatchAxes; ++axis)
      if (Mask >> axis & 1) flat = flat * sizes[axis] + (*this)[axis];
    return flat;
  }
  template <u32 Mask, class Index> DEV void move_to(Index position, const Sizes& sizes) {
#pragma unroll
    for (int axis = BatchAxes; axis >= 0; --axis) {
      if (!(Mask >> axis & 1)) continue;
      const bool outermost = Mask % (1u << axis) == 0;
      (*this)[axis] = outermost ? position : position % Index(sizes[axis]);
      if (!outermost) position /= Index(sizes[axis]);
    }
  }
};

// The partial sums that a split-K GEMM left in global memory: `count` slices, `stride` elements
// apart.
struct Slices {
  i64 count, stride;

  // Adds the slices of one vector in order, loading `AtOnce` of them at a time. Unless there may be
  // `More` slices than that, there is no loop, and the loads of several vectors overlap.
  template <int AtOnce, bool More, int VectorWidth>
  DEV Array<float, VectorWidth> sum(const float* term) const {
    Array<float, VectorWidth> total{};
    int remaining = count;
    do {
      Array<float, VectorWidth> terms[AtOnce];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i, term += stride)
        terms[i] = i < remaining ? load_vector<VectorWidth>(term) : Array<float, VectorWidth>{};
      if constexpr (More || VectorWidth > 1) keep_order();
#pragma unroll
      for (int i = 0; i < AtOnce * VectorWidth; ++i)
        total[i % VectorWidth] += terms[i / VectorWidth][i % VectorWidth];
    } while (More && (remaining -= AtOnce) > 0);
    return total;
  }
};
