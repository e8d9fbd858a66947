// Stores quantized copies of an epilogue's value, from the registers that computed it. A warp
// collects 16 rows by 128 columns. A block that spans rows needs the tile's two consumers, which
// must then have 64 rows each, and must both run the epilogue.
#pragma once

#include "common/quantized_copy.cuh"
#include "common/reducers.cuh"
#include "epilogue/subtile.cuh"
#include "ptx/mma.cuh"

// Each warp stages codes in its own buffer, at `Offset`. stmatrix moves pairs of codes, and so
// leaves each 16 bytes interleaved. The lane that stores them to global memory undoes that.
template <class Loop, u32 Offset> struct EpilogueQuantizer {
  using Work = typename Loop::Work;
  using Thread = typename Loop::Thread;
  static constexpr int VALUES = COPY_BLOCK / 2, PARTS = COPY_BLOCK / Loop::COLS;
  static constexpr int WARPS = Loop::Tile::CONSUMER_WARPS;
  // The padding puts the same line of eight warps' buffers in different banks.
  static constexpr u32 WARP_BYTES = Loop::ROWS * COPY_BLOCK + sizeof(uint4);
  static constexpr u32 FACTORS = Offset + WARPS * WARP_BYTES, MAXIMA = FACTORS + 4 * COPY_BLOCK;
  static_assert(Loop::VECTOR_WIDTH == 2 && Loop::PARTS % PARTS == 0);

  float values[VALUES];  // in the order of a fragment that is 128 columns wide
  Amax<float> row_maxima[2];
  int first_row, first_col;  // of the warp's values

  // Whether that `part` of a chunk is the last subtile of 128 columns.
  static DEV bool ends_block(int part) { return (part + 1) % PARTS == 0; }

  DEV void add(int part, const Array<float, Loop::VALUES>& fragment) {
#pragma unroll
    for (int i = 0; i < Loop::VALUES; ++i) values[part % PARTS * Loop::VALUES + i] = fragment[i];
  }

  // Finds the rows' largest magnitudes, once the last `subtile` has been added.
  DEV void finish(const Work& work, Thread thread, int subtile) {
    first_row = Loop::first_row(work, thread, subtile);
    first_col = Loop::first_col(work, subtile + 1 - PARTS);
    if (first_row + Loop::ROWS > work.row_end) {
      keep_order();  // so that this stays a branch, and whole subtiles pay for no selects
#pragma unroll
      for (int i = 0; i < VALUES; ++i)
        if (first_row + Loop::row_in_subtile(thread.lane, i) >= work.row_end) values[i] = 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Two chains hide the instruction's latency.
      Amax<float> even{fabsf(values[2 * half])}, odd{fabsf(values[2 * half + 1])};
#pragma unroll
      for (int i = 4 + 2 * half; i < VALUES; i += 4) {
        even.merge({fabsf(values[i])});
        odd.merge({fabsf(values[i + 1])});
      }
      even.merge(odd);
      merge_lanes<Loop::LANES, 1>(even);
      row_maxima[half] = even;
    }
  }

  // Stores one copy of a value that is `width` columns wide, which is a multiple of 128.
  template <class Copy>
  DEV void store(const Copy& copy, int width, const Work& work, Thread thread) const {
    using Scale = typename Copy::Scale;
    if (first_col >= width || work.row >= work.row_end) return;
    if constexpr (Copy::ROWS_PER_SCALE == 1) {
      // Even lanes divide for the upper row, and odd lanes for the lower one.
      const int half = thread.lane % 2, row = first_row + thread.lane / Loop::LANES + 8 * half;
      const Scale block(half ? row_maxima[1].total : row_maxima[0].total);
      if (row < work.row_end && thread.lane % Loop::LANES < 2)
        copy.scale(work.batch, row, first_col) = block.scale;
      const float factors[] = {__shfl_sync(ALL_LANES, block.factor, 0, 2),
                               __shfl_sync(ALL_LANES, block.factor, 1, 2)};
      store_rows(copy, work, thread, [&](int i) { return values[i] * factors[Loop::half(i)]; });
    } else if constexpr (Copy::COLS_PER_SCALE == 1) {
      share_column_factors(copy, work, thread);
      const float* const factors =
          &shared_at<float>(FACTORS) + Loop::col_in_subtile(thread.lane, 0);
      store_columns(copy, work, thread,
                    [&](int i) { return values[i] * factors[Loop::col_in_subtile(0, i)]; });
    } else {
      const Scale block(tile_max(thread));
      if (thread.warp == 0 && thread.lane == 0)
        copy.scale(work.batch, work.row, first_col) = block.scale;
      const auto scaled = [&](int i) { return values[i] * block.factor; };
      if constexpr (Copy::TRANSPOSED) {
        store_columns(copy, work, thread, scaled);
      } else {
        sync_tile();  // or a faster warp might overwrite its maximum
        store_rows(copy, work, thread, scaled);
      }
    }
  }

  static DEV u32 buffer(int warp) { return Offset + warp * WARP_BYTES; }
  static DEV void sync_tile() { sync_consumers<Loop::Tile::CONSUMERS>(); }

  // The largest of the floats at `first` and at every `pitch` bytes after it, one for each warp.
  static DEV float over_warps(u32 first, u32 pitch) {
    Amax<float> largest{shared_at<float>(first)};
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp)
      largest.merge({shared_at<float>(first + warp * pitch)});
    return largest.total;
  }

  DEV float tile_max(Thread thread) const {
    Amax<float> largest = row_maxima[0];
    largest.merge(row_maxima[1]);
    // The bits of magnitudes are ordered as the magnitudes are, and a NaN's are the highest.
    shared_at<u32>(MAXIMA + 4 * thread.warp) =
        __reduce_max_sync(ALL_LANES, __float_as_uint(largest.total));
    sync_tile();
    return over_warps(MAXIMA, sizeof(float));
  }

  // Stores each column's scale, and leaves its factor in shared memory.
  template <class Copy>
  DEV void share_column_factors(const Copy& copy, const Work& work, Thread thread) const {
    constexpr int DOWN = WARP_THREADS / Loop::LANES, COLS = VALUES / 2;
    Array<Amax<float>, COLS> maxima;
#pragma unroll
    for (int j = 0; j < COLS; ++j)
      maxima[j].total = maximum(fabsf(values[Loop::value(0, j)]), fabsf(values[Loop::value(1, j)]));
    const auto share = reduce_scatter_lanes<DOWN, Loop::LANES>(thread.lane, maxima);
#pragma unroll
    for (int j = 0; j < COLS / DOWN; ++j) {
      const int i = Loop::value(0, thread.lane / Loop::LANES * (COLS / DOWN) + j);
      shared_at<float>(buffer(thread.warp) + 4 * Loop::col_in_subtile(thread.lane, i)) =
          share[j].total;
    }
    sync_tile();
    if (const int col = thread.in_group(); thread.consumer() == 0) {
      const typename Copy::Scale block(over_warps(Offset + 4 * col, WARP_BYTES));
      copy.scale(work.batch, work.row, first_col + col) = block.scale;
      shared_at<float>(FACTORS + 4 * col) = block.factor;
    }
    sync_tile();
  }

  // Takes the bytes that `First` selects from each pair of words, and then those of `Second`.
  template <u32 First, u32 Second> static DEV uint4 deinterleaved(uint4 words) {
    return {__byte_perm(words.x, words.y, First), __byte_perm(words.z, words.w, First),
            __byte_perm(words.x, words.y, Second), __byte_perm(words.z, words.w, Second)};
  }

  // The buffer has a swizzled line for each of the warp's rows.
  template <class Copy, class Scaled>
  DEV void store_rows(const Copy& copy, const Work& work, Thread thread, Scaled scaled) const {
    const auto unit = [&](int row, int index) {
      return buffer(thread.warp) + row * COPY_BLOCK + (index ^ row % 8) * sizeof(uint4);
    };
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      u32 words[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int i = 16 * quarter + matrix / 2 * 8 + matrix % 2 * 2;
        words[matrix] =
            four_codes<typename Copy::Code>(scaled(i), scaled(i + 1), scaled(i + 4), scaled(i + 5));
      }
      const u32 address = shared_address(unit(thread.lane % 16, 2 * quarter + thread.lane / 16));
      STORE_MATRICES("");
    }
    __syncwarp();
    const int index = thread.lane % 8, top = thread.lane / 8;
    auto* first = copy.code(work.batch, first_row + top, first_col + 16 * index);
