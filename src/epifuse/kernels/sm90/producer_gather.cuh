// The gathering producer, for an A whose rows an index picks. Hopper's TMA cannot gather, so the
// producer's spare warps copy the rows with `cp.async`, into the layout that TMA would have
// written.
#pragma once

#include "ptx/cp_async.cuh"
#include "sm90/producer_tma.cuh"

// One thread's share of gathering A's tile: the same 16-byte `chunk` of `COPIES` rows. Each row has
// `width` elements in memory, and a row whose index is out of range arrives as zeros.
template <class Tile, class Layout, class Index, int ElementBytes> struct GatheredBox {
  static constexpr int LINE_BYTES = Layout::LINE_BYTES, LINE_LANES = LINE_BYTES / 16;
  static constexpr int AT_ONCE = Tile::GATHER_WARPS * WARP_THREADS / LINE_LANES;  // lines
  static constexpr int COPIES = (Tile::M + AT_ONCE - 1) / AT_ONCE;
  static constexpr int LINE = LINE_BYTES / ElementBytes, STEP = Layout::LAYERS * LINE;

  const u32 chunk = threadIdx.x % LINE_LANES;
  const int line = (WARPGROUP_THREADS - 1 - threadIdx.x) / LINE_LANES;
  // While wgmma runs, a copy is slow to release its address registers, so each copy has its own.
  const u8* row_pointers[COPIES];
  u32 missing = 0;            // a bit for each row that is out of range
  int live_lines, cols_left;  // rows up to the group's end, and columns from this chunk on

  DEV GatheredBox(const u8* data, i64 stride, RowIndex<Index> index, int width,
                  const typename Tile::Work& work, int step)
      : live_lines(work.row_end - work.row),
        cols_left(width - step * STEP - chunk * (16 / ElementBytes)) {
    data += i64(step - 1) * STEP * ElementBytes + chunk * 16;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      // Rows past the group's end reach only results that are never stored.
      const int row = index.at(min(work.row + line + i * AT_ONCE, work.row_end - 1));
      row_pointers[i] = data + row * stride * ElementBytes;
      missing |= u32(row < 0) << i;
    }
  }

  // Copies the next step into the stage at offset `stage`.
  DEV void load(u32 stage) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) row_pointers[i] += STEP * ElementBytes;
    bool whole = !missing && cols_left >= STEP - LINE + 16 / ElementBytes;
    if (__all_sync(ALL_LANES, whole)) copy<true>(stage);
    else copy<false>(stage);
    cols_left -= STEP;
  }

  // If the step is `Whole`, none of the warp's copies needs zero filling.
  template <bool Whole> DEV void copy(u32 stage) const {
    const u32 target = shared_address(stage + line * LINE_BYTES) + (chunk ^ line % 8) * 16;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int down = i * AT_ONCE;
      if (i == (COPIES + 1) / 2 && down >= live_lines) break;
      if (down + AT_ONCE > Tile::M && down + line >= Tile::M) break;
#pragma unroll
      for (int layer = 0; layer < Layout::LAYERS; ++layer) {
        const u32 to = (target ^ down % 8 * 16) + down * LINE_BYTES + layer * Layout::LAYER_BYTES;
        const u8* from = row_pointers[i] + layer * LINE_BYTES;
        const u32 count = min(max(cols_left - layer * LINE, 0), 16 / ElementBytes);
        if constexpr (Whole) copy_async(to, from);
        else copy_async(to, from, missing >> i & 1 ? 0 : count * ElementBytes);
      }
    }
  }
};

// Fills A's part of a stage for each step. Every gathering thread arrives at every stage's full
// barrier, even in a phase that has no box to gather.
template <class Pipeline, class... Box>
DEV void gather_stages(typename Pipeline::Position& position, StepRange steps, Box&... box) {
#pragma unroll 1
  for (int steps_left = steps.count(); steps_left > 0; --steps_left, position.advance()) {
    Pipeline::wait_until_empty(position);
    (box.load(Pipeline::offset(position.slot)), ...);
    Pipeline::full(position.slot).arrive_after_copies();
  }
}

// Takes the place of a gathered A among the boxes that TMA loads.
struct NoBox {
  DEV u32 bytes() const { return 0; }
  template <class... Unused> DEV void load(Unused...) const {}
};
