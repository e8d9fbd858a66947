// A scheduler hands out Work through `next`. The loader and each consumer run their own copy, and
// all see the same sequence. The first `next` runs before `wait_for_previous_kernel`, so a
// scheduler that reads global memory must call that itself.
#pragma once
#include "tile.cuh"

// Division by multiplication, for dividends below 2^31. The host finds the multiplier and shift.
struct Divisor {
  u32 value, multiplier, shift;

  // Returns the quotient, and leaves the remainder in `dividend`.
  DEV u32 split(u32& dividend) const {
    const u32 quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    dividend -= quotient * value;
    return quotient;
  }
};

// Numbers the clusters' tiles. It walks down a band of rows, then along it, so that the tiles in
// flight share their operands in L2. Odd bands go backwards, and start on columns still there.
template <class Tile> struct BandedGrid {
  u32 tiles, rows, k_steps, tiles_across, whole_bands;
  Divisor tiles_per_matrix, tiles_per_band, band_height, last_band_height;
  Divisor batch_sizes[Tile::BATCH_AXES];

  DEV typename Tile::Work locate(u32 tile) const {
    typename Tile::Work work;
    u32 matrix = tiles_per_matrix.split(tile);
#pragma unroll
    for (int axis = Tile::BATCH_AXES - 1; axis > 0; --axis) {
      const u32 outer = batch_sizes[axis].split(matrix);
      work.batch[axis] = matrix;
      matrix = outer;
    }
    work.batch[0] = matrix;

    const u32 band = tiles_per_band.split(tile);
    const u32 along = (band < whole_bands ? band_height : last_band_height).split(tile);
    const u32 down = band * band_height.value + tile;
    const u32 across = band & 1 ? tiles_across - 1 - along : along;
    work.row = (down * Tile::CLUSTER_M + Tile::rank_m()) * Tile::M;
    work.col = across * Tile::CLUSTER_N + Tile::rank_n();
    work.row_end = rows;
    work.slice = work.k_begin = 0;
    work.k_end = k_steps;
    return work;
  }
};

// Cluster c of G takes tiles c, c + G, and so on.
template <class Tile> struct StaticPersistentScheduler {
  const BandedGrid<Tile>& grid;
  u32 tile = blockIdx.x / Tile::CLUSTER;

  DEV bool next(typename Tile::Work& work) {
    if (tile >= grid.tiles) return false;
    work = grid.locate(tile);
    tile += gridDim.x / Tile::CLUSTER;
    return true;
  }
};
