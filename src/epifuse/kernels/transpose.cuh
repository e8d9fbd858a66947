// With swapped operands, wgmma leaves the product's transpose in the registers. This turns it
// through shared memory, a patch at a time, so that every epilogue finds the usual layout.
#pragma once
#include "mainloop.cuh"

template <class Tile, u32 Offset> struct Transposer {
  using Thread = typename Tile::Thread;
  static constexpr int ROWS = 32, COLS = 64;  // of a patch
  static constexpr int PITCH = COLS + 4;      // spreads a warp's writes over all the banks

  static DEV float& at(Thread thread, int row, int col) {
    return shared_at<float>(Offset + ((thread.consumer() * ROWS + row) * PITCH + col) * 4);
  }

  template <class Sums, class Accumulator>
  static DEV void run(const Sums& sums, Accumulator& acc, Thread thread) {
    acc = {};  // for the warps that have no rows
#pragma unroll
    for (int col = 0; col < Tile::N; col += COLS)
#pragma unroll
      for (int row = 0; row < Tile::CONSUMER_ROWS; row += ROWS) {
        sync_warpgroup(thread.consumer());  // a slower warp may still read the patch before
        write(sums, row, col, thread);
        sync_warpgroup(thread.consumer());
        read(acc, row, col, thread);
      }
  }

  template <class Sums> static DEV void write(const Sums& sums, int row, int col, Thread thread) {
    const int own_col = thread.warp_in_group() * Sums::WARP_ROWS;
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i)
      if (row / 2 + i < Sums::SLAB_VALUES)
        at(thread, Sums::col(thread.lane, i), own_col + Sums::row(thread.lane, Sums::half(i))) =
            sums.values[col / COLS][row / 2 + i];
  }

  template <class Acc> static DEV void read(Acc& acc, int row, int col, Thread thread) {
    const int own_row = thread.warp_in_group() * Acc::WARP_ROWS - row % Acc::SLAB_ROWS;
    if (own_row < 0 || own_row >= min(ROWS, Tile::CONSUMER_ROWS - row)) return;
#pragma unroll
    for (int i = 0; i < COLS / 2; i += 2)
      if (col / 2 + i < Acc::SLAB_VALUES) {
        const auto pair = reinterpret_cast<const Pair<float>&>(
            at(thread, own_row + Acc::row(thread.lane, Acc::half(i)), Acc::col(thread.lane, i)));
        acc.values[row / Acc::SLAB_ROWS][col / 2 + i] = pair.first;
        acc.values[row / Acc::SLAB_ROWS][col / 2 + i + 1] = pair.second;
      }
  }
};
