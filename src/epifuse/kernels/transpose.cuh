// With swapped operands, wgmma leaves the product's transpose in the registers. This turns it
// through shared memory, 64 columns at a time, so that every epilogue finds the usual layout.
#pragma once
#include "mainloop.cuh"

template <class Tile, u32 Offset> struct Transposer {
  static constexpr int ROWS = Tile::CONSUMER_ROWS, COLS = 64;
  static constexpr int PITCH = COLS + 4;  // spreads a warp's writes over all the banks

  static DEV float& at(typename Tile::Thread thread, int row, int col) {
    return shared_at<float>(Offset + ((thread.consumer() * ROWS + row) * PITCH + col) * 4);
  }

  template <class Sums, class Accumulator>
  static DEV void run(const Sums& sums, Accumulator& acc, typename Tile::Thread thread) {
    const int first = thread.warp_in_group() * Sums::WARP_ROWS;
    const int pair = thread.lane % Sums::ROW_LANES * 2;
#pragma unroll
    for (int panel = 0; panel < Sums::SLABS; ++panel) {
      sync_warpgroup(thread.consumer());  // a slower warp may still read the panel before
#pragma unroll
      for (int i = 0; i < Sums::SLAB_VALUES; ++i)
        at(thread, Sums::col_of(i) + pair, first + Sums::row(thread.lane, Sums::half_of(i))) =
            sums.values[panel][i];
      sync_warpgroup(thread.consumer());
#pragma unroll
      for (int slab = 0; slab < Accumulator::SLABS; ++slab)
#pragma unroll
        for (int i = 0; i < COLS / 2; i += 2) {
          // A warp that has no rows repeats another's.
          const int row = slab * Sums::SLAB_ROWS + (Tile::LOW ? first % ROWS : first) +
                          Sums::row(thread.lane, Sums::half_of(i));
          const auto values = reinterpret_cast<Pair<float>&>(at(thread, row, Sums::col_of(i) + pair));
          acc.values[slab][panel * COLS / 2 + i] = values.first;
          acc.values[slab][panel * COLS / 2 + i + 1] = values.second;
        }
    }
  }
};
