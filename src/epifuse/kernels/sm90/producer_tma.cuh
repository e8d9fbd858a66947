// A loader fills the ring's stages. This one copies tiles of A and B with TMA.
#pragma once
#include "gemm/pipeline.cuh"
#include "ptx/tma.cuh"

enum class Major { K, MN };

// One operand's part of a stage: `Extent` rows of A or columns of B, by one step along K, in
// swizzled lines. A K-major line is one row or column. An MN-major line, which only 16-bit types
// have, is 64 of them at one k, and 64 such lines make a panel. Beside narrow codes, a step may
// reach over several `Layers` of lines.
template <int Extent, Major Order, int LineBytes = 128, int Layers = 1> struct OperandTile {
  static constexpr Major ORDER = Order;
  static constexpr int EXTENT = Extent, LINE_BYTES = LineBytes, LAYERS = Layers;
  static constexpr int PANEL = 64, PANEL_BYTES = PANEL * LINE_BYTES;
  static constexpr int PANELS = (Extent + PANEL - 1) / PANEL;
  static constexpr int LAYER_BYTES = Order == Major::K ? Extent * LINE_BYTES : PANELS * PANEL_BYTES;
  static constexpr int BYTES = Layers * LAYER_BYTES;

  // wgmma's descriptor of the tile at `offset`: address, leading and stride distances, swizzle.
  static DEV u64 descriptor(u32 offset) {
    constexpr u64 LEADING = Order == Major::K ? 1 : PANEL_BYTES >> 4, STRIDE = 8 * LINE_BYTES >> 4;
    constexpr u64 SWIZZLE = 128 / LINE_BYTES;
    return (shared_address(offset) & 0x3FFFF) >> 4 | LEADING << 16 | STRIDE << 32 | SWIZZLE << 62;
  }

  // What to add to a descriptor to move `first` rows or columns, and some parts of 32 bytes along
  // K. `first` is a multiple of 8 if K-major, and else of 64.
  static DEV u32 distance(int first, int parts) {
    constexpr int PART_BYTES = Order == Major::K ? 32 : PANEL_BYTES / 4;
    return (first * LINE_BYTES + parts % 4 * PART_BYTES + parts / 4 * LAYER_BYTES) >> 4;
  }
};

// The rows or columns of a matrix that go to `Offset` in the stage, `Depth` of the map's elements
// along K at a time. `Sharers` CTAs need the same ones, and each loads a share for all.
//
// TMA is several times slower to fill a line with zeros than to copy it, so lines past the matrix's
// edge are not loaded. What shared memory holds there reaches only results that are never stored.
template <class Tile, class Layout, int Depth, int Sharers, u32 BatchMask, u32 Offset>
struct OperandBox {
  static constexpr bool K_MAJOR = Layout::ORDER == Major::K;
  using Batch = Array<int, Tile::BATCH_AXES>;
  static constexpr int SHARE_LINES = (K_MAJOR ? Layout::EXTENT : Layout::PANEL) / Sharers;

  const TensorMap& map;
  const TensorMap& edge_map;  // K-major only: its box is the lines that the last share has
  const int first, end;
  // A K-blocked matrix is mapped as one line wide, with this many lines for each step.
  const int block_lines = 0;

  // What all the sharers together load.
  DEV u32 bytes() const {
    const u32 inside = min(max(end - first, 0), Layout::EXTENT);
    if constexpr (K_MAJOR) return inside * Layout::LINE_BYTES;
    else return (inside + Layout::PANEL - 1) / Layout::PANEL * Layout::PANEL_BYTES;
  }

  // A group may end at any row, and no map has a box for each. So the last share is loaded whole.
  static DEV int with_whole_shares(int first, int end) {
    return first + (end - first + SHARE_LINES - 1) / SHARE_LINES * SHARE_LINES;
  }

  DEV void load(int step, Batch batch, int share, u16 ctas, u32 stage, Barrier full) const {
    const int line = share * SHARE_LINES;
    int k = step * Depth;
    if constexpr (Tile::GROUPS_DEPTH) k = Tile::Groups::step_start(batch[0], step);
    const auto copy = [&](const TensorMap& own, int inner, int outer, u32 panel) {
      const auto box = box_at<BatchMask>(own, inner, outer, batch);
      const u32 offset = stage + Offset + line * Layout::LINE_BYTES + panel * Layout::PANEL_BYTES;
      if constexpr (Sharers == 1) tma_load(box, offset, full);
      else tma_multicast(box, offset, full, ctas);
    };
    if constexpr (K_MAJOR) {
      const int left = end - first - line, row = first + line + step * block_lines;
      if (left > 0) copy(left < SHARE_LINES ? edge_map : map, block_lines ? 0 : k, row, 0);
    } else {
#pragma unroll
      for (int panel = 0; panel < Layout::PANELS; ++panel)
        if (const int start = first + panel * Layout::PANEL; start < end)
          copy(map, start, k + line, panel);
    }
  }
};

// A box for each layer of a tile.
template <class Box, class Layout> struct Layered : Box {
  DEV u32 bytes() const { return Layout::LAYERS * Box::bytes(); }

  DEV void load(int step, typename Box::Batch batch, int share, u16 ctas, u32 stage,
                Barrier full) const {
#pragma unroll
    for (int layer = 0; layer < Layout::LAYERS; ++layer)
      Box::load(step * Layout::LAYERS + layer, batch, share, ctas,
                stage + layer * Layout::LAYER_BYTES, full);
  }
};

// A box whose lines are long enough for two steps, each of which loads them.
template <class Box> struct Twice : Box {
  template <class... Rest> DEV void load(int step, Rest... rest) const {
    Box::load(step / 2, rest...);
  }
};

// Fills a stage for each step along K, with a box of A and the boxes of B that share the tile.
template <class Tile, class Pipeline, class A, class... B>
DEV void load_stages(typename Pipeline::Position& position, const typename Tile::Work& work,
                     StepRange steps, const A& a, const B&... b) {
  using Team = typename Tile::Team;
  // Ranks count down the team first. CTAs side by side share A; those in a column share B.
  constexpr u16 FIRST_COLUMN = (1 << Team::DOWN) - 1;
  constexpr u16 FIRST_ROW = ((1 << Team::SIZE) - 1) / FIRST_COLUMN;
  const int down = Team::rank_m(), across = Team::rank_n(), first = Team::first_in_cluster();
  const u32 stage_bytes = (a.bytes() + ... + b.bytes());
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step, position.advance()) {
    Pipeline::acquire(position, stage_bytes);
    const u32 stage = Pipeline::offset(position.slot);
    const Barrier full = Pipeline::full(position.slot);
    a.load(step, work.batch, across, FIRST_ROW << (first + down), stage, full);
    (b.load(step, work.batch, down, FIRST_COLUMN << (first + across * Team::DOWN), stage, full),
     ...);
  }
}
