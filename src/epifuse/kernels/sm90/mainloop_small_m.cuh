// The main loop for a 4-bit B beside few rows of A, where decoding is all the work.
//
// wgmma deals a word's four bytes out to four lanes, so each pair of codes takes a load of its own.
// But a sum may take K in any order, if both sides agree. Here each lane decodes whole words, and
// puts A in the same order, which takes `mma`: its right side is in registers too.
#pragma once
#include "gemm/dequantize.cuh"
#include "sm90/mainloop_wgmma.cuh"

#define WARP_MMA(TYPES)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col" TYPES                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// A warp's 16 rows of a slab by 8 of its columns, in wgmma's layout.
template <class T> DEV void warp_mma(float* sums, Array<u32, 4> left, Array<u32, 2> right) {
  if constexpr (same_type<T, bf16>) WARP_MMA(".f32.bf16.bf16.f32");
  else WARP_MMA(".f32.f16.f16.f32");
}

// Each of a row's four lanes takes one of A's layers, and the quarter of B's line that meets it.
template <class Pipeline, class A, class B, class Decode> struct SmallMMainLoop {
  static constexpr int LANE_K = 64, STEP = LANE_K * A::LAYERS, WORD_K = 8, MMA_COLS = 8;
  static constexpr int LOAD_WORDS = 2, LOAD_K = LOAD_WORDS * WORD_K;
  static_assert(Decode::BITS == 4 && A::LAYERS == 4 && A::ORDER == Major::K);

  // Of A's tile, only so many `rows` are ever stored.
  template <class Sums, class Thread, class Callback, class Scales, class Zeros>
  static DEV void run(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                      Thread thread, Callback on_issued, const Scales& scales, const Zeros& zeros,
                      int rows) {
    sums = {};
    constexpr bool SHRUNK = Decode::SHRINKS;
    steps.begin = rows <= Sums::COLS / 2
                      ? add<SHRUNK, Sums::COLS / 2>(sums, position, steps, thread, scales, zeros)
                      : add<SHRUNK, Sums::COLS>(sums, position, steps, thread, scales, zeros);
    Decode::grow(sums);
    if constexpr (Decode::CHECKS_SCALES)
      if (steps.count() > 0) add<false, Sums::COLS>(sums, position, steps, thread, scales, zeros);
    on_issued();
  }

  // Returns the step at which it stopped: the end, or one near a scale that cannot be `Shrunk`.
  template <bool Shrunk, int Cols, class Sums, class Thread, class Scales, class Zeros>
  static DEV int add(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                     Thread thread, const Scales& scales, const Zeros& zeros) {
    constexpr int ROWS = 2 * Sums::MMA_TILES, SPARE = (Sums::COLS - Cols) / 2;
    const int first = Sums::first_row(thread);
    const auto row = [&](int index) { return first + Sums::down(index); };
    BlockStream<Scales, STEP, ROWS> scale_stream(scales, steps.begin, thread.lane, row);
    BlockStream<Zeros, STEP, ROWS> zero_stream(zeros, steps.begin, thread.lane, row);
    const Decode decoder{};

    // The lanes start at different places in their layers, or they would share banks.
    const u32 layer = u32(thread.lane) % 4, line = u32(thread.lane) / 4;
    const u32 first_k = layer * (LANE_K + LOAD_K);
    const u32 a_start =
        layer * A::LAYER_BYTES + line * A::LINE_BYTES + (first_k % LANE_K * 2 ^ line * 16);
    const u32 b_start = A::BYTES + first * B::LINE_BYTES + (first_k / 2 ^ line * 16);

    int step = steps.begin, end = steps.end;
    if constexpr (Shrunk && Decode::CHECKS_SCALES)
      if (!__all_sync(ALL_LANES, Decode::can_start_shrunk(scale_stream))) end = step;
    const auto check_scales_from = [&](int next_step) {
      if constexpr (Shrunk && Decode::CHECKS_SCALES)
        if (!__all_sync(ALL_LANES, Decode::can_shrink(scale_stream))) end = next_step;
    };

#pragma unroll 1
    for (; step < end; ++step, position.advance()) {
      const u32 stage = Pipeline::offset(position.slot);
      const auto scale = scale_stream.own(step);
      const auto zero = zero_stream.own(step);
      scale_stream.finish(step, [&] { check_scales_from(step + 1); });
      zero_stream.finish(step);
      Pipeline::wait_until_full(position);
#pragma unroll
      for (int k = 0; k < LANE_K; k += LOAD_K) {
        const auto lines = &shared_at<uint2>(stage + (b_start ^ k / 2));
        uint2 codes[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) codes[i] = lines[Sums::down(i) * B::LINE_BYTES / 8];
#pragma unroll
        for (int word = 0; word < LOAD_WORDS; ++word) {
          const auto pair = [&](int i, int index) {
            const Apart own{word ? codes[i].y : codes[i].x, index};
            return decoder.template pair<Shrunk>(own, scale.at_any(i, first_k ^ k),
                                                 zero.at_any(i, first_k ^ k));
          };
          const u32 a = stage + (a_start ^ (k + word * WORD_K) * 2);
          multiply<Cols>(sums, &shared_at<uint4>(a), pair);
        }
      }
      // An arrival can overtake a load, whose stage TMA would then overwrite. So it must follow the
      // instructions that use the loads.
      sums.pin();
      keep_order();
      Pipeline::release(position.slot, thread.lane);
    }
#pragma unroll
    for (auto& mma_tile : sums.values)
#pragma unroll
      for (int i = 0; i < SPARE; ++i) mma_tile[i] += mma_tile[SPARE + i];
    return step;
  }

  // A word of each of the lane's rows of B, by the eight elements that meet it in each row of A.
  // Spare sums take every other instruction, which then need not wait for the one before.
  template <int Cols, class Sums, class Decoded>
  static DEV void multiply(Sums& sums, const uint4* a, Decoded pair) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int mma_tile = 0; mma_tile < Sums::MMA_TILES; ++mma_tile) {
        Array<u32, 4> left;
#pragma unroll
        for (int i = 0; i < 4; ++i) left[i] = pair(2 * mma_tile + i % 2, 2 * half + i / 2);
#pragma unroll
        for (int col = 0; col < Cols; col += MMA_COLS) {
          const uint4 eight = a[col * A::LINE_BYTES / 16];
          const u32 low = half ? eight.y : eight.x, high = half ? eight.w : eight.z;
          warp_mma<typename Decode::Value>(
              sums.values[mma_tile] + (col + half * (Sums::COLS - Cols)) / 2, left,
              {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)});
        }
      }
  }
};
