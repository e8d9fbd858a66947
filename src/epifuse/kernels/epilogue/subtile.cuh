// Epilogue subtiles. The generated epilogue is a series of loops over a warp's share of the
// accumulator, and each loop handles one subtile of 16 rows at a time. This header has the geometry
// of such a loop, which the other epilogue headers take as their `Loop` parameter.
#pragma once

#include "common/fragment.cuh"
#include "common/view.cuh"
#include "gemm/tile.cuh"

// One epilogue loop, whose subtiles are 16 rows by `Cols` columns, numbered row by row.
// - `VectorWidth`: how many adjacent columns a lane holds. That is 2 in the accumulator, and 1 in a
//   loop that combines its even and odd columns. With 0, every lane of a row holds all the columns.
// - `TileCols`: how many of the loop's columns one tile has.
// - `ChunkCols`: the width of a chunk, which is `PARTS` subtiles. Each chunk goes through every
//   loop before the next chunk starts.
// - `Spread`: the columns are spread over the tiles along N. Otherwise each tile has all of them.
template <class TileShape, class Accumulator, int VectorWidth, int TileCols, int ChunkCols,
          int Cols, bool Spread = true>
struct EpilogueLoop {
  using Tile = TileShape;
  using Work = typename Tile::Work;
  using Thread = typename Tile::Thread;
  static constexpr int ROWS = Accumulator::WARP_ROWS, COLS = Cols, TILE_COLS = TileCols;
  static constexpr int VECTOR_WIDTH = VectorWidth ? VectorWidth : 1,
                       LANES = VectorWidth ? Accumulator::ROW_LANES : 1;
  static constexpr int VALUES = 2 * Cols / LANES;
  static constexpr int PARTS = ChunkCols / Cols, ACROSS = TileCols / Cols;
  static constexpr int SUBTILES = Accumulator::MMA_TILES * ACROSS, CHUNKS = SUBTILES / PARTS;
  static constexpr bool SPREAD = Spread;

  // A lane's values of one subtile, and of one chunk.
  template <class T> using Fragment = Array<T, VALUES>;
  template <class T> using Chunk = Array<T, PARTS * VALUES>;

  // Where value `i` of a fragment lies in its subtile. A lane has two rows, one in each half of the
  // 16.
  static DEV int half(int i) { return i / VECTOR_WIDTH % 2; }
  static DEV int row_in_subtile(int lane, int i) { return Accumulator::row(lane, half(i)); }
  static DEV int col_in_subtile(int lane, int i) {
    return (i / (2 * VECTOR_WIDTH) * LANES + lane % LANES) * VECTOR_WIDTH + i % VECTOR_WIDTH;
  }
  // The index in a fragment of the `j`th value of the lane's row in that half.
  static DEV int value(int half, int j) {
    return (j / VECTOR_WIDTH * 2 + half) * VECTOR_WIDTH + j % VECTOR_WIDTH;
  }

  // Where a subtile starts: `local_` within the consumer's part of the tile, `first_` in the
  // matrix.
  static DEV int local_row(Thread thread, int subtile) {
    return subtile / ACROSS * Accumulator::MMA_TILE_ROWS + thread.warp_in_group() * ROWS;
  }
  static DEV int local_col(int subtile) { return subtile % ACROSS * COLS; }
  static DEV int first_row(const Work& work, Thread thread, int subtile) {
    return work.row + thread.first_row() + local_row(thread, subtile);
  }
  static DEV int first_col(const Work& work, int subtile) {
    return Spread * work.col * TileCols + local_col(subtile);
  }

  // The position of a lane's first value in a subtile, and the subtile's first column. The `asm`
  // hides how these relate to other subtiles, or the compiler would hold every column's position in
  // a register.
  struct Corner {
    int row, col, first_col;
  };
  static DEV Corner corner(const Work& work, Thread thread, int subtile) {
    int col = first_col(work, subtile);
    asm volatile("" : "+r"(col));
    return {first_row(work, thread, subtile) + row_in_subtile(thread.lane, 0),
            col + col_in_subtile(thread.lane, 0), col};
  }

  // Whether the chunk is the last one of its rows.
  static DEV bool ends_mma_tile(int chunk) { return (chunk + 1) * PARTS % ACROSS == 0; }

  // Copies one subtile out of the accumulator. `ColumnMap` maps the loop's columns to the
  // accumulator's. Registers cannot be indexed at run time, so this branches on `chunk`, which
  // costs nothing in an unrolled loop. The `asm` keeps the branches from becoming selects, which
  // would read every register of the tile for each chunk.
  template <class ColumnMap, int First = 0, int Count = CHUNKS>
  static DEV Fragment<float> take(const Accumulator& acc, int chunk, int part) {
    if constexpr (Count > 1) {
      constexpr int LOWER = Count / 2;
      if (chunk < First + LOWER) return take<ColumnMap, First, LOWER>(acc, chunk, part);
      return take<ColumnMap, First + LOWER, Count - LOWER>(acc, chunk, part);
    } else {
      const int subtile = First * PARTS + part;
      Fragment<float> fragment;
#pragma unroll
      for (int i = 0; i < VALUES; ++i) {
        fragment[i] = acc.at(subtile / ACROSS, half(i),
                             ColumnMap::at(local_col(subtile) + col_in_subtile(0, i)));
        asm volatile("// chunk %1" : "+f"(fragment[i]) : "n"(First));
      }
      return fragment;
    }
  }

  // The loop that holds two adjacent columns for each column of this one.
  using Paired = EpilogueLoop<Tile, Accumulator, 2, 2 * TileCols, 2 * ChunkCols, 2 * Cols, Spread>;
};
