// Epilogue reductions along the rows or the columns of a tile. Values are combined in a fixed
// order, so results are reproducible bit for bit. A reduction that spans several tiles either
// stores partial results for a later kernel, or exchanges them (`epilogue/row_exchange.cuh`).
#pragma once

#include "common/reducers.cuh"
#include "epilogue/subtile.cuh"

constexpr int gcd(int x, int y) { return x ? gcd(y % x, x) : y; }

// Reduces along rows: over each `Group` adjacent columns of a chunk or, if `Group` is 0, over all
// the columns that are added. A reducer's rounding may depend on how many columns it takes at a
// time, so that number, `SEGMENT`, always divides `Stride`.
template <class Loop, class Reducer, int Group, int Stride = Loop::COLS> struct RowReduction {
  using State = Reducer;
  using T = typename Reducer::Value;
  using Work = typename Loop::Work;
  using Thread = typename Loop::Thread;
  static constexpr int GROUPS = Group ? Loop::PARTS * Loop::COLS / Group : 1;
  static constexpr int SEGMENT = gcd(gcd(Group, Stride), Loop::COLS);
  Reducer states[2][GROUPS];  // for each of the lane's two rows

  // Adds the subtile that is that `part` of its chunk.
  DEV void add(int part, const Array<T, Loop::VALUES>& fragment) {
#pragma unroll
    for (int col = 0; col < Loop::COLS; col += SEGMENT)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Array<T, SEGMENT / Loop::LANES> values;
#pragma unroll
        for (int j = 0; j < SEGMENT / Loop::LANES; ++j)
          values[j] = fragment[Loop::value(half, col / Loop::LANES + j)];
        states[half][Group ? (part * Loop::COLS + col) / max(Group, 1) : 0].add(values);
      }
  }

  // Merges the states of the lanes that share a row, after which each of them can call `at`.
  DEV void finish() {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) merge_lanes<Loop::LANES, 1>(states[i % 2][i / 2]);
  }

  DEV T at(int half, int col) const {
    return states[half][col / Reducer::KEEP].result(col % Reducer::KEEP);
  }

  // Stores this tile's partial result of each row of an MMA tile for a later kernel, and resets the
  // states. `tiles` is the number of tiles along N.
  DEV void store_rows(T* partials, const Strides<Loop::Tile::BATCH_AXES>& strides, int tiles,
                      const Work& work, Thread thread, int subtile) {
    finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Loop::first_row(work, thread, subtile) +
                      Loop::row_in_subtile(thread.lane, Loop::value(half, 0));
      if (row < work.row_end && work.col < tiles && thread.lane % 4 == 0)
#pragma unroll
        for (int rank = 0; rank < Reducer::KEEP; ++rank)
          partials[strides.at(work.batch, row, work.col * Reducer::KEEP + rank)] = at(half, rank);
      states[half][0] = Reducer();
    }
  }

  // Stores the warp's partial result of a reduction over both axes, for a later kernel.
  DEV void store_total(T* partials, const Strides<Loop::Tile::BATCH_AXES>& strides, int tiles,
                       const Work& work, Thread thread) {
    Reducer total = states[0][0];
    total.merge(states[1][0]);
    merge_lanes<WARP_THREADS, 1>(total);
    const int row = work.row + thread.first_row(),
              col = work.col * WARPGROUP_WARPS + thread.warp_in_group();
    if (row < work.row_end && work.col < tiles && thread.lane == 0)
      partials[strides.at(work.batch, row / Loop::Tile::CONSUMER_ROWS, col)] = total.result(0);
  }
};

// Reduces down the columns of a consumer's rows. Each warp keeps its states in shared memory at
// `Offset`, `store` merges the warps, and a later kernel merges the consumers.
template <class Loop, class Reducer, u32 Offset, u32 ConsumerBytes> struct ColumnReduction {
  using T = typename Reducer::Value;
  using Thread = typename Loop::Thread;
  static constexpr int COLS = Loop::VALUES / 2, DOWN = WARP_THREADS / Loop::LANES;

  static DEV Reducer& at(Thread thread, int warp, int col) {
    const u32 index = warp * Loop::TILE_COLS + col;
    return shared_at<Reducer>(Offset + thread.consumer() * ConsumerBytes + index * sizeof(Reducer));
  }

  // Reduces the lane's two rows of a subtile. Unless the subtile is `Whole`, only its first `rows`
  // count.
  template <bool Whole>
  static DEV auto reduce_lane_rows(Thread thread, int rows,
                                   const Array<T, Loop::VALUES>& fragment) {
    Array<Reducer, COLS> states;
#pragma unroll
    for (int j = 0; j < COLS; ++j) {
      const auto term = [&](int half) {
        const int i = Loop::value(half, j);
        return Whole || Loop::row_in_subtile(thread.lane, i) < rows ? fragment[i]
                                                                    : Reducer::padding();
      };
      // The compiler would keep an addition to 0, since that changes -0.
      if constexpr (same_type<Reducer, Sum<T>>) states[j].total = term(0) + term(1);
      else states[j].add(Array<T, 2>{term(0), term(1)});
    }
    return states;
  }

  static DEV void add(const typename Loop::Work& work, Thread thread, int subtile,
                      const Array<T, Loop::VALUES>& fragment) {
    const int rows = work.row_end - Loop::first_row(work, thread, subtile);
    Array<Reducer, COLS> states;
    if (rows >= Loop::ROWS) {
      states = reduce_lane_rows<true>(thread, rows, fragment);
    } else {
      keep_order();  // so that this stays a branch, and whole subtiles pay for no selects
      states = reduce_lane_rows<false>(thread, rows, fragment);
    }
    auto scattered = reduce_scatter_lanes<DOWN, Loop::LANES>(thread.lane, states);
    const int share = thread.lane / Loop::LANES * COLS;
    if (share % DOWN && COLS < DOWN) return;
#pragma unroll
    for (int j = 0; j < (COLS + DOWN - 1) / DOWN; ++j) {
      const int col = Loop::col_in_subtile(thread.lane, Loop::value(0, u32(share) / DOWN + j));
      Reducer& shared = (&at(thread, thread.warp_in_group(), col))[Loop::local_col(subtile)];
      if (subtile >= Loop::ACROSS) scattered[j].merge(shared);
      shared = scattered[j];
    }
  }

  static DEV void store(T* partials, const Strides<Loop::Tile::BATCH_AXES>& strides, int width,
                        const typename Loop::Work& work, Thread thread) {
    sync_warpgroup(thread.consumer());
    const int row = work.row + thread.first_row(), first_col = Loop::first_col(work, 0);
    if (row >= work.row_end) return;
    for (int col = thread.in_group(); col < min(Loop::TILE_COLS, width - first_col);
         col += WARPGROUP_THREADS) {
      Reducer state = at(thread, 0, col);
#pragma unroll
      for (int warp = 1; warp < WARPGROUP_WARPS; ++warp) state.merge(at(thread, warp, col));
      partials[strides.at(work.batch, row / Loop::Tile::CONSUMER_ROWS, first_col + col)] =
          state.result(0);
    }
  }
};
