// A loader fills one stage of the ring. This one copies 16-bit tiles of A and B with TMA.
#pragma once
#include "tile.cuh"
#include "tma.cuh"

enum class Major { K, MN };

// One operand's part of a stage: `Extent` rows of A or columns of B, by 64 along K, in 128-byte
// swizzled lines. A K-major line is one row or column. An MN-major line is 64 of them at one k, and
// 64 such lines make a panel. `Sharers` CTAs need the same tile, and each loads a share for all.
//
// TMA is several times slower to fill a line with zeros than to copy it, so lines past the matrix's
// edge are not loaded. What shared memory holds there reaches only results that are never stored.
template <int Extent, Major Order, int Sharers, u32 BatchMask> struct OperandTile {
  static constexpr int LINE_BYTES = 128, PANEL = 64, PANEL_BYTES = PANEL * LINE_BYTES;
  static constexpr int PANELS = (Extent + PANEL - 1) / PANEL;
  static constexpr int SHARE_LINES = (Order == Major::K ? Extent : PANEL) / Sharers;
  static constexpr int BYTES = Order == Major::K ? Extent * LINE_BYTES : PANELS * PANEL_BYTES;

  const TensorMap& map;
  const TensorMap& edge_map;  // K-major only: its box is the lines that the last share has

  DEV void prefetch_maps() const {
    prefetch_map(map);
    if constexpr (Order == Major::K) prefetch_map(edge_map);
  }

  // What all the sharers together load of the tile at `first`, in a matrix that stops at `end`.
  static DEV u32 loaded_bytes(int first, int end) {
    const u32 inside = min(max(end - first, 0), Extent);
    return Order == Major::K ? inside * LINE_BYTES : (inside + PANEL - 1) / PANEL * PANEL_BYTES;
  }

  template <int Axes>
  DEV void load(int first, int end, int k, Array<int, Axes> batch, int share, u16 ctas, u32 offset,
                Barrier full) const {
    const int line = share * SHARE_LINES;
    offset += line * LINE_BYTES;
    if constexpr (Order == Major::K) {
      first += line;
      if (first < end)
        copy(box_at<BatchMask>(end - first < SHARE_LINES ? edge_map : map, k, first, batch), offset,
             full, ctas);
    } else {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel, first += PANEL, offset += PANEL_BYTES)
        if (first < end) copy(box_at<BatchMask>(map, first, k + line, batch), offset, full, ctas);
    }
  }

  template <int Axes>
  static DEV void copy(const Box<Axes>& box, u32 offset, Barrier full, u16 ctas) {
    if constexpr (Sharers == 1) tma_load(box, offset, full);
    else tma_multicast(box, offset, full, ctas);
  }

  // wgmma's descriptor of the tile at `offset`: address, leading and stride distances, swizzle.
  static DEV u64 descriptor(u32 offset) {
    constexpr u64 LEADING = Order == Major::K ? 1 : PANEL_BYTES >> 4, STRIDE = 8 * LINE_BYTES >> 4;
    return (shared_address(offset) & 0x3FFFF) >> 4 | LEADING << 16 | STRIDE << 32 | 1ull << 62;
  }

  // What to add to a descriptor to move `first` rows or columns, a multiple of 64, and `k` along K.
  static DEV u32 distance(int first, int k) {
    return (first * LINE_BYTES + k * (Order == Major::K ? 2 : LINE_BYTES)) >> 4;
  }
};

template <class Tile, class A, class B> struct TmaLoader {
  A a;
  B b;

  DEV void prefetch_maps() const {
    a.prefetch_maps();
    b.prefetch_maps();
  }

  // How many bytes arrive in each of the tile's stages.
  DEV u32 stage_bytes(const typename Tile::Work& work) const {
    return A::loaded_bytes(work.row, work.row_end) + B::loaded_bytes(work.col, work.col_end);
  }

  DEV void load(const typename Tile::Work& work, int step, u32 offset, Barrier full) const {
    // Ranks count down the cluster first. CTAs side by side share A; those in a column share B.
    constexpr u16 FIRST_COLUMN = (1 << Tile::CLUSTER_M) - 1;
    constexpr u16 FIRST_ROW = ((1 << Tile::CLUSTER) - 1) / FIRST_COLUMN;
    const int k = step * Tile::K, down = Tile::rank_m(), across = Tile::rank_n();
    a.load(work.row, work.row_end, k, work.batch, across, FIRST_ROW << down, offset, full);
    b.load(work.col, work.col_end, k, work.batch, down, FIRST_COLUMN << across * Tile::CLUSTER_M,
           offset + A::BYTES, full);
  }
};
