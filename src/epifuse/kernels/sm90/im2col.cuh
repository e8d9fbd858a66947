// Boxes of a convolution's operands. TMA's im2col mode makes an image a matrix with a row for each
// pixel of the result, and a column for each tap and channel. Padding arrives as zeros.
#pragma once
#include "gemm/grid.cuh"
#include "sm90/producer_tma.cuh"

// `plan/tile/im2col.py` fills it. A run is 64 channels at one tap: a step along K, or a panel.
struct Im2colParams {
  static constexpr int RUN_CHANNELS = 64;

  struct Axis {
    int stride, corner;       // of the windows
    int first_tap, tap_step;  // within one

    // How many pixels a tap lies from the start of its window.
    DEV int tap_offset(int tap) const { return first_tap + tap * tap_step; }
  };
  struct Run {
    int channel, down, across;
  };

  Divisor runs_per_tap, taps_across, pixels_across, pixels_down, merged_cols;
  int merged_channels;
  Array<int, 3> batch_pixels;
  Axis down, across;

  DEV Run run(u32 number) const {
    u32 tap = runs_per_tap.split(number);
    const int tap_down = taps_across.split(tap);
    return {int(number) * RUN_CHANNELS, tap_down, int(tap)};
  }

  // The pixel of the result, counted over all the images, that a row of the work's matrix is.
  template <class Work> DEV int pixel_of(const Work& work, int row) const {
#pragma unroll
    for (int axis = 0; axis < sizeof(work.batch) / sizeof(int); ++axis)
      row += work.batch[axis] * batch_pixels[axis];
    return row;
  }

  // Where the window of that pixel of the result starts.
  DEV Pixel window(u32 pixel) const {
    u32 row = pixels_across.split(pixel);
    const int image = pixels_down.split(row);
    return {across.corner + int(pixel) * across.stride, down.corner + int(row) * down.stride,
            image};
  }

  // Of the groups that give that column of the product.
  DEV int first_channel(u32 col) const { return merged_cols.split(col) * merged_channels; }

  DEV PixelRun pixels(const TensorMap& map, Pixel first, int first_channel, Run run) const {
    return {map, first_channel + run.channel, first, u16(across.tap_offset(run.across)),
            u16(down.tap_offset(run.down))};
  }
};

// A's part of a stage. K-major, its lines are the tile's pixels and a step is a run. For a weight's
// gradient it is MN-major: each panel is a run, and the steps go through the pixels. `Sharers` CTAs
// each load a share of the lines for all.
template <class Tile, class Layout, int Sharers> struct ImageBox {
  static constexpr bool K_MAJOR = Layout::ORDER == Major::K;
  static constexpr int SHARE_LINES = (K_MAJOR ? Layout::EXTENT : Layout::PANEL) / Sharers;

  const TensorMap& map;
  const Im2colParams& unfolding;
  const int first_row, rows, first_channel;
  Pixel first_window;

  DEV ImageBox(const TensorMap& map, const Im2colParams& unfolding, const typename Tile::Work& work,
               int first_channel)
      : map(map),
        unfolding(unfolding),
        first_row(work.row),
        rows(min(max(work.row_end - work.row, 0), Layout::EXTENT)),
        first_channel(first_channel) {
    const int pixel = unfolding.pixel_of(work, work.row + Tile::Team::rank_n() * SHARE_LINES);
    if constexpr (K_MAJOR) first_window = unfolding.window(pixel);
  }

  // The last share is loaded whole, with the next image's pixels or with zeros.
  DEV u32 bytes() const {
    constexpr u32 GRANULE = K_MAJOR ? SHARE_LINES : Layout::PANEL;
    return (rows + GRANULE - 1) / GRANULE * GRANULE * Layout::LINE_BYTES;
  }

  template <class Batch>
  DEV void load(int step, Batch, int share, u16 ctas, u32 stage, Barrier full) const {
    const int line = share * SHARE_LINES;
    const auto copy = [&](Pixel first, int run, int panel) {
      const PixelRun box = unfolding.pixels(map, first, first_channel, unfolding.run(run));
      const u32 offset = stage + line * Layout::LINE_BYTES + panel * Layout::PANEL_BYTES;
      if constexpr (Sharers == 1) tma_load(box, offset, full);
      else tma_multicast(box, offset, full, ctas);
    };
    if constexpr (K_MAJOR) {
      if (line < rows) copy(first_window, step, 0);
    } else {
      const Pixel first = unfolding.window(step * Layout::PANEL + line);
#pragma unroll 1
      for (int panel = 0; panel * Layout::PANEL < rows; ++panel)
        copy(first, u32(first_row) / Layout::PANEL + panel, panel);
    }
  }
};

// The batch axes of a weight's map, in place of a tile's.
struct Taps {
  static constexpr int BATCH_AXES = 2;
  static constexpr bool GROUPS_DEPTH = false;
};

// A box of the weight, which has a matrix for each tap.
template <class Box> struct TapBox {
  const Box box;
  const Im2colParams& unfolding;

  DEV u32 bytes() const { return box.bytes(); }

  template <class Batch, class... Rest> DEV void load(int step, Batch, Rest... rest) const {
    const Im2colParams::Run run = unfolding.run(step);
    box.load(u32(run.channel) / Im2colParams::RUN_CHANNELS, {run.down, run.across}, rest...);
  }
};
