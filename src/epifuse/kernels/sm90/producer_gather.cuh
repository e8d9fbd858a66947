// TMA cannot gather. So the loader's spare warps copy an A whose rows an index picks, 16 bytes at a
// time, into the layout that TMA would have left.
#pragma once

#include "sm90/producer_tma.cuh"

DEV void copy_async(u32 address, const u8* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

// Of so many bytes, followed by zeros. That takes several more instructions.
DEV void copy_async(u32 address, const u8* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes)
               : "memory");
}

// The rows of A's tile, each of which has `width` elements in memory.
template <class Tile, class Layout, class Index, int ElementBytes> struct GatheredBox {
  static constexpr int LINE_BYTES = Layout::LINE_BYTES, LINE_LANES = LINE_BYTES / 16;
  static constexpr int AT_ONCE = Tile::GATHER_WARPS * WARP_THREADS / LINE_LANES;  // lines
  static constexpr int COPIES = (Tile::M + AT_ONCE - 1) / AT_ONCE;
  static constexpr int LINE = LINE_BYTES / ElementBytes, STEP = Layout::LAYERS * LINE;

  const u32 chunk = threadIdx.x % LINE_LANES;
  const int line = (WARPGROUP_THREADS - 1 - threadIdx.x) / LINE_LANES;
  // Beside wgmma, a copy holds its address for long. So each has registers of its own.
  const u8* sources[COPIES];
  u32 missing = 0;  // a bit for each row that is out of range
  int lines, left;

  DEV GatheredBox(const u8* data, i64 stride, RowIndex<Index> index, int width,
                  const typename Tile::Work& work, int step)
      : lines(work.row_end - work.row), left(width - step * STEP - chunk * (16 / ElementBytes)) {
    data += i64(step - 1) * STEP * ElementBytes + chunk * 16;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      // Rows past the group's end reach only results that are never stored.
      const int row = index.at(min(work.row + line + i * AT_ONCE, work.row_end - 1));
      sources[i] = data + row * stride * ElementBytes;
      missing |= u32(row < 0) << i;
    }
  }

  DEV void load(u32 stage) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) sources[i] += STEP * ElementBytes;
    bool whole = !missing && left >= STEP - LINE + 16 / ElementBytes;
    if (__all_sync(ALL_LANES, whole)) copy<true>(stage);
    else copy<false>(stage);
    left -= STEP;
  }

  template <bool Whole> DEV void copy(u32 stage) const {
    const u32 target = shared_address(stage + line * LINE_BYTES) + (chunk ^ line % 8) * 16;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int down = i * AT_ONCE;
      if (i == (COPIES + 1) / 2 && down >= lines) break;
      if (down + AT_ONCE > Tile::M && down + line >= Tile::M) break;
#pragma unroll
      for (int layer = 0; layer < Layout::LAYERS; ++layer) {
        const u32 to = (target ^ down % 8 * 16) + down * LINE_BYTES + layer * Layout::LAYER_BYTES;
        const u8* from = sources[i] + layer * LINE_BYTES;
        const u32 count = min(max(left - layer * LINE, 0), 16 / ElementBytes);
        if constexpr (Whole) copy_async(to, from);
        else copy_async(to, from, missing >> i & 1 ? 0 : count * ElementBytes);
      }
    }
  }
};

// Every gathering thread arrives at every stage, even in a phase with no box to gather.
template <class Pipeline, class... Box>
DEV void gather_stages(typename Pipeline::Position& position, StepRange steps, Box&... box) {
#pragma unroll 1
  for (int left = steps.count(); left > 0; --left, position.advance()) {
    Pipeline::wait_until_empty(position);
    (box.load(Pipeline::offset(position.slot)), ...);
    Pipeline::full(position.slot).arrive_after_copies();
  }
}

// Stands for a gathered A among TMA's boxes.
struct NoBox {
  DEV u32 bytes() const { return 0; }
  template <class... Unused> DEV void load(Unused...) const {}
};
