// What both kinds of sweep need to find an element. Runs on sm_80 and later.
#pragma once
#include "common/sync.cuh"
#include "common/view.cuh"

template <int BatchAxes> struct Place {
  using Sizes = i64[BatchAxes + 1];
  Array<i64, BatchAxes> batch;
  i64 row;

  DEV i64& operator[](int axis) { return axis < BatchAxes ? batch[axis] : row; }

  // How many places the axes in `Mask` have.
  template <u32 Mask> static DEV i64 count(const Sizes& sizes) {
    i64 product = 1;
#pragma unroll
    for (int axis = 0; axis <= BatchAxes; ++axis) product *= Mask >> axis & 1 ? sizes[axis] : 1;
    return product;
  }

  // Its row-major position along them, and the inverse.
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

// The partial sums of a product that was split along K. They are added in order.
struct Slices {
  i64 count, stride;

  // Without a loop for `More` than `AtOnce`, the loads of several elements overlap.
  template <int AtOnce, bool More, int Run> DEV Array<float, Run> sum(const float* term) const {
    Array<float, Run> total{};
    int left = count;
    do {
      Array<float, Run> terms[AtOnce];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i, term += stride)
        terms[i] = i < left ? load_run<Run>(term) : Array<float, Run>{};
      if constexpr (More || Run > 1) keep_order();
#pragma unroll
      for (int i = 0; i < AtOnce * Run; ++i) total[i % Run] += terms[i / Run][i % Run];
    } while (More && (left -= AtOnce) > 0);
    return total;
  }
};
