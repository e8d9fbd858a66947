// Epilogue stores that need no TMA. Each store's `send` takes one subtile of results to global
// memory, and `width` is the number of columns that its loop has in the whole matrix.
// `sm90/epilogue_tma.cuh` has the TMA stores.
#pragma once

#include "epilogue/staging.cuh"

// Stores a staged subtile with predicated stores, which allow any strides, any alignment, and rows
// that a scatter index places. Adjacent lanes take adjacent columns, `VectorWidth` each.
template <class Loop, class T, class Map, class Buffers, int VectorWidth = 1>
struct DirectStore : Staging<Loop, T, Order::ROW_MAJOR, Map, Buffers> {
  template <class Layout, class Rows>
  static DEV void send(T* data, const Layout& strides, Rows row_map, int width,
                       const typename Loop::Work& work, typename Loop::Thread thread, int subtile,
                       u32 slot) {
    using Bits = typename VectorBits<VectorWidth * sizeof(T)>::Type;
    constexpr int LANES_ACROSS =
        Loop::COLS / VectorWidth < WARP_THREADS ? Loop::COLS / VectorWidth : WARP_THREADS;
    const int first_row = Loop::first_row(work, thread, subtile),
              first_col = Loop::first_col(work, subtile);
    const int rows = min(Loop::ROWS, work.row_end - first_row),
              cols = min(Loop::COLS, width - first_col);
    const u32 buffer = Buffers::at(thread.warp, slot);
#pragma unroll 1
    for (int col = thread.lane % LANES_ACROSS * VectorWidth; col < cols;
         col += LANES_ACROSS * VectorWidth) {
      const i64 column = Map::at(i64(first_col + col));
#pragma unroll(VectorWidth == 1 || !same_type<Rows, IdentityRows> ? 4 : 1)
      for (int row = thread.lane / LANES_ACROSS; row < rows; row += WARP_THREADS / LANES_ACROSS)
        if (const int out_row = row_map.at(first_row + row);
            same_type<Rows, IdentityRows> || out_row >= 0)
          reinterpret_cast<Bits&>(data[strides.at(work.batch, out_row, column)]) =
              shared_at<Bits>(buffer + DirectStore::offset_of(row, col));
    }
    __syncwarp();
  }
};

// Stores a few columns that every lane of a row holds, such as the results of a row reduction,
// straight from registers. Each of the row's four lanes stores every fourth column.
template <class Loop, class T, class Map> struct ReplicatedStore {
  template <class Layout, class Rows, class From>
  static DEV void send(T* data, const Layout& strides, Rows row_map, int width,
                       const typename Loop::Work& work, typename Loop::Thread thread, int subtile,
                       const Array<From, Loop::VALUES>& fragment) {
    if (!Loop::SPREAD && work.col > 0) return;
#pragma unroll
    for (int first = 0; first < Loop::COLS; first += 4)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        From value = fragment[Loop::value(half, first)];
#pragma unroll
        for (int next = 1; next < 4; ++next) {
          const From other = fragment[Loop::value(half, min(first + next, Loop::COLS - 1))];
          value = thread.lane % 4 == next ? other : value;
        }
        const int row =
            Loop::first_row(work, thread, subtile) + Loop::row_in_subtile(thread.lane, half);
        const int within = first + thread.lane % 4, col = Loop::first_col(work, subtile) + within;
        if (row < work.row_end && within < Loop::COLS && col < width)
          if (const int out_row = row_map.at(row); same_type<Rows, IdentityRows> || out_row >= 0)
            data[strides.at(work.batch, out_row, Map::at(i64(col)))] = cast<T>(value);
      }
  }
};

// Zeroes a result's rows past the last group. The consumer warps of all the CTAs take rows in turn.
template <class Tile, class Map, class T, class Layout>
DEV void clear_spare_rows(T* data, const Layout& strides, int rows, int width,
                          typename Tile::Thread thread) {
  const u32 first = Tile::Groups::live_rows() + blockIdx.x * Tile::CONSUMER_WARPS + thread.warp;
#pragma unroll 1
  for (u32 row = first; row < rows; row += gridDim.x * Tile::CONSUMER_WARPS)
#pragma unroll 4
    for (int col = thread.lane; col < width; col += WARP_THREADS)
      data[strides.at(Array<int, 1>{}, row, Map::at(i64(col)))] = T{};
}
