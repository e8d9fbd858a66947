// A pass of the epilogue works through a warp's share of the tile in blocks of 16 rows.
#pragma once
#include "gemm/tile.cuh"
#include "common/view.cuh"

// A lane has `Run` neighbouring columns at a time. That is 2 in the accumulator, and 1 in a pass
// that combines its even and odd columns. With 0, the lanes of a row all have all its columns.
//
// The tile has `TileCols` of the pass's columns, or all of them if they are not `Spread`. Each
// chunk of `ChunkCols` goes through every pass before the next chunk starts.
template <class TileShape, class Accumulator, int Run, int TileCols, int ChunkCols, int Cols,
          bool Spread = true>
struct Pass {
  using Tile = TileShape;
  using Work = typename Tile::Work;
  using Thread = typename Tile::Thread;
  static constexpr int ROWS = Accumulator::WARP_ROWS, COLS = Cols, TILE_COLS = TileCols;
  static constexpr int RUN = Run ? Run : 1, LANES = Run ? Accumulator::ROW_LANES : 1;
  static constexpr int VALUES = 2 * Cols / LANES;
  static constexpr int PARTS = ChunkCols / Cols, ACROSS = TileCols / Cols;
  static constexpr int BLOCKS = Accumulator::MMA_TILES * ACROSS, CHUNKS = BLOCKS / PARTS;
  static constexpr bool SPREAD = Spread;

  // A lane's values of one block, and of one chunk.
  template <class T> using Fragment = Array<T, VALUES>;
  template <class T> using Chunk = Array<T, PARTS * VALUES>;

  // Where value `i` of a fragment lies in its block. A lane has two rows, one in each half.
  static DEV int half(int i) { return i / RUN % 2; }
  static DEV int row_in_block(int lane, int i) { return Accumulator::row(lane, half(i)); }
  static DEV int col_in_block(int lane, int i) {
    return (i / (2 * RUN) * LANES + lane % LANES) * RUN + i % RUN;
  }
  // Which value is the `j`th of a half's.
  static DEV int value(int half, int j) { return (j / RUN * 2 + half) * RUN + j % RUN; }

  // Where a block starts, in the consumer's part of the tile and in the matrix.
  static DEV int local_row(Thread thread, int block) {
    return block / ACROSS * Accumulator::MMA_TILE_ROWS + thread.warp_in_group() * ROWS;
  }
  static DEV int local_col(int block) { return block % ACROSS * COLS; }
  static DEV int first_row(const Work& work, Thread thread, int block) {
    return work.row + thread.first_row() + local_row(thread, block);
  }
  static DEV int first_col(const Work& work, int block) {
    return Spread * work.col * TileCols + local_col(block);
  }

  // Where a lane's first value of a block lies, and the block's first column. The compiler is not
  // told how these relate to other blocks', or it would hold every column's position in a register.
  struct Corner {
    int row, col, first_col;
  };
  static DEV Corner corner(const Work& work, Thread thread, int block) {
    int col = first_col(work, block);
    asm volatile("" : "+r"(col));
    return {first_row(work, thread, block) + row_in_block(thread.lane, 0),
            col + col_in_block(thread.lane, 0), col};
  }

  static DEV bool ends_slab(int chunk) { return (chunk + 1) * PARTS % ACROSS == 0; }

  // `Held` maps the pass's columns to the accumulator's. Registers have no run-time index, so this
  // branches, which in an unrolled loop costs nothing. The `asm` keeps the branches from
  // becoming selects, which would read every register of the tile for each chunk.
  template <class Held, int First = 0, int Count = CHUNKS>
  static DEV Fragment<float> take(const Accumulator& acc, int chunk, int part) {
    if constexpr (Count > 1) {
      constexpr int LOWER = Count / 2;
      if (chunk < First + LOWER) return take<Held, First, LOWER>(acc, chunk, part);
      return take<Held, First + LOWER, Count - LOWER>(acc, chunk, part);
    } else {
      const int block = First * PARTS + part;
      Fragment<float> fragment;
#pragma unroll
      for (int i = 0; i < VALUES; ++i) {
        fragment[i] =
            acc.at(block / ACROSS, half(i), Held::at(local_col(block) + col_in_block(0, i)));
        asm volatile("// chunk %1" : "+f"(fragment[i]) : "n"(First));
      }
      return fragment;
    }
  }

  // The pass that has both columns of each of this one's pairs.
  using Paired = Pass<Tile, Accumulator, 2, 2 * TileCols, 2 * ChunkCols, 2 * Cols, Spread>;
};
