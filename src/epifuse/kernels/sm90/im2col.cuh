// The producer's boxes for a convolution as an implicit GEMM. TMA's im2col mode presents the input
// as a matrix with a row for each output pixel, and a column for each filter tap and channel.
// Padding arrives as zeros.
#pragma once

#include "gemm/grid.cuh"
#include "sm90/producer_tma.cuh"

// The convolution's geometry, which `plan/tile/im2col.py` fills.
struct Im2colParams {
  static constexpr int STEP_CHANNELS = 64;

  struct Axis {
    int stride, corner;       // the filter's stride, and its first position in the input
    int first_tap, tap_step;  // offsets within the filter, in pixels

    // How many pixels a tap lies from the filter's corner.
    DEV int tap_offset(int tap) const { return first_tap + tap * tap_step; }
  };
  // The 64 channels from `channel` on, at one filter tap: one step along K, or one MN-major panel.
  struct TapChannels {
    int channel, down, across;
  };

  Divisor steps_per_tap, taps_across, pixels_across, pixels_down, merged_cols;
  int merged_channels;
  Array<int, 3> batch_pixels;
  Axis down, across;

  DEV TapChannels tap_channels(u32 step) const {
    u32 tap = steps_per_tap.divmod(step);
    const int tap_down = taps_across.divmod(tap);
    return {int(step) * STEP_CHANNELS, tap_down, int(tap)};
  }

  // The output pixel, counted over all the images, that a row of the work's matrix stands for.
  template <class Work> DEV int pixel_of(const Work& work, int row) const {
#pragma unroll
    for (int axis = 0; axis < sizeof(work.batch) / sizeof(int); ++axis)
      row += work.batch[axis] * batch_pixels[axis];
    return row;
  }

  // The input pixel under the filter's corner, for that output pixel.
  DEV Pixel filter_corner(u32 pixel) const {
    u32 row = pixels_across.divmod(pixel);
    const int image = pixels_down.divmod(row);
    return {across.corner + int(pixel) * across.stride, down.corner + int(row) * down.stride,
            image};
  }

  // The first input channel of the merged groups that produce output column `col`.
  DEV int first_channel(u32 col) const { return merged_cols.divmod(col) * merged_channels; }

  DEV Im2colBox pixels(const TensorMap& map, Pixel first, int first_channel,
                       TapChannels tap) const {
    return {map, first_channel + tap.channel, first, u16(across.tap_offset(tap.across)),
            u16(down.tap_offset(tap.down))};
  }
};

// Loads A's part of a stage from the input image. If the tile is K-major, its lines are output
// pixels, and each step is one `TapChannels`. For a weight gradient it is MN-major: each panel is
// one `TapChannels`, and the steps go through the pixels. Each of `Sharers` CTAs loads a share of
// the lines and multicasts it to all.
template <class Tile, class Layout, int Sharers> struct ImageBox {
  static constexpr bool K_MAJOR = Layout::ORDER == Major::K;
  static constexpr int SHARE_LINES = (K_MAJOR ? Layout::EXTENT : Layout::PANEL) / Sharers;

  const TensorMap& map;
  const Im2colParams& im2col;
  const int first_row, rows, first_channel;
  Pixel first_corner;

  DEV ImageBox(const TensorMap& map, const Im2colParams& im2col, const typename Tile::Work& work,
               int first_channel)
      : map(map),
        im2col(im2col),
        first_row(work.row),
        rows(min(max(work.row_end - work.row, 0), Layout::EXTENT)),
        first_channel(first_channel) {
    const int pixel = im2col.pixel_of(work, work.row + Tile::Multicast::rank_n() * SHARE_LINES);
    if constexpr (K_MAJOR) first_corner = im2col.filter_corner(pixel);
  }

  // The last share is loaded whole, with the next image's pixels or with zeros.
  DEV u32 bytes() const {
    constexpr u32 GRANULE = K_MAJOR ? SHARE_LINES : Layout::PANEL;
    return (rows + GRANULE - 1) / GRANULE * GRANULE * Layout::LINE_BYTES;
  }

  template <class Batch>
  DEV void load(int step, Batch, int share, u16 ctas, u32 stage, Barrier full) const {
    const int line = share * SHARE_LINES;
    const auto copy = [&](Pixel first, int index, int panel) {
      const Im2colBox box = im2col.pixels(map, first, first_channel, im2col.tap_channels(index));
      const u32 offset = stage + line * Layout::LINE_BYTES + panel * Layout::PANEL_BYTES;
      if constexpr (Sharers == 1) tma_load(box, offset, full);
      else tma_multicast(box, offset, full, ctas);
    };
    if constexpr (K_MAJOR) {
      if (line < rows) copy(first_corner, step, 0);
    } else {
      const Pixel first = im2col.filter_corner(step * Layout::PANEL + line);
#pragma unroll 1
      for (int panel = 0; panel * Layout::PANEL < rows; ++panel)
        copy(first, u32(first_row) / Layout::PANEL + panel, panel);
    }
  }
};

// Takes the place of the `Tile` in a filter's `OperandBox`, whose batch axes are the taps' y and x.
struct Taps {
  static constexpr int BATCH_AXES = 2;
  static constexpr bool GROUPS_DEPTH = false;
};

// Loads B's part of a stage from the filter, which has one matrix for each tap.
template <class Box> struct TapBox {
  const Box box;
  const Im2colParams& im2col;

  DEV u32 bytes() const { return box.bytes(); }

  template <class Batch, class... Rest> DEV void load(int step, Batch, Rest... rest) const {
    const Im2colParams::TapChannels tap = im2col.tap_channels(step);
    box.load(u32(tap.channel) / Im2colParams::STEP_CHANNELS, {tap.down, tap.across}, rest...);
  }
};
