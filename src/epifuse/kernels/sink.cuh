// A sink takes a block of results to global memory. `width` is how many columns its pass has.
#pragma once
#include "ring.cuh"
#include "staging.cuh"

// Rotates a warp's staging buffers. One slot holds the same block of all a pass's results.
template <int Depth> struct StoreQueue {
  RingPosition<Depth> position;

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
struct TmaSink : Staging<Pass, T, Lines, Map, Buffers> {
  static DEV void send(const TensorMap& map, int width, const typename Pass::Work& work,
                       typename Pass::Thread thread, int block, u32 slot) {
    // Past a ragged consumer's end, the rows are another's.
    if (Pass::Tile::RAGGED && Pass::first_row(work, thread, block) >= work.row_end) return;
    if (Pass::first_col(work, block) < width && elect_lane())
      tma_store(TmaSink::template box<~0u>(map, work, thread, block),
                Buffers::at(thread.warp, slot));
  }
};

// Predicated stores, for any strides and alignment. Neighbouring lanes take neighbouring columns.
template <class Pass, class T, class Map, class Buffers>
struct DirectSink : Staging<Pass, T, Order::ROW_MAJOR, Map, Buffers> {
  static DEV void send(T* data, const Strides<Pass::Tile::BATCH_AXES>& strides, int width,
                       const typename Pass::Work& work, typename Pass::Thread thread, int block,
                       u32 slot) {
    constexpr int LANES_ACROSS = Pass::COLS < WARP_THREADS ? Pass::COLS : WARP_THREADS;
    const int first_row = Pass::first_row(work, thread, block),
              first_col = Pass::first_col(work, block);
    const int rows = min(Pass::ROWS, work.row_end - first_row),
              cols = min(Pass::COLS, width - first_col);
    const u32 buffer = Buffers::at(thread.warp, slot);
#pragma unroll 1
    for (int col = thread.lane % LANES_ACROSS; col < cols; col += LANES_ACROSS) {
      T* column = data + strides.at(work.batch, first_row, Map::at(i64(first_col + col)));
#pragma unroll 4
      for (int row = thread.lane / LANES_ACROSS; row < rows; row += WARP_THREADS / LANES_ACROSS)
        column[row * strides.row] = shared_at<T>(buffer + DirectSink::place(row, col));
    }
    __syncwarp();
  }
};

// For a few columns that all the lanes of a row hold. Each lane stores every fourth.
template <class Pass, class T, class Map> struct ReplicatedSink {
  template <class From>
  static DEV void send(T* data, const Strides<Pass::Tile::BATCH_AXES>& strides, int width,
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
          data[strides.at(work.batch, row, Map::at(i64(col)))] = cast<T>(value);
      }
  }
};
