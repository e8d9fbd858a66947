// Keeps an infinity or a NaN in one group of a convolution from reaching the other groups.
//
// Where groups are narrower than a step along K, the tensor cores multiply other groups' channels
// by zeros, which makes NaN of an infinity. That cannot spoil a sum in any other way. So a thread
// that finds a NaN among its sums computes that sum again, slowly, from the group's own channels
// alone.
#pragma once

#include "common/numbers.cuh"
#include "sm90/im2col.cuh"

// The operands in global memory, in elements. `plan/tile/im2col.py` fills it.
struct GroupedLayout {
  i64 image_strides[4];   // of an image, a row, a pixel and a channel
  i64 filter_strides[4];  // of a row of taps, a tap, an output channel and a channel of its bundle
  i64 height, width, group_channels, group_cols;
};

// With `Swapped` operands, wgmma's rows are the tile's columns.
template <class Tile, class T, bool Swapped> struct GroupIsolation {
  const T* image;
  const T* filters;
  const GroupedLayout& layout;
  const Im2colParams& unfolding;
  const int rows;

  // `column_at(position)` is the product's column at that position of the tile, or -1 for none.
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
      // Registers have no run-time index.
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

  // One element's sum over the work's steps along K.
  DEV float own_group_sum(const typename Tile::Work& work, int row, int col) const {
    const Pixel corner = unfolding.window(unfolding.pixel_of(work, row));
    u32 col_in_bundle = col;
    const int bundle_start = unfolding.merged_cols.split(col_in_bundle) * unfolding.merged_channels;
    const int group_start = col_in_bundle / u32(layout.group_cols) * u32(layout.group_channels);
    float total = 0;
#pragma unroll 1
    for (int step = work.k[0].begin; step < work.k[0].end; ++step) {
      const Im2colParams::Run run = unfolding.run(step);
      const int y = corner.down + unfolding.down.tap_offset(run.down);
      const int x = corner.across + unfolding.across.tap_offset(run.across);
      const bool is_padding = u32(y) >= u32(layout.height) || u32(x) >= u32(layout.width);
      const i64 *to_image = layout.image_strides, *to_filter = layout.filter_strides;
      const T* pixel = image + corner.image * to_image[0] + y * to_image[1] + x * to_image[2];
      const T* tap =
          filters + run.down * to_filter[0] + run.across * to_filter[1] + col * to_filter[2];
      const int end =
          min(run.channel + Im2colParams::RUN_CHANNELS, group_start + int(layout.group_channels));
#pragma unroll 1
      for (int channel = max(run.channel, group_start); channel < end; ++channel) {
        const float value = is_padding ? 0 : widen(pixel[(bundle_start + channel) * to_image[3]]);
        total = fmaf(value, widen(tap[channel * to_filter[3]]), total);
        if (total != total) return total;
      }
    }
    return total;
  }
};
