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

// The type that one instruction moves.
template <int Bytes> struct Unit;
template <> struct Unit<1> {
  using Type = u8;
};
template <> struct Unit<2> {
  using Type = u16;
};
template <> struct Unit<4> {
  using Type = u32;
};
template <> struct Unit<8> {
  using Type = uint2;
};
template <> struct Unit<16> {
  using Type = uint4;
};

// Neighbouring elements, aligned to their joint size. A row's last run may reach past its end, but
// never into another page.
template <int Run, class T> DEV Array<T, Run> load_run(const T* first) {
  using Bits = typename Unit<Run * sizeof(T)>::Type;
  return bit_cast<Array<T, Run>>(Bits(*reinterpret_cast<const Bits*>(first)));
}

// What lies past the first `count` is someone else's.
template <int Run, class T> DEV void store_run(T* first, const Array<T, Run>& values, int count) {
  using Bits = typename Unit<Run * sizeof(T)>::Type;
  if (count >= Run) {
    *reinterpret_cast<Bits*>(first) = bit_cast<Bits>(values);
  } else {
#pragma unroll
    for (int i = 0; i < Run - 1; ++i)
      if (i < count) first[i] = values[i];
  }
}
