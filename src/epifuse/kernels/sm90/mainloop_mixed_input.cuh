// The mixed-input main loop, for a quantized operand beside a 16-bit one, as in W4A16. The codes
// stay packed in shared memory. Each thread dequantizes its codes in registers, from which wgmma
// takes its left operand.
#pragma once

#include "gemm/dequantize.cuh"
#include "sm90/mainloop_wgmma.cuh"

// Reads a thread's pairs of `Bits`-bit codes from a tile in shared memory. The tile's lines are
// swizzled, except with 6-bit codes, whose line length TMA cannot swizzle.
template <class Layout, int Bits> struct CodeReader {
  static constexpr u32 LINE_BYTES = Layout::LINE_BYTES;
  const u32 lane_in_row, start;

  DEV CodeReader(u32 row, u32 lane)
      : lane_in_row(lane % 4),
        start(row * LINE_BYTES + lane_in_row * Bits / 4 +
              (Bits == 6 ? 0 : row * LINE_BYTES / 128 % (LINE_BYTES / 16) * 16)) {}

  // The pair `down` rows below the thread's first row, at `k`. Both are multiples of 8, the period
  // of the swizzle.
  DEV u32 pair(u32 tile, u32 down, u32 k) const {
    const u32 along = k * Bits / 8, first = shared_address(tile) + start;
    if constexpr (Bits == 6) {
      const u32 low = first + down * LINE_BYTES + along;
      return (load<8>(low) | load<8>(low + 1) << 8) >> lane_in_row % 2 * 4 & 0xFFF;
    } else {
      return load<2 * Bits>((first ^ along / 16 * 16) + down * LINE_BYTES + along % 16);
    }
  }

  // Loads by address, because the compiler would otherwise add the base of shared memory to every
  // offset.
  template <int LoadedBits> static DEV u32 load(u32 address) {
    u32 bits;
    asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bits) : "r"(address), "n"(LoadedBits) : "memory");
    return bits;
  }
};

// `A` and `B` are `OperandTile`s, and `Dequant` is a `Dequantizer`. The quantized operand is B if
// the operands are `Swapped`, and otherwise A.
template <class Pipeline, class A, class B, class Dequant, class Mma, bool Swapped>
struct MixedInputMainLoop {
  using Quantized = Conditional<Swapped, B, A>;
  using Wide = Conditional<Swapped, A, B>;
  static constexpr int PART_K = 16, STEP = 64 * Wide::LAYERS;

  // The register operands of one committed group of wgmma instructions, which runs while the next
  // group is dequantized. Each instruction takes four pairs: those of two rows, and then those of
  // the same rows further along K. `row` and `k` give the position of word `i`.
  template <int MmaTiles> struct Group {
    static constexpr int PARTS = MmaTiles == 1 && Wide::LAYERS > 1 ? 4 : 2,
                         COUNT = STEP / PART_K / PARTS;
    static constexpr int WORDS = PARTS * MmaTiles * 4;
    u32 words[WORDS];

    static DEV int row(int i) { return i / 4 % MmaTiles * 2 + i % 2; }
    static DEV int k(int group, int i) {
      return (group * PARTS + i / 4 / MmaTiles) * PART_K + i / 2 % 2 * 8;
    }
  };

  template <class Sums, class Thread, class Callback, class Scales, class Zeros>
  static DEV void run(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                      Thread thread, Callback on_issued, const Scales& scales, const Zeros& zeros) {
    sums = {};
    steps.begin =
        accumulate<Dequant::SHRINKS>(sums, position, steps, thread, on_issued, scales, zeros);
    Dequant::grow(sums);
    if constexpr (Dequant::CHECKS_SCALES)
      if (steps.count() > 0)
        accumulate<false>(sums, position, steps, thread, on_issued, scales, zeros);
  }

  // Runs the steps, and returns the step at which it stopped. That is the end, unless the values
  // are `Shrunk` (see `Dequantizer`) and a scale comes up that does not allow it.
  template <bool Shrunk, class Sums, class Thread, class Callback, class Scales, class Zeros>
  static DEV int accumulate(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                            Thread thread, Callback on_issued, const Scales& scales,
                            const Zeros& zeros) {
    using Words = Group<Sums::MMA_TILES>;
    const int first = Sums::first_row(thread) + (Swapped ? thread.b_start() : thread.a_start());
    const auto row = [&](int index) { return first + Sums::down(index); };
    ScaleStream<Scales, STEP, 2 * Sums::MMA_TILES> scale_stream(scales, steps.begin, thread.lane,
                                                                row);
    ScaleStream<Zeros, STEP, 2 * Sums::MMA_TILES> zero_stream(zeros, steps.begin, thread.lane, row);
    const CodeReader<Quantized, Dequant::BITS> reader(first, thread.lane);
    const Dequant dequantizer{};
    u32 previous = 0;
    int step = steps.begin;
    sums.pin();

#pragma unroll 1
    for (; step < steps.end; ++step, position.advance()) {
      // The warps of a warpgroup must issue the same wgmma instructions, so they decide together.
      if constexpr (Shrunk && Dequant::CHECKS_SCALES)
        if (scale_stream.is_refilled(step) &&
            any_in_warpgroup(thread.consumer(), !Dequant::can_shrink(scale_stream)))
          break;
      const u32 stage = Pipeline::offset(position.slot);
      const u64 wide = Swapped ? A::descriptor(stage) + A::distance(thread.a_start(), 0)
                               : B::descriptor(stage + A::BYTES);
      const auto read = [&](int group) {
        Words codes;
#pragma unroll
        for (int i = 0; i < Words::WORDS; ++i)
          codes.words[i] = reader.pair(stage + Swapped * A::BYTES, Sums::down(Words::row(i)),
                                       Words::k(group, i));
        return codes;
      };
      const auto scale = scale_stream.for_step(step);
      const auto zero = zero_stream.for_step(step);
      // A proxy fence waits for loads in flight, so the streams fetch after it.
      Pipeline::wait_for_wgmma_operands(position);
      scale_stream.finish(step);
      zero_stream.finish(step);
      Words ahead = read(0);
#pragma unroll
      for (int group = 0; group < Words::COUNT; ++group) {
        Words operand = ahead;
        if (group + 1 < Words::COUNT) ahead = read(group + 1);
#pragma unroll
        for (int i = 0; i < Words::WORDS; ++i) {
          const int row = Words::row(i), k = Words::k(group, i);
          operand.words[i] = dequantizer.template pair<Shrunk>(operand.words[i], scale.at(row, k),
                                                               zero.at(row, k));
          pin(operand.words[i]);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < Words::WORDS; i += 4)
          Mma::template run<true>(sums.values[Words::row(i) / 2], operand.words + i,
                                  wide + Wide::distance(0, Words::k(group, i) / PART_K));
        wgmma_commit();
        wgmma_wait<1>();
        if (group == 0 && step > steps.begin) Pipeline::release(previous, thread.lane);
      }
      previous = position.slot;
    }
    if (step >= steps.end) on_issued();
    wgmma_wait<0>();
    sums.pin();
    if (step > steps.begin) Pipeline::release(previous, thread.lane);
    return step;
  }
};
