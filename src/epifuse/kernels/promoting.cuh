// The main loop for 8-bit operands whose sums need care. The tensor cores keep only some 14 bits of
// an fp8 sum, and know nothing of scales. So each step is summed afresh, then scaled and added in
// fp32. One consumer does that while another has the tensor cores.
#pragma once
#include "mainloop.cuh"
#include "scales.cuh"

// The scales of wgmma's columns, which `Source::GRANULE` neighbours share. The warp's lanes fetch
// one each, and pass them round.
template <class Source, int Cols> struct ColumnScales {
  static constexpr int GRANULE = Source::GRANULE, COUNT = (Cols + GRANULE - 1) / GRANULE;
  static constexpr int HELD = (COUNT + WARP_THREADS - 1) / WARP_THREADS;
  static constexpr bool FEW = GRANULE >= 32;  // so that every lane has room for them all
  float values[FEW ? COUNT : HELD];

  static DEV int position(int lane, int index) {
    return min((index * WARP_THREADS + lane) * GRANULE, Cols - 1);
  }

  template <class Held> DEV ColumnScales(const Held& held) {
#pragma unroll
    for (int i = 0; i < (FEW ? COUNT : HELD); ++i) {
      values[i] = value_or(held.at(FEW ? 0 : i, 0), 1);
      if (FEW && COUNT > 1) values[i] = __shfl_sync(ALL_LANES, values[i], i);
    }
  }

  // Of column `within` after `first`, which is a multiple of 8.
  DEV float at(int first, int within) const {
    if constexpr (FEW) return values[first / GRANULE];
    else return __shfl_sync(ALL_LANES, values[first / GRANULE / 32], (first + within) / GRANULE);
  }
};

// `Piece` is an accumulator of one slab, which is all that the registers have room for.
template <class Ring, class Stage, class Piece, bool Swapped> struct PromotingMainLoop {
  static constexpr int STEP = 128;

  // `left` has the scales of wgmma's rows, and `right` those of its columns.
  template <class Sums, class Thread, class Callback, class Left, class Right>
  static DEV void run(Sums& sums, typename Ring::Position& position, StepRange steps, Thread thread,
                      Callback on_issued, const Left& left, const Right& right) {
    using Columns = ColumnScales<Right, Sums::COLS>;
    const int first_row = Sums::first_row(thread) + (Swapped ? 0 : thread.first_row());
    const int first_col = Swapped ? thread.first_row() : 0;
    BlockStream<Left, STEP, 2 * Sums::SLABS> left_stream(
        left, steps.begin, [&](int index) { return first_row + Sums::down(index); });
    BlockStream<Right, STEP, Columns::HELD> right_stream(
        right, steps.begin, [&](int i) { return first_col + Columns::position(thread.lane, i); });
    sums = {};

#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, position.advance()) {
      const auto rows = left_stream.take(step);
      const Columns columns(right_stream.take(step));
      Ring::wait_until_full(position);
      const Stage stage(Ring::offset(position.slot), step, thread);
#pragma unroll
      for (int slab = 0; slab < Sums::SLABS; ++slab)
#pragma unroll
        for (int col = 0; col < Sums::COLS; col += Piece::COLS) {
          Piece piece;
          wgmma_fence();
#pragma unroll
          for (int part = 0; part < Stage::PARTS; ++part)
            stage.multiply(piece.values[0], part > 0, slab, col, part);
          wgmma_commit();
          const float row_scales[] = {value_or(rows.at(2 * slab, 0), 1),
                                      value_or(rows.at(2 * slab + 1, 0), 1)};
          wgmma_wait<0>();
          piece.pin();
          if (slab + 1 == Sums::SLABS && col + Piece::COLS == Sums::COLS)
            Ring::release(position.slot, thread.lane);
          add(sums.values[slab] + col / 2, piece, row_scales, columns, col, thread.lane);
        }
    }
    on_issued();
  }

  template <class Columns>
  static DEV void add(float* sums, const Piece& piece, const float (&row_scales)[2],
                      const Columns& columns, int first_col, int lane) {
#pragma unroll
    for (int i = 0; i < Piece::SLAB_VALUES; i += 4)
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float scale = columns.at(first_col + 2 * i, Piece::col(lane, odd));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int at = i + 2 * half + odd;
          sums[at] = fmaf(piece.values[0][at], row_scales[half] * scale, sums[at]);
          pin(sums[at]);  // or it might be put off, and hold the piece's registers
        }
      }
  }
};
