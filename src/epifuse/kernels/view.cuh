// A tensor addressed by its strides, in elements. A stride of 0 broadcasts.
#pragma once
#include "base.cuh"

template <int BatchAxes> struct Strides {
  i64 batch[BatchAxes], row, col;

  template <class Index> DEV i64 of_matrix(const Array<Index, BatchAxes>& index) const {
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < BatchAxes; ++axis) offset += index[axis] * batch[axis];
    return offset;
  }
};
