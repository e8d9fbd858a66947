// Maps a work unit's number to its tile and its range of K. A unit is what one cluster does at a
// time: one tile for each CTA of a multicast group, over all of K or over one slice of it. The
// schedulers hand out the numbers, and `plan/tile/grid.py` fills these structs.
#pragma once

#include "gemm/tile.cuh"

// Division by multiplication, like CUTLASS's `FastDivmod`, for dividends below 2^31. The host
// computes the multiplier and the shift.
struct Divisor {
  u32 value, multiplier, shift;

  // Returns the quotient, and leaves the remainder in `dividend`.
  DEV u32 divmod(u32& dividend) const {
    const u32 quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    dividend -= quotient * value;
    return quotient;
  }
};

// The same interface as `Divisor`, for a value that the host does not know.
struct PlainDivisor {
  u32 value;

  DEV u32 divmod(u32& dividend) const {
    const u32 quotient = dividend / value;
    dividend -= quotient * value;
    return quotient;
  }
};

// The rasterization order of one matrix's tiles. Tiles are numbered across a band that is `Width`
// tiles wide and then along it, so that the tiles in flight share their operands in L2. Bands run
// along M if `AlongM`, and otherwise along N. Odd bands run backwards, so that they start on
// operands that are still in L2.
template <bool AlongM, u32 Width, class Division = Divisor> struct Raster {
  u32 band_length, whole_bands;
  Division tiles_per_band, last_band_width;

  struct Coord {
    u32 down, across;
  };
  // Builds the order of a matrix of `down` by `across` tiles on the device, for a group of rows.
  static DEV auto of(u32 down, u32 across) {
    const u32 length = AlongM ? down : across, breadth = AlongM ? across : down;
    return Raster<AlongM, Width, PlainDivisor>{
        length, breadth / Width, {min(Width, breadth) * length}, {breadth % Width}};
  }

  DEV Coord locate(u32 tile) const {
    const u32 band = tiles_per_band.divmod(tile);
    u32 along;
    if (band < whole_bands) along = tile / Width, tile %= Width;
    else along = last_band_width.divmod(tile);
    if (Width > 1 && band & 1) along = band_length - 1 - along;
    const u32 sideways = band * Width + tile;
    return AlongM ? Coord{along, sideways} : Coord{sideways, along};
  }
};

// One phase's steps along K, divided into slices for split-K. Each slice has `slice_steps` steps,
// and the first `longer_slices` have one more. The last slice ends with K, and so may have fewer.
struct KSteps {
  u32 steps, slice_steps, longer_slices;

  DEV int start(u32 slice) const { return slice * slice_steps + min(slice, longer_slices); }

  // A short phase may have no step left for a slice, which then takes one step past the end of K,
  // where TMA loads zeros.
  DEV StepRange of_slice(u32 slice) const {
    return {start(slice), max(min(start(slice + 1), int(steps)), start(slice) + 1)};
  }
};

// The split-K mode, which says where a unit's slice of K comes from.
enum class Split {
  NONE,
  CLUSTER,  // the multicast group's position in its cluster
  GLOBAL,   // the last batch axis, along which the result holds the partial sums
  STREAM,   // the unit's number: whole tiles come first, then the remaining tiles slice by slice
};

