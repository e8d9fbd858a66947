// A sink takes a staged block of results to global memory.
#pragma once
#include "block.cuh"
#include "ring.cuh"
#include "tma.cuh"
#include "view.cuh"

// Rotates a warp's staging buffers. One slot holds the same block of every result.
template <int Slots> struct StoreQueue {
  RingPosition<Slots> position;

  DEV u32 acquire() const {
    tma_wait_for_store_reads<Slots - 1>();
    __syncwarp();
    return position.slot;
  }
  DEV void publish() const {
    fence_for_tma();
    __syncwarp();
  }
  DEV void commit() {
    tma_commit_stores();
    position.advance();
  }
  // Shared memory must outlive the copies that read it.
  DEV void drain() const { tma_wait_for_store_reads<0>(); }
};

template <class Block, class T, int Slots, u32 Offset>
struct TmaSink : Staging<Block, T, Slots, Offset> {
  using Tile = typename Block::Tile;

  static DEV void send(const TensorMap& map, const typename Tile::Work& work,
                       typename Tile::Thread thread, int block, u32 slot) {
    const int row = work.row + thread.first_row() + Block::row(thread, block);
    const Box<Tile::BATCH_AXES> box{map, work.col + Block::col(block), row, work.batch};
    if (elect_lane()) tma_store(box, TmaSink::buffer(thread, slot));
  }
};

// Predicated stores, for any strides and alignment. Neighbouring lanes take neighbouring columns.
template <class Block, class T, int Slots, u32 Offset>
struct DirectSink : Staging<Block, T, Slots, Offset> {
  using Tile = typename Block::Tile;

  static DEV void send(T* data, const Strides<Tile::BATCH_AXES>& strides,
                       const typename Tile::Work& work, typename Tile::Thread thread, int block,
                       u32 slot) {
    constexpr int LANES_ACROSS = Block::COLS < WARP_THREADS ? Block::COLS : WARP_THREADS;
    const int first_row = work.row + thread.first_row() + Block::row(thread, block);
    const int first_col = work.col + Block::col(block);
    const int rows = min(Block::ROWS, work.row_end - first_row);
    const int cols = min(Block::COLS, work.col_end - first_col);
    const u32 buffer = DirectSink::buffer(thread, slot);
    data += strides.of_matrix(work.batch) + first_row * strides.row + first_col * strides.col;
#pragma unroll 1
    for (int col = thread.lane % LANES_ACROSS; col < cols; col += LANES_ACROSS)
#pragma unroll 4
      for (int row = thread.lane / LANES_ACROSS; row < rows; row += WARP_THREADS / LANES_ACROSS)
        data[row * strides.row + col * strides.col] =
            shared_at<T>(buffer + DirectSink::place(row, col));
    __syncwarp();
  }
};
