// Numbers a kernel's work. A unit is what one cluster does at a time: a tile for each CTA of a
// team, and all of K or a slice of it. `plan/tile/grid.py` fills these structs.
#pragma once
#include "gemm/tile.cuh"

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

// For a value that the host does not know.
struct LateDivisor {
  u32 value;

  DEV u32 split(u32& dividend) const {
    const u32 quotient = dividend / value;
    dividend -= quotient * value;
    return quotient;
  }
};

// The order of one matrix's tiles. It crosses a band that is `Width` tiles wide, then steps along
// it, so that the tiles in flight share their operands in L2. In a zig-zag, odd bands go backwards,
// and start on operands that are still there.
template <bool AlongM, u32 Width, class Division = Divisor> struct Raster {
  u32 band_length, whole_bands;
  Division tiles_per_band, last_band_width;

  struct Place {
    u32 down, across;
  };
  static DEV auto of(u32 down, u32 across) {
    const u32 length = AlongM ? down : across, breadth = AlongM ? across : down;
    return Raster<AlongM, Width, LateDivisor>{
        length, breadth / Width, {min(Width, breadth) * length}, {breadth % Width}};
  }

  DEV Place locate(u32 tile) const {
    const u32 band = tiles_per_band.split(tile);
    u32 along;
    if (band < whole_bands) along = tile / Width, tile %= Width;
    else along = last_band_width.split(tile);
    if (Width > 1 && band & 1) along = band_length - 1 - along;
    const u32 sideways = band * Width + tile;
    return AlongM ? Place{along, sideways} : Place{sideways, along};
  }
};

// One phase's steps along K, in shares that differ by at most one step.
struct Depth {
  u32 steps, share_steps, longer_shares;

  DEV int boundary(u32 share) const { return share * share_steps + min(share, longer_shares); }

  // A short phase may have no step left for a slice. That takes one past the end, of zeros.
  DEV StepRange shares(u32 first, u32 end) const {
    return {boundary(first), max(boundary(end), boundary(first) + 1)};
  }
};

// Where a unit's slice of K comes from.
enum class Split {
  NONE,
  CLUSTER,  // the team's place in its cluster
  GLOBAL,   // the last batch axis, along which the result holds the partial sums
  STREAM,   // the unit's number: whole tiles come first, then each slice of all the others in turn
};

template <class TileShape, class Order, Split Mode> struct TileGrid {
  using Tile = TileShape;
  using Team = typename Tile::Team;
  using Groups = typename Tile::Groups;

  u32 all_units, rows, whole_tiles, slices;
  u32 lead;  // the shares that the first slice has beyond one
  Divisor tail_tiles, tiles_per_matrix;
  Order order;
  Divisor batch_sizes[Tile::BATCH_AXES];
  Depth depths[Tile::PHASES];

  // With groups of rows, a matrix is one row of tiles, and only the live ones are numbered. So the
  // kernel ends with those, in whatever order each group has its own.
  DEV u32 units() const {
    if constexpr (Tile::GROUPS_ROWS) return Groups::tiles() * tiles_per_matrix.value;
    else return all_units;
  }

  DEV typename Tile::Work locate(u32 tile) const {
    typename Tile::Work work;
    work.slice = Team::slice();
    work.tail_index = -1;
    if (Mode == Split::STREAM && tile >= whole_tiles) {
      tile -= whole_tiles;
      work.slice = tail_tiles.split(tile);
      work.tail_index = tile;
      tile += whole_tiles;
    }

    u32 matrix = tiles_per_matrix.split(tile);
#pragma unroll
    for (int axis = Tile::BATCH_AXES - 1; axis > 0; --axis) {
      const u32 outer = batch_sizes[axis].split(matrix);
      work.batch[axis] = matrix;
      matrix = outer;
    }
    work.batch[0] = matrix;
    if (Mode == Split::GLOBAL) work.slice = work.batch[Tile::BATCH_AXES - 1];

    const auto move_to = [&](auto place, int first_row, int row_end) {
      work.row = first_row + (place.down * Team::DOWN + Team::rank_m()) * Tile::M;
      work.col = place.across * Team::ACROSS + Team::rank_n();
      work.row_end = row_end;
    };
    if constexpr (Tile::GROUPS_ROWS) {
      const int group = work.batch[0] = Groups::group_of(matrix);
      const u32 top = Groups::first_tile(group), across = tiles_per_matrix.value;
      const auto own = Order::of(Groups::first_tile(group + 1) - top, across);
      move_to(own.locate((matrix - top) * across + tile), Groups::start(group),
              Groups::start(group + 1));
    } else {
      move_to(order.locate(tile), 0, rows);
    }

    const bool whole = Mode == Split::NONE || (Mode == Split::STREAM && work.tail_index < 0);
    const u32 end = work.slice + lead + 1, first = work.slice ? end - 1 : 0;
#pragma unroll
    for (int phase = 0; phase < Tile::PHASES; ++phase) {
      const Depth own = depth(phase, matrix);
      work.k[phase] = whole ? StepRange{0, int(own.steps)} : own.shares(first, end);
    }
    return work;
  }

  // An empty group has one step, of zeros.
  DEV Depth depth(int phase, u32 matrix) const {
    if constexpr (Tile::GROUPS_DEPTH) {
      const u32 steps = max(Groups::first_tile(matrix + 1) - Groups::first_tile(matrix), 1);
      return {steps, steps / slices, steps % slices};
    } else {
      return depths[phase];
    }
  }

  // What a cluster with a fixed share takes next. A long first slice is its last unit, and the
  // clusters that have none share out all the short ones.
  DEV u32 after(u32 unit) const {
    const u32 clusters = Team::clusters(), leaders = tail_tiles.value;
    if (Mode != Split::STREAM || !lead || unit < whole_tiles || clusters <= leaders)
      return unit + clusters;
    return unit < whole_tiles + leaders ? all_units : unit + clusters - leaders;
  }
};