// All the work of one launch. `Order` is a `Raster`. Under stream-K, the first `whole_tiles` tiles
// are not split, and each of the `tail_tiles` of the last wave is split into `slices`.
template <class TileShape, class Order, Split Mode> struct TileGrid {
  using Tile = TileShape;
  using Multicast = typename Tile::Multicast;
  using Groups = typename Tile::Groups;

  u32 all_units, rows, whole_tiles, slices;
  u32 long_slices;  // if a tail tile's last slice is short, the number of all the other slices
  u32 streams_b;    // whether B is read only once, and so should not displace A from L2
  Divisor tail_tiles, tiles_per_matrix;
  Order order;
  Divisor batch_sizes[Tile::BATCH_AXES];
  KSteps k_steps[Tile::PHASES];

  // The number of units. When groups divide the rows, each row of tiles counts as a matrix, and
  // only the rows of tiles that belong to a group are numbered. Each group is rasterized
  // separately.
  DEV u32 units() const {
    if constexpr (Tile::GROUPS_ROWS) return Groups::tiles() * tiles_per_matrix.value;
    else return all_units;
  }

  // This CTA's work in the unit whose number is `tile`.
  DEV typename Tile::Work locate(u32 tile) const {
    typename Tile::Work work;
    work.slice = Multicast::slice();
    work.tail_index = -1;
    if (Mode == Split::STREAM && tile >= whole_tiles) {
      tile -= whole_tiles;
      work.slice = tail_tiles.divmod(tile);
      work.tail_index = tile;
      tile += whole_tiles;
    }

    u32 matrix = tiles_per_matrix.divmod(tile);
#pragma unroll
    for (int axis = Tile::BATCH_AXES - 1; axis > 0; --axis) {
      const u32 outer = batch_sizes[axis].divmod(matrix);
      work.batch[axis] = matrix;
      matrix = outer;
    }
    work.batch[0] = matrix;
    if (Mode == Split::GLOBAL) work.slice = work.batch[Tile::BATCH_AXES - 1];

    const auto move_to = [&](auto place, int first_row, int row_end) {
      work.row = first_row + (place.down * Multicast::DOWN + Multicast::rank_m()) * Tile::M;
      work.col = place.across * Multicast::ACROSS + Multicast::rank_n();
      work.row_end = row_end;
    };
    if constexpr (Tile::GROUPS_ROWS) {
      const int group = work.batch[0] = Groups::group_of(matrix);
      const u32 first_tile_row = Groups::first_tile(group), across = tiles_per_matrix.value;
      const auto group_order = Order::of(Groups::first_tile(group + 1) - first_tile_row, across);
      move_to(group_order.locate((matrix - first_tile_row) * across + tile), Groups::start(group),
              Groups::start(group + 1));
    } else {
      move_to(order.locate(tile), 0, rows);
    }

    const bool whole = Mode == Split::NONE || (Mode == Split::STREAM && work.tail_index < 0);
#pragma unroll
    for (int phase = 0; phase < Tile::PHASES; ++phase) {
      const KSteps phase_steps = k_steps_of(phase, matrix);
      if constexpr (Tile::GROUPS_STEPS) {
        // The steps count from the start of K, and an empty group or slice has none.
        const int first = Groups::first_tile(matrix);
        work.k[phase] = {first + phase_steps.start(work.slice),
                         first + phase_steps.start(work.slice + 1)};
      } else {
        work.k[phase] =
            whole ? StepRange{0, int(phase_steps.steps)} : phase_steps.of_slice(work.slice);
      }
    }
    return work;
  }

  // The steps along K of one phase. With `GROUPS_DEPTH`, an empty group has one step, of zeros.
  DEV KSteps k_steps_of(int phase, u32 matrix) const {
    if constexpr (Tile::GROUPS_DEPTH || Tile::GROUPS_STEPS) {
      const u32 steps =
          max(Groups::first_tile(matrix + 1) - Groups::first_tile(matrix), int(Tile::GROUPS_DEPTH));
      if (Mode == Split::NONE && Tile::GROUPS_STEPS) return {steps, steps, 0};
      return {steps, steps / slices, steps % slices};
    } else {
      return k_steps[phase];
    }
  }

  // The unit that a cluster takes after `unit` under static persistent scheduling. A long slice of
  // a stream-K tile is its cluster's last unit, and the clusters without one share out all the
  // short slices.
  DEV u32 after(u32 unit) const {
    const u32 clusters = Multicast::clusters();
    if (Mode != Split::STREAM || unit < whole_tiles || clusters <= long_slices)
      return unit + clusters;
    return unit < whole_tiles + long_slices ? all_units : unit + clusters - long_slices;
  }
};
