// Groups of rows, or of steps along K, whose ends only the GPU knows. Runs on sm_80 and later.
#pragma once

#include "common/sync.cuh"
#include "common/view.cuh"

enum class Divided { NOTHING, ROWS, DEPTH };

struct NoGroups {
  static constexpr Divided DIVIDED = Divided::NOTHING;

  DEV void fill(int) const {}
};

// Over the lanes before this one.
template <class Join> DEV int joined_before(int own, int lane, Join join) {
#pragma unroll
  for (int distance = 1; distance < WARP_THREADS; distance *= 2) {
    const int other = __shfl_up_sync(ALL_LANES, own, distance);
    if (lane >= distance) own = join(own, other);
  }
  own = __shfl_up_sync(ALL_LANES, own, 1);
  return lane ? own : 0;
}

// Each CTA's copy of where the groups start, in rows and in tiles of `TileRows`. An end that falls
// or overruns is clamped here, so nothing else needs to check.
template <Divided What, class Index, int Capacity, int TileRows, u32 Offset> struct GroupTable {
  static constexpr Divided DIVIDED = What;
  static constexpr int PER_LANE = Capacity / WARP_THREADS;

  const Index* offsets;
  i64 stride;
  int groups, length;

  static DEV int& start(int group) { return shared_at<int>(Offset + 4 * group); }
  static DEV int& first_tile(int group) { return start(Capacity + 1 + group); }
  static DEV int live_rows() { return start(Capacity); }
  static DEV int tiles() { return first_tile(Capacity); }

  // By one warp, before the CTA's first barrier.
  DEV void fill(int lane) const {
    const int first = lane * PER_LANE;
    int ends[PER_LANE], end = 0, tiles = 0;
#if __CUDA_ARCH__ == 900
    wait_for_previous_kernel();
#endif
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const Index given = offsets[min(first + i, groups - 1) * stride];
      ends[i] = end = max(end, int(min(max(given, Index(0)), Index(length))));
    }
    end = joined_before(end, lane, [](int x, int y) { return max(x, y); });
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      tiles += (max(ends[i] - end, 0) + TileRows - 1) / TileRows;
      start(first + i + 1) = end = max(end, ends[i]);
      ends[i] = tiles;
    }
    tiles = joined_before(tiles, lane, [](int x, int y) { return x + y; });
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) first_tile(first + i + 1) = tiles + ends[i];
    if (lane == 0) start(0) = first_tile(0) = 0;
  }

  // Along K, a tile is a step. A group's first step is the short one, and those past its end are
  // empty.
  static DEV int step_start(int group, int step) {
    const int steps_left = first_tile(group + 1) - first_tile(group) - step;
    return max(start(group + 1) - max(steps_left, 0) * TileRows, start(group));
  }

  // Of a live tile. That is the last group that starts by then, since any others are empty.
  static DEV int group_of(int tile) {
    int group = 0;
#pragma unroll
    for (int span = Capacity / 2; span; span /= 2)
      if (first_tile(group + span) <= tile) group += span;
    return group;
  }
};

// Calls `label(row, group)` for a CTA's `Rows`, with -1 past the last group. A tile is one row.
template <int Rows, class Table, class Label> DEV void label_rows(const Table& table, Label label) {
  if (threadIdx.x < WARP_THREADS) table.fill(threadIdx.x);
  __syncthreads();
  const int first = blockIdx.x * Rows;
  for (int row = first + threadIdx.x; row < min(first + Rows, table.length); row += blockDim.x)
    label(row, row < Table::live_rows() ? Table::group_of(row) : -1);
}
