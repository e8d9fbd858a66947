// Where the block scales and zero points of a quantized operand are, and how a main loop reads them
// straight from global memory to registers. `stage_scales.cuh` takes them through the pipeline.
#pragma once

#include "common/numbers.cuh"
#include "common/sync.cuh"
#include "common/view.cuh"

// The addressing of a grid of scales. One block covers `Rows` of A's rows or of B's columns, and
// `Cols` elements along K, where 0 means the whole axis. If the grid is `Swizzled`, its strides
// step between tiles of 128 by 4 scales.
template <class T, u32 Rows, u32 Cols, bool Swizzled> struct BlockGrid {
  using Type = T;
  static constexpr int COLS = Cols;

  // The first scale of that row of the operand.
  template <int BatchAxes, class Index>
  static DEV const T* row(const T* data, const Strides<BatchAxes>& strides,
                          const Array<Index, BatchAxes>& batch, u32 row) {
    if (Swizzled) return data + strides.at(batch, row / 128, 0) + row_in_swizzled_tile(row);
    return data + strides.at(batch, Rows ? row / max(Rows, 1) : 0, 0);
  }
  // The block that holds element `col` along K, and that block's offset from the start of its row.
  static DEV u32 block(u32 col) { return Cols ? col / max(Cols, 1) : 0; }
  static DEV i64 offset(i64 stride, u32 block) {
    return Swizzled ? block / 4 * stride + block % 4 : block * stride;
  }
};

// Takes the place of scales or zero points that an operand does not have.
struct Absent {
  using Type = Absent;
  static constexpr int GRANULE = 256;
};

// Loads `Bytes` bytes of scales from an `address` in global memory, and has L2 fetch the next
// steps' too. NVRTC 13.0 never finishes if such an address is turned back into a pointer to bytes.
template <int Bytes> DEV u32 load_scales(u64 address) {
  u32 word;
  asm volatile("ld.global.L2::128B.u%2 %0, [%1];"
               : "=r"(word)
               : "l"(address), "n"(8 * Bytes)
               : "memory");
  return word;
}

// Has L2 fetch the scales of a tile's `Rows` rows, from element `k` on. A whole warp calls it.
template <int Rows, class Grid> DEV void prefetch_scales(const Grid& grid, u32 k) {
  const u32 block = min(Grid::block(k), grid.blocks() - 1);
  const i64 offset = Grid::offset(grid.stride(), block) * sizeof(typename Grid::Type);
#pragma unroll 1
  for (int row = threadIdx.x % WARP_THREADS; row < Rows; row += WARP_THREADS)
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(grid.row(row)) + offset));
}

