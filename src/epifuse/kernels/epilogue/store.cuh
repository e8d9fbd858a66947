// A sink takes a block of results to global memory. `width` is how many columns its pass has.
#pragma once
#include "gemm/pipeline.cuh"
#include "epilogue/staging.cuh"

// Rotates a warp's staging buffers. One slot holds the same block of all a pass's results.
template <int Depth> struct StoreQueue {
  PipelinePosition<Depth> position;

  // Each block's arithmetic should hide the wait for the store before it.
  DEV u32 acquire() const {
    keep_order();
    tma_wait_for_store_reads<Depth - 1>();
    __syncwarp();
    return position.slot;
  }
  DEV void commit() {
    tma_commit_stores();
    position.advance();
  }
  // Shared memory must outlive the copies that read it.
  DEV void drain() const { tma_wait_for_store_reads<0>(); }
};

template <class Pass, class T, Order Lines, class Map, class Buffers>
struct TmaStore : Staging<Pass, T, Lines, Map, Buffers> {
  static constexpr u32 BATCH_MASK = Pass::Tile::GROUPS_ROWS ? 0 : ~0u;  // groups share one matrix

  static DEV void send(const TensorMap& map, int width, const typename Pass::Work& work,
                       typename Pass::Thread thread, int block, u32 slot) {
    // Past a ragged consumer's end, the rows are another's.
    if (Pass::Tile::RAGGED && Pass::first_row(work, thread, block) >= work.row_end) return;
    if (Pass::first_col(work, block) < width && elect_lane())
      tma_store(TmaStore::template box<BATCH_MASK>(map, work, thread, block),
                Buffers::at(thread.warp, slot));
  }
};

// Predicated stores, for any strides and alignment, and for rows that an index places. Neighbouring
// lanes take neighbouring columns, `Run` of them each.
template <class Pass, class T, class Map, class Buffers, int Run = 1>
struct DirectStore : Staging<Pass, T, Order::ROW_MAJOR, Map, Buffers> {
  template <class Layout, class Rows>
  static DEV void send(T* data, const Layout& strides, Rows places, int width,
                       const typename Pass::Work& work, typename Pass::Thread thread, int block,
                       u32 slot) {
    using Bits = typename Unit<Run * sizeof(T)>::Type;
    constexpr int LANES_ACROSS = Pass::COLS / Run < WARP_THREADS ? Pass::COLS / Run : WARP_THREADS;
    const int first_row = Pass::first_row(work, thread, block),
              first_col = Pass::first_col(work, block);
    const int rows = min(Pass::ROWS, work.row_end - first_row),
              cols = min(Pass::COLS, width - first_col);
    const u32 buffer = Buffers::at(thread.warp, slot);
#pragma unroll 1
    for (int col = thread.lane % LANES_ACROSS * Run; col < cols; col += LANES_ACROSS * Run) {
      const i64 column = Map::at(i64(first_col + col));
#pragma unroll(Run == 1 || !same_type<Rows, OwnRows> ? 4 : 1)
      for (int row = thread.lane / LANES_ACROSS; row < rows; row += WARP_THREADS / LANES_ACROSS)
        if (const int place = places.at(first_row + row); same_type<Rows, OwnRows> || place >= 0)
          reinterpret_cast<Bits&>(data[strides.at(work.batch, place, column)]) =
              shared_at<Bits>(buffer + DirectStore::place(row, col));
    }
    __syncwarp();
  }
};

// TMA knows only where the matrix ends, so a block in which a group ends is stored directly.
template <class Pass, class T, class Map, class Buffers>
struct GroupStore : TmaStore<Pass, T, Order::ROW_MAJOR, Map, Buffers> {
  template <class Layout>
  static DEV void send(const TensorMap& map, T* data, const Layout& strides, int width,
                       const typename Pass::Work& work, typename Pass::Thread thread, int block,
                       u32 slot) {
    const int rows = work.row_end - Pass::first_row(work, thread, block);
    if (rows >= Pass::ROWS)
      TmaStore<Pass, T, Order::ROW_MAJOR, Map, Buffers>::send(map, width, work, thread, block,
                                                              slot);
    else if (rows > 0)
      DirectStore<Pass, T, Map, Buffers, 16 / sizeof(T)>::send(data, strides, OwnRows{}, width,
                                                               work, thread, block, slot);
  }
};

// For a few columns that all the lanes of a row hold. Each lane stores every fourth.
template <class Pass, class T, class Map> struct ReplicatedStore {
  template <class Layout, class Rows, class From>
  static DEV void send(T* data, const Layout& strides, Rows places, int width,
                       const typename Pass::Work& work, typename Pass::Thread thread, int block,
                       const Array<From, Pass::VALUES>& fragment) {
    if (!Pass::SPREAD && work.col > 0) return;
#pragma unroll
    for (int first = 0; first < Pass::COLS; first += 4)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        From value = fragment[Pass::value(half, first)];
#pragma unroll
        for (int next = 1; next < 4; ++next) {
          const From other = fragment[Pass::value(half, min(first + next, Pass::COLS - 1))];
          value = thread.lane % 4 == next ? other : value;
        }
        const int row =
            Pass::first_row(work, thread, block) + Pass::row_in_block(thread.lane, half);
        const int within = first + thread.lane % 4, col = Pass::first_col(work, block) + within;
        if (row < work.row_end && within < Pass::COLS && col < width)
          if (const int place = places.at(row); same_type<Rows, OwnRows> || place >= 0)
            data[strides.at(work.batch, place, Map::at(i64(col)))] = cast<T>(value);
      }
  }
};

// The rows past the last group, which the consumers' warps of all the CTAs take in turn.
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
