// The main loop for a 2:4 sparse B. Sparse wgmma takes the sparse matrix as its left operand, so
// the operands are swapped. In a stage, B's kept values are followed by their positions, which PTX
// calls the metadata.
#pragma once

#include "sm90/mainloop_wgmma.cuh"

// The counterpart of `DenseStage`, which also loads the thread's metadata for one step into
// registers.
template <class A, class B, class Mma, int MmaTiles, int ElementBits> struct SparseStage {
  static constexpr int PARTS = 2,
                       POSITION_BYTES = 16;  // bytes per row, the least that TMA can load
  static constexpr bool WIDE = ElementBits == 16, HOLDS_OPERANDS = true;
  u64 a, b;
  // With 16-bit values, two of a row's four lanes supply each part's metadata, and a line of
  // metadata lasts two steps.
  u32 positions[MmaTiles][WIDE ? 1 : PARTS];

  template <class Thread>
  DEV SparseStage(u32 stage, int step, Thread thread)
      : a(A::descriptor(stage) + A::distance(thread.a_start(), 0)),
        b(B::descriptor(stage + A::BYTES) + B::distance(thread.b_start(), 0)) {
    using Rows = WgmmaAccumulator<MmaTiles, 8>;
    const u32 first = thread.b_start() + Rows::first_row(thread);
    const u32 metadata = stage + A::BYTES + B::BYTES + first * POSITION_BYTES;
    const auto line = [&](int row) { return metadata + Rows::down(row) * POSITION_BYTES; };
    const u32 lane = thread.lane % 4;
#pragma unroll
    for (int mma_tile = 0; mma_tile < MmaTiles; ++mma_tile)
#pragma unroll
      for (int part = 0; part < (WIDE ? 1 : PARTS); ++part) {
        const u32 within = WIDE ? step % 2 * 8 + lane * 2 : part * 8 + lane / 2 * 4;
        u32 word = WIDE ? shared_at<u16>(line(2 * mma_tile) + within) |
                              shared_at<u16>(line(2 * mma_tile + 1) + within) << 16
                        : shared_at<u32>(line(2 * mma_tile + lane % 2) + within);
        // The zeros past the end of K would name one position twice, which is undefined.
        positions[mma_tile][part] = word | (~(word | word >> 1) & 0x44444444);
        pin(positions[mma_tile][part]);
      }
  }

  template <class Values>
  DEV void multiply(Values& values, bool accumulate, int mma_tile, int col, int part) const {
    const u64 left = b + B::distance(mma_tile * 64, part), right = a + A::distance(col, 2 * part);
    const u32 word = positions[mma_tile][WIDE ? 0 : part];
    if (WIDE && part) Mma::template run<true, WIDE>(values, left, right, word);
    else if (accumulate) Mma::template run<true, 0>(values, left, right, word);
    else Mma::template run<false, 0>(values, left, right, word);
  }
};

// Waits for each step's wgmma before it starts the next, whose metadata takes the same registers.
template <class Pipeline, class Stage> struct SparseMainLoop {
  template <class Sums, class Thread, class Callback>
  static DEV void run(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                      Thread thread, Callback on_issued) {
    sums = {};
    sums.pin();
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, position.advance()) {
      Pipeline::wait_for_wgmma_operands(position);
      const Stage stage(Pipeline::offset(position.slot), step, thread);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < Stage::PARTS * Sums::MMA_TILES; ++i)
        stage.multiply(sums.values[i % Sums::MMA_TILES], true, i % Sums::MMA_TILES, 0,
                       i / Sums::MMA_TILES);
      wgmma_commit();
      wgmma_wait<0>();
      Pipeline::release(position.slot, thread.lane);
    }
    on_issued();
    sums.pin();
  }
};
