// The main loop for 8-bit operands with promoted accumulation. The tensor cores keep only about 14
// bits of an fp8 sum, and cannot apply block scales. So each step is summed from zero, and then
// scaled and added to an fp32 accumulator. One consumer promotes while another uses the tensor
// cores.
//
// The other consumer's wgmma only just hides a promotion, so every instruction between a wait and
// the next wgmma costs time. Each step therefore prepares the next one's descriptors and scales
// before its last promotion, which hides their latency.
#pragma once

#include "gemm/step_scales.cuh"
#include "sm90/mainloop_wgmma.cuh"

// `Piece` is the temporary accumulator of one step. It covers at most one MMA tile, which is all
// that the registers have room for.
template <class Tile, class Pipeline, class Stage, class Piece, bool Swapped>
struct PromotedMainLoop {
  static constexpr int SPANS = Piece::COLS / SCALE_SPAN;
  static constexpr int EARLY_SPANS = 2;  // how far ahead of their use the columns' scales are read

  // `left` is the source of the scales of wgmma's rows, and `right` of its columns.
  template <class Sums, class Callback, class Left, class Right>
  static DEV void run(Sums& sums, typename Pipeline::Position& position, StepRange steps,
                      typename Tile::Thread thread, Callback on_issued, const Left& left,
                      const Right& right) {
    if (Tile::GROUPS_STEPS && steps.count() == 0) {
      sums = {};
      return on_issued();
    }
    constexpr int PIECES = Sums::MMA_TILES * Sums::COLS / Piece::COLS;
    RowScales<Left, Sums> row_scales(left, steps.begin, thread,
                                     Swapped ? thread.b_start() : thread.a_start());
    ColumnScales<Right, Sums::COLS> column_scales(right, steps.begin, thread.lane,
                                                  Swapped ? thread.a_start() : 0);
    const typename Pipeline::Releaser release(thread.lane);
    // The shuffle keeps the count in a register. Otherwise each step would load it again.
    int steps_left = __shfl_sync(ALL_LANES, steps.count(), 0);

    Pipeline::wait_for_wgmma_operands(position);
    Stage stage(Pipeline::offset(position.slot), steps.begin, thread);
    auto next_rows = row_scales.read(steps.begin, position.slot);
    auto next_columns = column_scales.read(steps.begin, position.slot);

    // After the last step, these two read a stage that may not be full, and nothing uses that.
    const auto take_stage = [&](int step) {
      if constexpr (Stage::HOLDS_OPERANDS)
        stage = Stage(Pipeline::offset(position.slot), step, thread);
      else stage.move(Pipeline::distance_to(position.slot));
    };
    const auto take_scales = [&](int step) {
      refill_streams(row_scales.stream, column_scales.stream, step, step - steps.begin);
      next_rows = row_scales.read(step, position.slot);
      next_columns = column_scales.read(step, position.slot);
    };

    const auto run_step = [&](auto is_first) {
      // The first step has the accumulator's registers too, so it takes all its pieces at once,
      // unless operands in registers leave no room for that.
      constexpr bool FIRST = decltype(is_first)::VALUE;
      constexpr int AT_ONCE = FIRST && !Stage::HOLDS_OPERANDS ? PIECES : 1;
      const int step = steps.end - steps_left--;
      const u32 slot = position.slot;
      position.advance();
      const auto rows = next_rows;
      const auto columns = next_columns;
      Piece pieces[AT_ONCE];
#pragma unroll
      for (int index = 0; index < PIECES; ++index) {
        const bool starts = index % AT_ONCE == 0;
        if (starts) {
          issue<Sums>(pieces, stage, index);
          if (index + AT_ONCE == PIECES && steps_left > 0)
            Pipeline::wait_for_wgmma_operands(position);
        }
        promote<FIRST>(sums, pieces[index % AT_ONCE], index, rows, columns, [&] {
          if (starts) wait_for(pieces);
          if (index + 1 < PIECES) return;
          if (!columns.READS_LATE) release(slot);
          take_stage(step + 1);
          if (!columns.READS_LATE) take_scales(step + 1);
        });
      }
      if (columns.READS_LATE) release(slot), take_scales(step + 1);
    };

    run_step(Flag<true>{});
#pragma unroll 1
    while (steps_left > 0) run_step(Flag<false>{});
    on_issued();
  }

  // Starts to multiply the pieces of a step from the `first` on.
  template <class Sums, int Count>
  static DEV void issue(Piece (&pieces)[Count], const Stage& stage, int first) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int start = (first + i) * Piece::COLS;
#pragma unroll
      for (int part = 0; part < Stage::PARTS; ++part)
        stage.multiply(pieces[i].values[0], part > 0, start / Sums::COLS, start % Sums::COLS, part);
    }
    wgmma_commit();
  }

  template <int Count> static DEV void wait_for(Piece (&pieces)[Count]) {
    wgmma_wait<0>();
#pragma unroll
    for (Piece& piece : pieces) piece.pin();
  }

  // Scales the piece of that `index`, and adds it to `sums` or `Overwrites` them. It reads the
  // first scales, and then calls `wait_for_piece`.
  template <bool Overwrites, class Sums, class Rows, class Cols, class Callback>
  static DEV void promote(Sums& sums, const Piece& piece, int index, const Rows& rows,
                          const Cols& columns, Callback wait_for_piece) {
    const int mma_tile = index * Piece::COLS / Sums::COLS, col = index * Piece::COLS % Sums::COLS;
    Array<float, 4> scales[SPANS];
    const auto read_span = [&](int span) {
      if (span < SPANS) scales[span] = columns.at(col + span * SCALE_SPAN);
    };
#pragma unroll
    for (int span = 0; span < EARLY_SPANS; ++span) read_span(span);
    wait_for_piece();
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
#pragma unroll
      for (int i = 0; i < SCALE_SPAN / 2; ++i) {
        const int at = span * SCALE_SPAN / 2 + i;
        const float term = piece.values[0][at];
        const float scale = rows.at(mma_tile, Sums::half(i)) * scales[span][i / 4 * 2 + i % 2];
        float& sum = sums.values[mma_tile][col / 2 + at];
        sum = Overwrites ? term * scale : fmaf(term, scale, sum);
        pin(sum);  // or the compiler might delay it, and hold the piece's registers
      }
      read_span(span + EARLY_SPANS);
    }
  }
};

// Wraps a `PromotedMainLoop` whose sums are then stored as vectors of fp32. A vector takes aligned
// registers, so each sum would share a register bank with its term, which slows every promotion.
// Adding -0 changes no value, but lets ptxas keep the sums in other registers until the end.
template <class Loop> struct RepackingMainLoop {
  template <class Sums, class... Rest> static DEV void run(Sums& sums, Rest&&... rest) {
    Loop::run(sums, rest...);
#pragma unroll
    for (int i = 0; i < Sums::MMA_TILES * Sums::MMA_TILE_VALUES; ++i) {
      float& sum = sums.values[i / Sums::MMA_TILE_VALUES][i % Sums::MMA_TILE_VALUES];
      asm volatile("add.rn.f32 %0, %0, 0f80000000;" : "+f"(sum));
    }
  }
};
