// The main loop for 8-bit operands whose sums need care. The tensor cores keep only some 14 bits of
// an fp8 sum, and know nothing of scales. So each step is summed afresh, then scaled and added in
// fp32. One consumer does that while another has the tensor cores.
#pragma once
#include "sm90/mainloop_wgmma.cuh"
#include "gemm/scales.cuh"

// The scales of wgmma's columns, which `Source::GRANULE` neighbours share. The warp holds one for
// each granule, spread over its lanes.
template <class Source, int Step, int Cols> struct ColumnScales {
  static constexpr int GRANULE = Source::GRANULE, COUNT = (Cols + GRANULE - 1) / GRANULE;
  static constexpr int LANES = COUNT <= WARP_THREADS ? 4 : 1, HOLDERS = WARP_THREADS / LANES;
  static constexpr bool FEW = GRANULE >= 32;  // so that every lane has room for them all
  BlockStream<Source, Step, (COUNT + HOLDERS - 1) / HOLDERS, LANES> stream;
  float few[FEW ? COUNT : 1];

  DEV ColumnScales(const Source& source, int first_step, int lane, int first_col)
      : stream(source, first_step, lane, [&](int index) {
          return first_col + min((index * HOLDERS + lane / LANES) * GRANULE, Cols - 1);
        }) {}

  DEV void start(int step) {
#pragma unroll
    for (int i = 0; i < FEW * COUNT; ++i) few[i] = value_or(stream.one(step, i, 0), 1);
  }

  // Of column `within` after `first`, which is a multiple of 8.
  DEV float at(int step, int first, int within) const {
    if constexpr (FEW) return few[first / GRANULE];
    return value_or(stream.one(step, (first + within) / GRANULE, first / GRANULE / HOLDERS), 1);
  }
};

// `Piece` is an accumulator of one slab, which is all that the registers have room for.
template <class Pipeline, class Stage, class Piece, bool Swapped> struct PromotedMainLoop {
  static constexpr int STEP = 128;

  // `left` has the scales of wgmma's rows, and `right` those of its columns.
  template <class Sums, class Thread, class Callback, class Left, class Right>
  static DEV void run(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                      Thread thread, Callback on_issued, const Left& left, const Right& right) {
    constexpr int PIECES = Sums::MMA_TILES * Sums::COLS / Piece::COLS;
    const int first_row = Sums::first_row(thread) + (Swapped ? thread.b_start() : thread.a_start());
    BlockStream<Left, STEP, 2 * Sums::MMA_TILES> rows(
        left, steps.begin, thread.lane, [&](int index) { return first_row + Sums::down(index); });
    ColumnScales<Right, STEP, Sums::COLS> columns(right, steps.begin, thread.lane,
                                                  Swapped ? thread.a_start() : 0);
    sums = {};
    Pipeline::wait_for_wgmma_operands(position);

#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const u32 slot = position.slot;
      const Stage stage(Pipeline::offset(slot), step, thread);
      const auto own_rows = rows.own(step);
      columns.start(step);
#pragma unroll
      for (int index = 0; index < PIECES; ++index) {
        const int mma_tile = index * Piece::COLS / Sums::COLS,
                  col = index * Piece::COLS % Sums::COLS;
        Piece piece;
        wgmma_fence();
#pragma unroll
        for (int part = 0; part < Stage::PARTS; ++part)
          stage.multiply(piece.values[0], part > 0, mma_tile, col, part);
        wgmma_commit();
        // The other consumer's turn only just covers the additions, so the rest is done here.
        const auto fetch_scales = [&] {
          rows.finish(step);
          if (columns.FEW) columns.stream.finish(step);
        };
        if (index == 0 && !Pipeline::IS_GATHERED) fetch_scales();
        if (index + 1 == PIECES) {
          position.advance();
          if (step + 1 < steps.end) Pipeline::wait_for_wgmma_operands(position);
          if (Pipeline::IS_GATHERED) fetch_scales();  // whose loads the proxy fence would wait for
        }
        wgmma_wait<0>();
        piece.pin();
        if (index + 1 == PIECES) Pipeline::release(slot, thread.lane);
#pragma unroll
        for (int i = 0; i < Piece::MMA_TILE_VALUES; i += 4)
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            const float scale = columns.at(step, col + 2 * i, Piece::col(thread.lane, odd));
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              float& sum = sums.values[mma_tile][col / 2 + i + 2 * half + odd];
              const float both = value_or(own_rows.at(2 * mma_tile + half, 0), 1) * scale;
              sum = fmaf(piece.values[0][i + 2 * half + odd], both, sum);
              pin(sum);  // or it might be put off, and hold the piece's registers
            }
          }
      }
      if (!columns.FEW) columns.stream.finish(step);
    }
    on_issued();
  }
};
