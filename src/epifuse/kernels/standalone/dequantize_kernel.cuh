// Writes an operand out in 16 bits, for a product that cannot take it as it is.
#pragma once
#include "gemm/dequantize.cuh"
#include "standalone/indexing.cuh"

template <int BatchAxes> struct DequantizeExtents {
  i64 col_chunks, rows, sizes[BatchAxes + 1];
};

// The code of one column of a packed row, whose bytes are `stride` apart.
template <int Bits> DEV u32 code_at(const u8* row, i64 stride, u32 col) {
  const u32 first = col % 4 * Bits, last = first + Bits - 1;
  const u8* four = row + col / 4 * (Bits / 2) * stride;
  return (four[first / 8 * stride] | four[last / 8 * stride] << 8) >> first % 8 & (1 << Bits) - 1;
}

// `Lanes` threads share a slab of a row, and each takes `Batch` runs of it.
template <class T, int BatchAxes, int Lanes, int Batch> struct DequantizeKernel {
  static constexpr int RUN = 8;
  Place<BatchAxes> place{};
  u32 first_run;
  bool live;

  DEV DequantizeKernel(const DequantizeExtents<BatchAxes>& extents) {
    const u32 col_chunks = extents.col_chunks;
    const i64 row = i64(blockIdx.x / col_chunks) * (blockDim.x / Lanes) + threadIdx.x / Lanes;
    first_run = blockIdx.x % col_chunks * Lanes * Batch + threadIdx.x % Lanes;
    live = row < extents.rows;
    place.template move_to<(2u << BatchAxes) - 1, u64>(row, extents.sizes);
  }

  // `store(first, values)` takes a run of `value(col)`, whose end may repeat the row's last column.
  template <class Value, class Store> DEV void run(u32 width, Value value, Store store) const {
    if (!live) return;
    if ((first_run + (Batch - 1) * Lanes + 1) * RUN <= width) {
      Array<T, RUN> runs[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) runs[i] = values(first_run + i * Lanes, value);
#pragma unroll
      for (int i = 0; i < Batch; ++i) store((first_run + i * Lanes) * RUN, runs[i]);
      return;
    }
    const auto clamped = [&](u32 col) { return value(min(col, width - 1)); };
#pragma unroll 1
    for (u32 index = first_run; index * RUN < width; index += Lanes)
      store(index * RUN,
            (index + 1) * RUN <= width ? values(index, value) : values(index, clamped));
  }

  template <class Value> static DEV Array<T, RUN> values(u32 index, Value value) {
    Array<Pair<T>, RUN / 2> pairs;
#pragma unroll
    for (u32 i = 0; i < RUN; i += 2)
      pairs[i / 2] = pack<T>(value(index * RUN + i), value(index * RUN + i + 1));
    return bit_cast<Array<T, RUN>>(pairs);
  }
};
