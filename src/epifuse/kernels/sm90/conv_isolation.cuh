// Keeps an infinity or a NaN in one group of a grouped convolution from reaching the other groups.
//
// Where a group has fewer channels than one step along K, several groups are merged, and the tensor
// cores multiply the other groups' channels by zeros. That turns an infinity into NaN, but cannot
// spoil a sum in any other way. So a thread that finds a NaN among its sums computes that sum
// again, slowly, from the group's own channels alone.
#pragma once

#include "common/numbers.cuh"
#include "sm90/im2col.cuh"

// The operands' layout in global memory, in elements. `plan/tile/im2col.py` fills it.
struct GroupedLayout {
  i64 image_strides[4];   // of an image, a row, a pixel and a channel
  i64 filter_strides[4];  // of a row of taps, a tap, an output channel and a merged channel
  i64 height, width, group_channels, group_cols;
};

// Runs after the main loop. With `Swapped` operands, wgmma's rows are the tile's columns.
template <class Tile, class T, bool Swapped> struct GroupIsolation {
  const T* image;
  const T* filters;
  const GroupedLayout& layout;
  const Im2colParams& im2col;
  const int rows;

  // Recomputes each of the thread's sums that is NaN. `column_at(position)` is the output column at
  // that position of the tile, or -1 if there is none.
  template <class Sums, class ColumnAt>
  DEV void recompute_nans(Sums& sums, const typename Tile::Work& work, typename Tile::Thread thread,
                          ColumnAt column_at) const {
    constexpr int COUNT = Sums::MMA_TILES * Sums::MMA_TILE_VALUES, WORDS = (COUNT + 31) / 32;
    const auto sum = [&](int i) -> float& {
      return sums.values[i / Sums::MMA_TILE_VALUES][i % Sums::MMA_TILE_VALUES];
    };
    // A multiply-add passes on a NaN in either of two sums. A false alarm costs only time.
    float probes[4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i += 2)
      probes[i / 2 % 4] = fmaf(sum(i), sum(i + 1), probes[i / 2 % 4]);
    const float probe = probes[0] + probes[1] + (probes[2] + probes[3]);
    if (!__any_sync(ALL_LANES, probe != probe)) return;

    u32 nan_bits[WORDS] = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) nan_bits[i / 32] |= u32(sum(i) != sum(i)) << i % 32;
    for (int index; (index = take_lowest(nan_bits)) >= 0;) {
      const int mma_tile = index / Sums::MMA_TILE_VALUES, within = index % Sums::MMA_TILE_VALUES;
      const int down = Sums::first_row(thread) + Sums::down(2 * mma_tile + Sums::half(within));
      const int across = Sums::col(thread.lane, within);
      const int row = work.row + thread.a_start() + (Swapped ? across : down);
      const int col = column_at(Swapped ? thread.b_start() + down : across);
      if (row >= rows || col < 0) continue;
      const float exact = own_group_sum(work, row, col);
      // Registers cannot be indexed at run time.
#pragma unroll
      for (int i = 0; i < COUNT; ++i) sum(i) = i == index ? exact : sum(i);
    }
    __syncwarp();
  }

  // Clears the lowest bit that is set, and returns its index, or -1 if none is set.
  template <int Words> static DEV int take_lowest(u32 (&bits)[Words]) {
    int index = -1;
#pragma unroll
    for (int word = 0; word < Words; ++word)
      if (index < 0 && bits[word]) {
        index = 32 * word + __ffs(bits[word]) - 1;
        bits[word] &= bits[word] - 1;
      }
    return index;
  }

  // Computes one output element over the work's steps along K, from its own group's channels.
  DEV float own_group_sum(const typename Tile::Work& work, int row, int col) const {
    const Pixel corner = im2col.filter_corner(im2col.pixel_of(work, row));
    u32 col_in_merged = col;
    const int merged_start = im2col.merged_cols.divmod(col_in_merged) * im2col.merged_channels;
    const int group_start = col_in_merged / u32(layout.group_cols) * u32(layout.group_channels);
    float total = 0;
#pragma unroll 1
    for (int step = work.k[0].begin; step < work.k[0].end; ++step) {
      const Im2colParams::TapChannels channels = im2col.tap_channels(step);
      const int y = corner.down + im2col.down.tap_offset(channels.down);
      const int x = corner.across + im2col.across.tap_offset(channels.across);
      const bool is_padding = u32(y) >= u32(layout.height) || u32(x) >= u32(layout.width);
      const i64 *image_strides = layout.image_strides, *filter_strides = layout.filter_strides;
      const T* pixel =
          image + corner.image * image_strides[0] + y * image_strides[1] + x * image_strides[2];
      const T* tap = filters + channels.down * filter_strides[0] +
                     channels.across * filter_strides[1] + col * filter_strides[2];
      const int end = min(channels.channel + Im2colParams::STEP_CHANNELS,
                          group_start + int(layout.group_channels));
#pragma unroll 1
      for (int channel = max(channels.channel, group_start); channel < end; ++channel) {
        const float value =
            is_padding ? 0 : widen(pixel[(merged_start + channel) * image_strides[3]]);
        total = fmaf(value, widen(tap[channel * filter_strides[3]]), total);
        if (total != total) return total;
      }
    }
    return total;
  }
};
