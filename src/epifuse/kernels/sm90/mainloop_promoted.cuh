// The main loop for 8-bit operands with promoted accumulation. The tensor cores keep only about 14
// bits of an fp8 sum, and cannot apply block scales. So each step is summed from zero, and then
// scaled and added to an fp32 accumulator. One consumer promotes while another uses the tensor
// cores.
#pragma once

#include "gemm/scales.cuh"
#include "sm90/mainloop_wgmma.cuh"

// The scales of wgmma's `Cols` columns. Each `Grid::GRANULE` adjacent columns share a scale, and
// the warp holds one scale for each such granule, spread over its lanes.
template <class Grid, int Step, int Cols> struct ColumnScales {
  static constexpr int GRANULE = Grid::GRANULE, COUNT = (Cols + GRANULE - 1) / GRANULE;
  static constexpr int LANES = COUNT <= WARP_THREADS ? 4 : 1, HOLDERS = WARP_THREADS / LANES;
  static constexpr bool FEW = GRANULE >= 32;  // few enough scales that every lane can hold them all
  ScaleStream<Grid, Step, (COUNT + HOLDERS - 1) / HOLDERS, LANES> stream;
  float few[FEW ? COUNT : 1];

  DEV ColumnScales(const Grid& grid, int first_step, int lane, int first_col)
      : stream(grid, first_step, lane, [&](int index) {
          return first_col + min((index * HOLDERS + lane / LANES) * GRANULE, Cols - 1);
        }) {}

  // Broadcasts the step's scales to every lane, if they are few.
  DEV void start(int step) {
#pragma unroll
    for (int i = 0; i < FEW * COUNT; ++i) few[i] = value_or(stream.from_holder(step, i, 0), 1);
  }

  // The scale of column `first + within`, where `first` is a compile-time multiple of 8.
  DEV float at(int step, int first, int within) const {
    if constexpr (FEW) return few[first / GRANULE];
    return value_or(stream.from_holder(step, (first + within) / GRANULE, first / GRANULE / HOLDERS),
                    1);
  }
};

// `Piece` is the temporary accumulator of one step. It covers at most one MMA tile, which is all
// that the registers have room for.
template <class Pipeline, class Stage, class Piece, bool Swapped> struct PromotedMainLoop {
  static constexpr int STEP = 128;

  // `left` has the scales of wgmma's rows, and `right` those of its columns.
  template <class Sums, class Thread, class Callback, class Left, class Right>
  static DEV void run(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                      Thread thread, Callback on_issued, const Left& left, const Right& right) {
    constexpr int PIECES = Sums::MMA_TILES * Sums::COLS / Piece::COLS;
    const int first_row = Sums::first_row(thread) + (Swapped ? thread.b_start() : thread.a_start());
    ScaleStream<Left, STEP, 2 * Sums::MMA_TILES> rows(
        left, steps.begin, thread.lane, [&](int index) { return first_row + Sums::down(index); });
    ColumnScales<Right, STEP, Sums::COLS> columns(right, steps.begin, thread.lane,
                                                  Swapped ? thread.a_start() : 0);
    sums = {};
    if (steps.count() > 0) Pipeline::wait_for_wgmma_operands(position);  // a group may be empty

#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const u32 slot = position.slot;
      const Stage stage(Pipeline::offset(slot), step, thread);
      const auto row_scales = rows.for_step(step);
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
        // The other consumer's wgmma only just hides this one's promotion, so all other work is
        // done here, while this consumer's own wgmma runs.
        const auto fetch_scales = [&] {
          rows.finish(step);
          if (columns.FEW) columns.stream.finish(step);
        };
        if (index == 0 && !Pipeline::IS_GATHERED) fetch_scales();
        if (index + 1 == PIECES) {
          position.advance();
          if (step + 1 < steps.end) Pipeline::wait_for_wgmma_operands(position);
          if (Pipeline::IS_GATHERED) fetch_scales();  // after the proxy fence, which would wait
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
              const float combined_scale =
                  value_or(row_scales.at(2 * mma_tile + half, 0), 1) * scale;
              sum = fmaf(piece.values[0][i + 2 * half + odd], combined_scale, sum);
              pin(sum);  // or the compiler might delay it, and hold the piece's registers
            }
          }
      }
      if (!columns.FEW) columns.stream.finish(step);
    }
    on_issued();
  }
};
