// The standalone kernel that stores quantized copies. A CTA reads one tile of 128 x 128 values
// once, and stores its codes and scales in every orientation that is wanted. Runs on sm_80 and
// later.
#pragma once

#include "common/quantized_copy.cuh"
#include "common/reducers.cuh"
#include "standalone/indexing.cuh"

template <int BatchAxes> struct QuantizerExtents {
  i64 col_tiles, row_tiles;
  typename Coord<BatchAxes>::Sizes sizes;
};

// A thread holds a square of `SIDE` by `SIDE` values, so it has whole words of codes in both
// orientations. A kernel may quantize several `Values`. The CTAs of one tile's values are adjacent,
// so that L2 serves the inputs that they share.
template <int BatchAxes, int Values> struct Quantizer {
  static constexpr int SIDE = 8, ACROSS = COPY_BLOCK / SIDE, THREADS = ACROSS * ACROSS;
  static constexpr int WARPS = THREADS / WARP_THREADS;
  using Codes = uint2;  // a row or a column of the thread's square

  struct Shared {
    Codes transposed[COPY_BLOCK][ACROSS];
    float column_maxima[WARPS][COPY_BLOCK], column_factors[COPY_BLOCK], warp_maxima[WARPS];
  };

  const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;  // the thread's square
  const int value_index = blockIdx.x % Values;
  Coord<BatchAxes> place;
  int tile_row, tile_col, rows, width;
  float values[SIDE][SIDE];
  float row_max;  // over the tile's columns, of row `across / 2` of the square
  bool has_used_shared = false;

  DEV explicit Quantizer(const QuantizerExtents<BatchAxes>& extents) {
    const u32 tile = blockIdx.x / Values, band = tile / u32(extents.col_tiles);
    tile_col = tile % u32(extents.col_tiles) * COPY_BLOCK;
    tile_row = band % u32(extents.row_tiles) * COPY_BLOCK;
    rows = extents.sizes[BatchAxes];
    place.template move_to<(1 << BatchAxes) - 1>(band / u32(extents.row_tiles), extents.sizes);
  }

  DEV int first_row() const { return tile_row + down * SIDE; }
  DEV int first_col() const { return tile_col + across * SIDE; }

  // Fills the square from `compute(place, first)`, which returns the `VectorWidth` values from
  // column `first` on. Positions are clamped and not tested, so that all the loads start at once.
  template <int VectorWidth, class Compute> DEV void load(int value_width, Compute compute) {
    width = value_width;
    const int last_vector = (width - 1) / VectorWidth * VectorWidth;
#pragma unroll
    for (int row = 0; row < SIDE; ++row) {
      place.row = min(first_row() + row, rows - 1);
#pragma unroll
      for (int col = 0; col < SIDE; col += VectorWidth) {
        const auto vector = compute(place, min(first_col() + col, last_vector));
#pragma unroll
        for (int i = 0; i < VectorWidth; ++i) values[row][col + i] = vector[i];
      }
    }
    if (tile_row + COPY_BLOCK > rows || tile_col + COPY_BLOCK > width) clear_outside();
    find_row_max();
  }

  DEV void clear_outside() {
    keep_order();  // so that this stays a branch, and whole tiles pay for no selects
#pragma unroll
    for (int i = 0; i < SIDE * SIDE; ++i)
      if (i / SIDE >= rows - first_row() || i % SIDE >= width - first_col())
        values[i / SIDE][i % SIDE] = 0;
  }

  DEV void find_row_max() {
    Array<Amax<float>, SIDE> maxima;
#pragma unroll
    for (int row = 0; row < SIDE; ++row) {
      maxima[row].total = fabsf(values[row][0]);
#pragma unroll
      for (int col = 1; col < SIDE; ++col) maxima[row].merge({fabsf(values[row][col])});
    }
    row_max = reduce_scatter_lanes<ACROSS, 1>(across, maxima)[0].total;
  }

  // Stores one copy. `Aligned` says that its rows, if not transposed, are whole words of `Codes`.
  template <bool Aligned, class Copy> DEV void store(const Copy& copy) {
    if (Copy::ROWS_PER_SCALE > 1) {
      if (has_used_shared) __syncthreads();  // a slower warp may still be reading
      has_used_shared = true;
    }
    const Array<float, SIDE> factors = store_scales(copy);
    if constexpr (Copy::TRANSPOSED) store_columns(copy, factors);
    else store_rows<Aligned>(copy, factors);
  }

  // Returns the factor of each row of the square, or of each column if the copy is transposed.
  template <class Copy> DEV Array<float, SIDE> store_scales(const Copy& copy) const {
    using Scale = typename Copy::Scale;
    Shared& shared = shared_at<Shared>(0);
    Array<float, SIDE> factors;
    if constexpr (Copy::ROWS_PER_SCALE == 1) {
      const Scale block(row_max);
      if (const int row = first_row() + across / 2; row < rows && across % 2 == 0)
        copy.scale(place.batch, row, tile_col) = block.scale;
#pragma unroll
      for (int row = 0; row < SIDE; ++row)
        factors[row] = __shfl_sync(ALL_LANES, block.factor, 2 * row, ACROSS);
    } else if constexpr (Copy::COLS_PER_SCALE == 1) {
      share_column_maxima(shared);
      if (const int col = threadIdx.x; col < COPY_BLOCK) {
        const Scale block(over_warps([&](int warp) { return shared.column_maxima[warp][col]; }));
        if (tile_col + col < width) copy.scale(place.batch, tile_row, tile_col + col) = block.scale;
        shared.column_factors[col] = block.factor;
      }
      __syncthreads();
#pragma unroll
      for (int col = 0; col < SIDE; ++col)
        factors[col] = shared.column_factors[across * SIDE + col];
    } else {
      Amax<float> warp_max{row_max};
      merge_lanes<WARP_THREADS / 2, 2>(warp_max);
      shared.warp_maxima[threadIdx.x / WARP_THREADS] = warp_max.total;
      __syncthreads();
      const Scale block(over_warps([&](int warp) { return shared.warp_maxima[warp]; }));
      if (threadIdx.x == 0) copy.scale(place.batch, tile_row, tile_col) = block.scale;
#pragma unroll
      for (int i = 0; i < SIDE; ++i) factors[i] = block.factor;
    }
    return factors;
  }

  template <class Read> static DEV float over_warps(Read read) {
    float largest = read(0);
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) largest = maximum(largest, read(warp));
    return largest;
  }

  DEV void share_column_maxima(Shared& shared) const {
#pragma unroll
    for (int col = 0; col < SIDE; ++col) {
      Amax<float> largest{fabsf(values[0][col])};
#pragma unroll
      for (int row = 1; row < SIDE; ++row) largest.merge({fabsf(values[row][col])});
      merge_lanes<WARP_THREADS / ACROSS, ACROSS>(largest);
      shared.column_maxima[threadIdx.x / WARP_THREADS][across * SIDE + col] = largest.total;
    }
    __syncthreads();
  }

  // The codes of the `SIDE` values that `value(i)` gives.
  template <class T, class Value> static DEV Codes codes_of(Value value, float factor) {
    const auto word = [&](int i) {
      return four_codes<T>(value(i) * factor, value(i + 1) * factor, value(i + 2) * factor,
                           value(i + 3) * factor);
    };
    return {word(0), word(4)};
  }

  template <bool Aligned, class Copy>
  DEV void store_rows(const Copy& copy, const Array<float, SIDE>& factors) const {
    using T = typename Copy::Code;
    if (first_col() >= width) return;
    T* first = copy.code(place.batch, first_row(), first_col());
#pragma unroll
    for (int row = 0; row < SIDE; ++row, first += copy.code_strides.row) {
      const Codes codes = codes_of<T>([&](int col) { return values[row][col]; }, factors[row]);
      if (first_row() + row >= rows) continue;
      if constexpr (Aligned) {
        *reinterpret_cast<Codes*>(first) = codes;
      } else {
#pragma unroll
        for (int col = 0; col < SIDE; ++col)
          if (first_col() + col < width) first[col] = bit_cast<Array<T, SIDE>>(codes)[col];
      }
    }
  }

  // Goes through shared memory, so that adjacent lanes store a whole line of 128 codes. The XOR
  // spreads both the writes and the reads over all the banks.
  template <class Copy>
  DEV void store_columns(const Copy& copy, const Array<float, SIDE>& factors) const {
    using T = typename Copy::Code;
    auto& lines = shared_at<Shared>(0).transposed;
#pragma unroll
    for (int col = 0; col < SIDE; ++col)
      lines[across * SIDE + col][down ^ across] =
          codes_of<T>([&](int row) { return values[row][col]; }, factors[col]);
    __syncthreads();
    const int first_line = down * SIDE;
    T* first = copy.code(place.batch, tile_row + across * SIDE, tile_col + first_line);
#pragma unroll
    for (int i = 0; i < SIDE; ++i, first += copy.code_strides.col)
      if (tile_col + first_line + i < width)
        *reinterpret_cast<Codes*>(first) = lines[first_line + i][across ^ down];
  }
};
