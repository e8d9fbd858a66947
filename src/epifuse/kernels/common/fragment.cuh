// The accumulator fragment: which element of an output tile each register of a thread holds. It is
// the contract between a main loop, which fills the registers, and the epilogue, which reads them.
#pragma once

#include "common/base.cuh"

// The compiler does not know that wgmma is asynchronous. Pinning a register keeps the compiler from
// moving its reads and writes past a fence or a wait.
DEV void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEV void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEV void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEV void pin(u64& value) { asm volatile("" : "+l"(value)::"memory"); }

// A warpgroup's accumulator, in wgmma's layout: `MmaTiles` MMA tiles of 64 rows by `Cols` columns.
// Each warp has 16 rows of each MMA tile, laid out as `mma.sync` lays out its accumulators.
template <int MmaTiles, int Cols, class T = float> struct WgmmaAccumulator {
  static constexpr int MMA_TILE_ROWS = 64, WARP_ROWS = 16, ROW_LANES = 4;
  static constexpr int MMA_TILES = MmaTiles, COLS = Cols, MMA_TILE_VALUES = Cols / 2;
  static constexpr bool HAS_ADJACENT_ROWS = false;  // whether a lane's two rows are neighbors
  T values[MMA_TILES][MMA_TILE_VALUES];

  // A lane has one row in each half of its warp's 16 rows, and two columns of every eight.
  static DEV int row(int lane, int half) { return lane / ROW_LANES + half * 8; }
  // `first_row` is a thread's first row, and `down` is how far below that its row of that `index`
  // lies.
  template <class Thread> static DEV int first_row(Thread thread) {
    return thread.warp_in_group() * WARP_ROWS + row(thread.lane, 0);
  }
  static DEV int down(int index) { return index / 2 * MMA_TILE_ROWS + row(0, index % 2); }
  // The value in the lane's row of that `half`. `col` is the column that the row's first lane holds
  // in the same register.
  DEV T at(int mma_tile, int half, int col) const {
    return values[mma_tile][col / 8 * 4 + half * 2 + col % 2];
  }
  // The inverse of `at`: the half and the column of the register at `index` in an MMA tile.
  static DEV int half(int index) { return index / 2 % 2; }
  static DEV int col(int lane, int index) {
    return index / 4 * 8 + lane % ROW_LANES * 2 + index % 2;
  }

  // The same registers without the last MMA tile, for a tile whose group ends before those rows.
  DEV auto& without_last_mma_tile() {
    return reinterpret_cast<WgmmaAccumulator<MmaTiles - 1, Cols, T>&>(*this);
  }

  DEV void pin() {
#pragma unroll
    for (int mma_tile = 0; mma_tile < MMA_TILES; ++mma_tile)
#pragma unroll
      for (int index = 0; index < MMA_TILE_VALUES; ++index) ::pin(values[mma_tile][index]);
  }
};

// The same registers as `Sums`, for a left operand whose rows reach the MMA in another order. Each
// `Run` adjacent rows go to the same lane of `Run / 2` warps, two rows to each.
template <class Sums, int Run> struct InterleavedAccumulator : Sums {
  static constexpr bool HAS_ADJACENT_ROWS = true;

  static DEV auto& of(Sums& sums) { return static_cast<InterleavedAccumulator&>(sums); }
  static DEV auto& of(const Sums& sums) { return static_cast<const InterleavedAccumulator&>(sums); }

  template <class Thread> static DEV int first_row(Thread thread) {
    const int warp = thread.warp_in_group(), warps = Run / 2;
    return (warp / warps * 8 + thread.lane / Sums::ROW_LANES) * Run + warp % warps * 2;
  }
  static DEV int down(int index) { return index / 2 * Sums::MMA_TILE_ROWS + index % 2; }
};
