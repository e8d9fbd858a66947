// How the elements of a tensor in global memory are addressed.
#pragma once
#include "base.cuh"

// In elements. A stride of 0 broadcasts.
template <int BatchAxes> struct Strides {
  i64 batch[BatchAxes], row, col;

  template <class Index> DEV i64 at(const Array<Index, BatchAxes>& matrix, i64 i, i64 j) const {
    i64 offset = i * row + j * col;
#pragma unroll
    for (int axis = 0; axis < BatchAxes; ++axis) offset += matrix[axis] * batch[axis];
    return offset;
  }
};

// The column that an index stands for. After the offset come the innermost mode's stride and size,
// and so on outwards. The outermost has no size, so that one kernel serves any number of heads.
template <i64 Offset, i64 Stride, i64... Outer> struct Columns {
  template <class Index> static DEV Index at(Index index) { return Offset + index * Stride; }
};
template <i64 Offset, i64 Stride, i64 Size, i64... Outer>
struct Columns<Offset, Stride, Size, Outer...> {
  template <class Index> static DEV Index at(Index index) {
    return u32(index) % u32(Size) * Stride +
           Columns<Offset, Outer...>::at(Index(u32(index) / u32(Size)));
  }
};