#pragma unroll
    for (int down = 0; down < Loop::ROWS; down += 4, first += 4 * copy.code_strides.row) {
      const uint4 codes = deinterleaved<0x5410, 0x7632>(shared_at<uint4>(unit(top + down, index)));
      if (first_row + top + down < work.row_end) *reinterpret_cast<uint4*>(first) = codes;
    }
    __syncwarp();
  }

  // Each warp's buffer has its 16 rows of every column. Eight adjacent lanes then take one column
  // from all the buffers, and store a whole line.
  template <class Copy, class Scaled>
  DEV void store_columns(const Copy& copy, const Work& work, Thread thread, Scaled scaled) const {
    static_assert(WARPS * Loop::ROWS == COPY_BLOCK);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      u32 words[4];
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int i = 16 * quarter + 4 * matrix;
        words[matrix] =
            four_codes<typename Copy::Code>(scaled(i), scaled(i + 2), scaled(i + 1), scaled(i + 3));
      }
      const u32 address =
          shared_address(buffer(thread.warp) + (32 * quarter + thread.lane) * sizeof(uint4));
      STORE_MATRICES(".trans");
    }
    sync_tile();
    const int source = thread.lane % WARPS, col = 4 * thread.warp + thread.lane / WARPS;
    uint4 lines[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      lines[quarter] = shared_at<uint4>(buffer(source) + (32 * quarter + col) * sizeof(uint4));
    sync_tile();
    auto* first = copy.code(work.batch, work.row + source * Loop::ROWS, first_col + col);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter, first += 32 * copy.code_strides.col)
      *reinterpret_cast<uint4*>(first) = deinterleaved<0x6420, 0x7531>(lines[quarter]);
  }
};
