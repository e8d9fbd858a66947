// Addressing of tensors in global memory: strides, row indices, column maps, and vectorized loads
// and stores. Generated code builds every access to an epilogue argument from these pieces.
#pragma once

#include "common/base.cuh"

// The strides of a batch of matrices, in elements. A stride of 0 broadcasts.
template <int BatchAxes> struct Strides {
  i64 batch[BatchAxes], row, col;

  // The offset of row `i` and column `j` in the matrix with those batch coordinates.
  template <class Index> DEV i64 at(const Array<Index, BatchAxes>& matrix, i64 i, i64 j) const {
    i64 offset = i * row + j * col;
#pragma unroll
    for (int axis = 0; axis < BatchAxes; ++axis) offset += matrix[axis] * batch[axis];
    return offset;
  }
};

// Swizzled scales are single bytes in tiles of 128 rows by 4 columns. This is the offset at which a
// row starts within its tile.
DEV u32 row_in_swizzled_tile(u32 row) { return row % 32 * 16 + row / 32 % 4 * 4; }

// The strides of swizzled scales, whose row and column strides step from tile to tile. The swizzled
// rows lie along `Axis`, which counts the batch axes first and then the row.
template <int BatchAxes, int Axis> struct SwizzledStrides : Strides<BatchAxes> {
  template <class Index> DEV i64 at(Array<Index, BatchAxes> matrix, i64 i, i64 j) const {
    const u32 row = Axis < BatchAxes ? matrix[Axis % BatchAxes] : i;
    if constexpr (Axis < BatchAxes) matrix[Axis] = row / 128;
    else i = row / 128;
    return Strides<BatchAxes>::at(matrix, i, u32(j) / 4) + row_in_swizzled_tile(row) + u32(j) % 4;
  }
};

// A gather or scatter index. `at(row)` is the row in memory that `row` maps to, or -1 if the index
// is not within the `count` rows there.
template <class Index> struct RowIndex {
  const Index* data;
  i64 stride;
  u32 count;

  DEV Index fetch(int row) const { return data[row * stride]; }
  DEV int checked(Index index) const { return u64(i64(index)) < count ? int(index) : -1; }
  DEV int at(int row) const { return checked(fetch(row)); }
};

// Takes the place of a `RowIndex` where every row maps to itself.
struct IdentityRows {
  DEV int at(int row) const { return row; }
};

// A compile-time map from an index to a column, like a CuTe layout. After `Offset` come the stride
// and size of the innermost mode, and so on outwards. The outermost mode has no size, so that one
// kernel serves any number of attention heads.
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

// The type with which one instruction loads or stores `Bytes` bytes.
template <int Bytes> struct VectorBits;
template <> struct VectorBits<1> {
  using Type = u8;
};
template <> struct VectorBits<2> {
  using Type = u16;
};
template <> struct VectorBits<4> {
  using Type = u32;
};
template <> struct VectorBits<8> {
  using Type = uint2;
};
template <> struct VectorBits<16> {
  using Type = uint4;
};

// Loads `VectorWidth` adjacent elements, which must be aligned to their total size. The last vector
// of a row may therefore reach past the row's end, but never into another page.
template <int VectorWidth, class T> DEV Array<T, VectorWidth> load_vector(const T* first) {
  using Bits = typename VectorBits<VectorWidth * sizeof(T)>::Type;
  return bit_cast<Array<T, VectorWidth>>(Bits(*reinterpret_cast<const Bits*>(first)));
}

// Stores the first `count` elements of a vector. The memory after them is left alone, because it
// may belong to another row or tensor.
template <int VectorWidth, class T>
DEV void store_vector(T* first, const Array<T, VectorWidth>& values, int count) {
  using Bits = typename VectorBits<VectorWidth * sizeof(T)>::Type;
  if (count >= VectorWidth) {
    *reinterpret_cast<Bits*>(first) = bit_cast<Bits>(values);
  } else {
#pragma unroll
    for (int i = 0; i < VectorWidth - 1; ++i)
      if (i < count) first[i] = values[i];
  }
}
