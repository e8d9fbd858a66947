// How a consumer reads the block scales of 8-bit operands, one step at a time. An operand's
// `Source` is a `StageScales`. Where the producer's warps gather rows and cannot copy scales, it is
// a `BlockGrid`, which the consumer reads from global memory. Every reader has these members:
// - `read(step, slot)` returns that step's scales. If their type has `READS_LATE`, it loads them
//   as they are needed, which must be before the stage is released and before the next step's read.
// - `stream` is the `ScaleStream` of a `BlockGrid`, which `refill_streams` keeps supplied.
#pragma once

#include "gemm/stage_scales.cuh"

// The stream of a reader that has nothing to fetch.
using NoStream = ScaleStream<Absent, SCALED_STEP, 1>;

// Prepares the streams of the rows and of the columns for the `step` that is `count` steps after
// their first. Both share a branch, or the second would wait for the loads of the first.
template <class Rows, class Cols>
DEV void refill_streams(Rows& rows, Cols& columns, int step, u32 count) {
  const auto refill = [&](auto&... streams) {
    (streams.take_prefetched(), ...);
    (streams.prefetch_after(step), ...);
  };
  if (count % Rows::LANES == 0) refill(rows, columns);
  else if (count % Cols::LANES == 0) refill(columns);
}

// The scales of a thread's rows of `Sums`, whose first row is row `start` of the operand's tile.
template <class Source, class Sums> struct RowScales {
  using Stream = ScaleStream<Source, SCALED_STEP, 2 * Sums::MMA_TILES>;
  Stream stream;

  struct Values {
    typename Stream::Words words;

    DEV float at(int mma_tile, int half) const {
      return value_or(words.at(2 * mma_tile + half, 0), 1);
    }
  };

  template <class Thread>
  DEV RowScales(const Source& grid, int first_step, Thread thread, int start)
      : stream(grid, first_step, thread.lane,
               [&](int index) { return start + Sums::first_row(thread) + Sums::down(index); }) {}

  DEV Values read(int step, u32) const { return {stream.for_step(step)}; }
};

template <ScalesOf Kind, int Count, int Granule, u32 Offset, u32 Pitch, class Sums>
struct RowScales<StageScales<Kind, Count, Granule, Offset, Pitch>, Sums> {
  using Source = StageScales<Kind, Count, Granule, Offset, Pitch>;
  static constexpr int HALVES = Kind == ScalesOf::ROWS ? 2 : 1;
  NoStream stream;
  u32 addresses[Sums::MMA_TILES];  // of the thread's scales in the first stage

  struct Values {
    Array<float, HALVES> scales[Sums::MMA_TILES];

    DEV float at(int mma_tile, int half) const { return scales[mma_tile][half % HALVES]; }
  };

  template <class Thread> DEV RowScales(Source, int, Thread thread, int start) {
#pragma unroll
    for (int i = 0; i < Sums::MMA_TILES; ++i) {
      const u32 span = start + i * Sums::MMA_TILE_ROWS + thread.warp_in_group() * SCALE_SPAN;
      addresses[i] = Source::address(0, HALVES == 2 ? span + thread.lane / 4 * 2 : span / Granule);
    }
  }

  DEV Values read(int, u32 slot) const {
    Values values;
#pragma unroll
    for (int i = 0; i < Sums::MMA_TILES; ++i)
      values.scales[i] = load_floats<HALVES>(addresses[i] + slot * Pitch);
    return values;
  }
};

// A step's scales of a consumer's columns, if they are so few that every lane holds them all. Like
// every read of columns, it gives the scales of a lane's four columns in the span at `col`.
template <int Count, int Granule> struct HeldScales {
  static constexpr bool READS_LATE = false;
  Array<float, Count> scales;

  DEV Array<float, 4> at(int col) const {
    const float scale = scales[col / Granule];
    return {scale, scale, scale, scale};
  }
};

// The scales of `Cols` columns, the first of which is column `start` of the operand's tile. Each
// `Source::GRANULE` adjacent columns share a scale, and the warp holds one scale for each such
// granule, spread over its lanes.
template <class Source, int Cols> struct ColumnScales {
  static constexpr int GRANULE = Source::GRANULE, COUNT = (Cols + GRANULE - 1) / GRANULE;
  static constexpr int LANES = COUNT <= WARP_THREADS ? 4 : 1, HOLDERS = WARP_THREADS / LANES;
  using Stream = ScaleStream<Source, SCALED_STEP, (COUNT + HOLDERS - 1) / HOLDERS, LANES>;
  Stream stream;
  const int lane;

  struct Shuffled {
    static constexpr bool READS_LATE = true;
    const ColumnScales* owner;
    int step;

    DEV Array<float, 4> at(int col) const {
      Array<float, 4> scales;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int cell = col + i / 2 * 8, granule = (cell + owner->lane % 4 * 2 + i % 2) / GRANULE;
        scales[i] = value_or(owner->stream.from_holder(step, granule, cell / GRANULE / HOLDERS), 1);
      }
      return scales;
    }
  };

  DEV ColumnScales(const Source& grid, int first_step, int lane, int start)
      : stream(grid, first_step, lane,
               [&](int index) {
                 return start + min((index * HOLDERS + lane / LANES) * GRANULE, Cols - 1);
               }),
        lane(lane) {}

  DEV auto read(int step, u32) const {
    if constexpr (GRANULE >= 32) {
      HeldScales<COUNT, GRANULE> held;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) held.scales[i] = value_or(stream.from_holder(step, i, 0), 1);
      return held;
    } else {
      return Shuffled{this, step};
    }
  }
};

template <ScalesOf Kind, int Count, int Granule, u32 Offset, u32 Pitch, int Cols>
struct ColumnScales<StageScales<Kind, Count, Granule, Offset, Pitch>, Cols> {
  using Source = StageScales<Kind, Count, Granule, Offset, Pitch>;
  static constexpr bool BY_COLUMN = Kind == ScalesOf::COLUMNS;
  NoStream stream;
  const u32 address;  // of the lane's first scale in the first stage

  struct InStage {
    static constexpr bool READS_LATE = true;
    u32 address;

    DEV Array<float, 4> at(int col) const { return load_floats<4>(address + col * 4); }
  };

  DEV ColumnScales(Source, int, int lane, int start)
      : address(Source::address(0, BY_COLUMN ? start + lane % 4 * 4 : start / Granule)) {}

  DEV auto read(int, u32 slot) const {
    u32 first = address + slot * Pitch;
    if constexpr (BY_COLUMN) {
      pin(first);
      return InStage{first};
    } else {
      // A consumer's granules are aligned for wide loads only if it has all of the tile's.
      constexpr int HELD = (Cols + Granule - 1) / Granule;
      constexpr int WIDTH = HELD != Count || HELD % 2 ? 1 : HELD % 4 ? 2 : 4;
      Array<Array<float, WIDTH>, HELD / WIDTH> vectors;
#pragma unroll
      for (int i = 0; i < HELD / WIDTH; ++i) vectors[i] = load_floats<WIDTH>(first + i * WIDTH * 4);
      return bit_cast<HeldScales<HELD, Granule>>(vectors);
    }
  }
};
