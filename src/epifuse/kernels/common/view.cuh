// How the elements of a tensor in global memory are addressed.
#pragma once
#include "common/base.cuh"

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

// One-byte scales in tiles of 128 rows by 4 columns. Those two strides are then the tiles'.
DEV u32 row_in_swizzled_tile(u32 row) { return row % 32 * 16 + row / 32 % 4 * 4; }

// The rows lie along `Axis`, which counts the batch axes and then the row.
template <int BatchAxes, int Axis> struct SwizzledStrides : Strides<BatchAxes> {
  template <class Index> DEV i64 at(Array<Index, BatchAxes> matrix, i64 i, i64 j) const {
    const u32 row = Axis < BatchAxes ? matrix[Axis % BatchAxes] : i;
    if constexpr (Axis < BatchAxes) matrix[Axis] = row / 128;
    else i = row / 128;
    return Strides<BatchAxes>::at(matrix, i, u32(j) / 4) + row_in_swizzled_tile(row) + u32(j) % 4;
  }
};

// Which of `count` rows in memory each row is, or -1 if its index is out of range.
template <class Index> struct RowIndex {
  const Index* data;
  i64 stride;
  u32 count;

  DEV Index fetch(int row) const { return data[row * stride]; }
  DEV int checked(Index given) const { return u64(i64(given)) < count ? int(given) : -1; }
  DEV int at(int row) const { return checked(fetch(row)); }
};

struct OwnRows {
  DEV int at(int row) const { return row; }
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