// Prefetches the scales that a thread's `Count` rows need in each step of `Step` elements along K.
// `Grid` is a generated `BlockGrid`, which finds a row by its position in the tile, and whose
// `VECTOR_WIDTH` says how many scales one load may take.
//
// A load queues behind TMA's loads, and can take longer than a step. So `Lanes` adjacent lanes that
// have the same rows each fetch a different step, well ahead, and share the words by shuffles.
template <class Grid, int Step, int Count, int Lanes = 4> struct ScaleStream {
  using T = typename Grid::Type;
  static constexpr int LANES = Lanes;
  static constexpr int BLOCKS = Grid::COLS && Grid::COLS < Step ? Step / Grid::COLS : 1;
  static constexpr int VECTOR_WIDTH = Grid::VECTOR_WIDTH < BLOCKS ? Grid::VECTOR_WIDTH : BLOCKS,
                       WORDS = BLOCKS / VECTOR_WIDTH;

  // One step's scales of the thread's rows, packed as they were loaded.
  struct Words {
    u32 words[Count][WORDS];

    // The scale of element `k` of the step, where `k` is known at compile time.
    DEV T at(int row, int k) const {
      const int block = k * BLOCKS / Step;
      return bit_cast<Array<T, 4 / sizeof(T)>>(
          words[row][block / VECTOR_WIDTH])[block % VECTOR_WIDTH];
    }

    // The scale of element `k + lane_k`, where only `lane_k` differs between lanes. It is under 64,
    // and `k` is a multiple of 64. Registers cannot be indexed at run time, so a shift selects it.
    DEV T within(int row, int k, u32 lane_k) const {
      constexpr int CHOICES = 64 * BLOCKS / Step;
      if constexpr (CHOICES <= 1) return at(row, k);
      static_assert(CHOICES <= VECTOR_WIDTH);
      const int first = k * BLOCKS / Step;
      const u32 block = first % VECTOR_WIDTH + lane_k / (Step / BLOCKS);
      return bit_cast<Array<T, 4 / sizeof(T)>>(words[row][first / VECTOR_WIDTH] >>
                                               block * 8 * sizeof(T))[0];
    }
  };

  const Grid& grid;
  const int first_step, lane;
  u64 addresses[Count];
  Words current, ahead;  // the words of the current `Lanes` steps, and of the next

  // `position(i)` is the position in the tile of the thread's ith row.
  template <class Position>
  DEV ScaleStream(const Grid& grid, int first_step, int lane, Position position)
      : grid(grid), first_step(first_step), lane(lane) {
#pragma unroll
    for (int row = 0; row < Count; ++row) {
      addresses[row] = __cvta_generic_to_global(grid.row(position(row)));
      asm volatile("" : "+l"(addresses[row]));  // or each step would compute it again
    }
    current = fetch(first_step);
    ahead = fetch(first_step + Lanes);
  }

  // One word of a step, from the lane that fetched it in the `holder`th group of `Lanes` lanes.
  DEV u32 word(int step, u32 holder, int row, int index) const {
    const u32 from = holder * Lanes + u32(step - first_step) % Lanes;
    return __shfl_sync(ALL_LANES, current.words[row][index], from);
  }

  // The step's scales for this lane's rows.
  DEV Words for_step(int step) const {
    Words scales;
#pragma unroll
    for (int i = 0; i < Count * WORDS; ++i)
      scales.words[i / WORDS][i % WORDS] = word(step, u32(lane) / Lanes, i / WORDS, i % WORDS);
    return scales;
  }

  // The step's first scale in a row that belongs to the `holder`th group of lanes.
  DEV T from_holder(int step, u32 holder, int row) const {
    return bit_cast<Array<T, 4 / sizeof(T)>>(word(step, holder, row, 0))[0];
  }

  // Whether `step` is the first of the `Lanes` steps whose words `current` holds.
  DEV bool is_refilled(int step) const { return u32(step - first_step) % Lanes == 0; }

  // Ends a step. After every `Lanes` steps, `current` takes the prefetched words, and the next
  // loads start.
  DEV void finish(int step) {
    if (u32(step - first_step) % Lanes != Lanes - 1) return;
    take_prefetched();
    prefetch_after(step + 1);
  }

  // Shuffles, unlike a plain copy, leave `ahead` free before its loads start. After a copy, ptxas
  // would load into a third register, and at once wait for the load in order to move it.
  DEV void take_prefetched() {
#pragma unroll
    for (int i = 0; i < Count * WORDS; ++i)
      current.words[i / WORDS][i % WORDS] =
          __shfl_sync(ALL_LANES, ahead.words[i / WORDS][i % WORDS], lane);
  }

  // Starts to load the `Lanes` steps after those from `step` on.
  DEV void prefetch_after(int step) {
    keep_order();
    ahead = fetch(step + Lanes);
  }

  // Loads the words of this lane's step among the `Lanes` that start at `step`. Past the end of K
  // the other operand is zero, so the last block's scales will do.
  DEV Words fetch(u32 step) const {
    const u32 first = Grid::block((step + u32(lane) % Lanes) * Step);
    Words fetched;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const u32 block = min(first + word * VECTOR_WIDTH, grid.blocks() - VECTOR_WIDTH);
      const i64 offset = Grid::offset(grid.stride(), block) * sizeof(T);
#pragma unroll
      for (int row = 0; row < Count; ++row)
        fetched.words[row][word] = load_scales<VECTOR_WIDTH * sizeof(T)>(addresses[row] + offset);
    }
    return fetched;
  }
};

template <int Step, int Count, int Lanes> struct ScaleStream<Absent, Step, Count, Lanes> {
  static constexpr int LANES = Lanes;

  struct Words {
    DEV Absent at(int, int) const { return {}; }
    DEV Absent within(int, int, u32) const { return {}; }
  };
  ScaleStream() = default;
  template <class Position> DEV ScaleStream(const Absent&, int, int, Position) {}
  DEV Words for_step(int) const { return {}; }
  DEV Absent from_holder(int, u32, int) const { return {}; }
  DEV void finish(int) {}
  DEV void take_prefetched() {}
  DEV void prefetch_after(int) {}
};

// A scale or a zero point as a float, or `neutral` if the operand has none.
template <class T> DEV float value_or(T value, float) { return cast<float>(value); }
DEV float value_or(Absent, float neutral) { return neutral; }

// Adds a block's `unscaled` sums to `sums`. `scale_of(i)` is the scale of the thread's ith row.
template <class Sums, class ScaleOf>
DEV void add_scaled(Sums& sums, const Sums& unscaled, ScaleOf scale_of) {
#pragma unroll
  for (int mma_tile = 0; mma_tile < Sums::MMA_TILES; ++mma_tile)
#pragma unroll
    for (int i = 0; i < Sums::MMA_TILE_VALUES; ++i) {
      float& sum = sums.values[mma_tile][i];
      sum = fmaf(unscaled.values[mma_tile][i], scale_of(2 * mma_tile + Sums::half(i)), sum);
    }
}
