// Transposes the accumulator of a GEMM with swapped operands, whose main loop leaves the transpose
// of the output tile in registers. Every epilogue then finds the usual layout.
#pragma once

#include "common/fragment.cuh"
#include "gemm/tile.cuh"

// Transposes through shared memory at `Offset`, one patch of `ROWS` by `COLS` at a time.
template <class Tile, u32 Offset> struct Transposer {
  using Thread = typename Tile::Thread;
  static constexpr int ROWS = 32, COLS = 64;  // of a patch
  static constexpr int PITCH = COLS + 4;      // spreads a warp's writes over all the banks
  // The number of consumers whose sums each consumer needs. Each sender hands over one patch at a
  // time.
  static constexpr int SENDERS = Tile::BY_COLUMNS ? Tile::CONSUMERS : 1;
  static constexpr int SENDER_COLS = Tile::N / SENDERS;

  static DEV float& at(int receiver, int sender, int row, int col) {
    const int patch = receiver * SENDERS + sender;
    return shared_at<float>(Offset + ((patch * ROWS + row) * PITCH + col) * 4);
  }

  static DEV void sync(Thread thread) {
    if constexpr (SENDERS > 1) sync_consumers<SENDERS>();
    else sync_warpgroup(thread.consumer());
  }

  template <class Sums, class Accumulator>
  static DEV void run(const Sums& sums, Accumulator& acc, Thread thread) {
    acc = {};  // for the warps that have no rows
#pragma unroll
    for (int col = 0; col < SENDER_COLS; col += COLS)
#pragma unroll
      for (int row = 0; row < Tile::CONSUMER_ROWS; row += ROWS) {
        sync(thread);  // a slower warp may still be reading the previous patch
#pragma unroll
        for (int receiver = 0; receiver < SENDERS; ++receiver)
          write(sums, receiver, row, col, thread);
        sync(thread);
#pragma unroll
        for (int sender = 0; sender < SENDERS; ++sender) read(acc, sender, row, col, thread);
      }
  }

  // Writes the patch at `row` and `col` of the receiver's part of the output tile.
  template <class Sums>
  static DEV void write(const Sums& sums, int receiver, int row, int col, Thread thread) {
    const int to = SENDERS > 1 ? receiver : thread.consumer(), from = thread.consumer() % SENDERS;
    const float* values = sums.values[col / COLS] + (receiver * Tile::CONSUMER_ROWS + row) / 2;
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i)
      if (row + 2 * i < Tile::CONSUMER_ROWS) {
        float& target = at(to, from, Sums::col(thread.lane, i),
                           Sums::first_row(thread) + Sums::down(Sums::half(i)));
        if constexpr (!Sums::HAS_ADJACENT_ROWS) target = values[i];
        else if (!Sums::half(i))
          reinterpret_cast<Pair<float>&>(target) = {values[i], values[i + 2]};
      }
  }

  // Reads the warp's rows of one sender's patch, if the patch has any of them.
  template <class Acc> static DEV void read(Acc& acc, int sender, int row, int col, Thread thread) {
    const int warp_row = thread.warp_in_group() * Acc::WARP_ROWS - row % Acc::MMA_TILE_ROWS;
    if (warp_row < 0 || warp_row >= min(ROWS, Tile::CONSUMER_ROWS - row)) return;
    const int first = (sender * SENDER_COLS + col) / 2;
#pragma unroll
    for (int i = 0; i < COLS / 2; i += 2)
      if (first + i < Acc::MMA_TILE_VALUES) {
        const int down = warp_row + Acc::row(thread.lane, Acc::half(i));
        const auto pair = reinterpret_cast<const Pair<float>&>(
            at(thread.consumer(), sender, down, Acc::col(thread.lane, i)));
        acc.values[row / Acc::MMA_TILE_ROWS][first + i] = pair.first;
        acc.values[row / Acc::MMA_TILE_ROWS][first + i + 1] = pair.second;
      }
  }
};
