// The standalone dequantize kernel, which writes a quantized operand to global memory as 16-bit
// floats, for a GEMM that cannot read the operand as it is stored.
// `codegen/standalone/dequantize.py` generates its body.
#pragma once

#include "gemm/dequantize.cuh"
#include "standalone/indexing.cuh"

// The run-time sizes: chunks in a row, rows in all, and the size of each batch axis and of the
// rows.
template <int BatchAxes> struct DequantizeExtents {
  i64 col_chunks, rows, sizes[BatchAxes + 1];
};

// Reads the `Bits`-bit code of one column from a packed row, whose bytes are `stride` apart.
template <int Bits> DEV u32 code_at(const u8* row, i64 stride, u32 col) {
  const u32 first = col % 4 * Bits, last = first + Bits - 1;
  const u8* four_codes = row + col / 4 * (Bits / 2) * stride;
  return (four_codes[first / 8 * stride] | four_codes[last / 8 * stride] << 8) >> first % 8 &
         (1 << Bits) - 1;
}

// One thread's share of the work. `Lanes` threads share a chunk of a row, and each takes `Batch`
// vectors of that chunk.
template <class T, int BatchAxes, int Lanes, int Batch> struct DequantizeKernel {
  static constexpr int VECTOR_WIDTH = 8;
  Coord<BatchAxes> place{};
  u32 first_vector;
  bool live;

  DEV DequantizeKernel(const DequantizeExtents<BatchAxes>& extents) {
    const u32 col_chunks = extents.col_chunks;
    const i64 row = i64(blockIdx.x / col_chunks) * (blockDim.x / Lanes) + threadIdx.x / Lanes;
    first_vector = blockIdx.x % col_chunks * Lanes * Batch + threadIdx.x % Lanes;
    live = row < extents.rows;
    place.template move_to<(2u << BatchAxes) - 1, u64>(row, extents.sizes);
  }

  // Calls `store(first, values)` for each of the thread's vectors, where `value(col)` gives one
  // element. A vector that reaches past `width` repeats the row's last column.
  template <class Value, class Store> DEV void run(u32 width, Value value, Store store) const {
    if (!live) return;
    if ((first_vector + (Batch - 1) * Lanes + 1) * VECTOR_WIDTH <= width) {
      Array<T, VECTOR_WIDTH> vectors[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) vectors[i] = values(first_vector + i * Lanes, value);
#pragma unroll
      for (int i = 0; i < Batch; ++i) store((first_vector + i * Lanes) * VECTOR_WIDTH, vectors[i]);
      return;
    }
    const auto clamped = [&](u32 col) { return value(min(col, width - 1)); };
#pragma unroll 1
    for (u32 index = first_vector; index * VECTOR_WIDTH < width; index += Lanes)
      store(index * VECTOR_WIDTH,
            (index + 1) * VECTOR_WIDTH <= width ? values(index, value) : values(index, clamped));
  }

  template <class Value> static DEV Array<T, VECTOR_WIDTH> values(u32 index, Value value) {
    Array<Pair<T>, VECTOR_WIDTH / 2> pairs;
#pragma unroll
    for (u32 i = 0; i < VECTOR_WIDTH; i += 2)
      pairs[i / 2] = pack<T>(value(index * VECTOR_WIDTH + i), value(index * VECTOR_WIDTH + i + 1));
    return bit_cast<Array<T, VECTOR_WIDTH>>(pairs);
  }
};
