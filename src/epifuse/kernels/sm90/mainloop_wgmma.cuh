// A main loop turns full stages into an accumulator, and says which element each register holds.
#pragma once
#include "gemm/pipeline.cuh"

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving what reads or
// writes a register past a fence or a wait.
DEV void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEV void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEV void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// wgmma's layout. Rows come in slabs of 64, of which each warp has 16.
template <int MmaTiles, int Cols, class T = float> struct WgmmaAccumulator {
  static constexpr int MMA_TILE_ROWS = 64, WARP_ROWS = 16, ROW_LANES = 4;
  static constexpr int MMA_TILES = MmaTiles, COLS = Cols, MMA_TILE_VALUES = Cols / 2;
  T values[MMA_TILES][MMA_TILE_VALUES];

  // A lane has one row in each half of its warp's, and two columns of every eight.
  static DEV int row(int lane, int half) { return lane / ROW_LANES + half * 8; }
  // A thread's first row, and how far below that each of its others is.
  template <class Thread> static DEV int first_row(Thread thread) {
    return thread.warp_in_group() * WARP_ROWS + row(thread.lane, 0);
  }
  static DEV int down(int index) { return index / 2 * MMA_TILE_ROWS + row(0, index % 2); }
  // `col` is the column that the row's first lane holds in this register.
  DEV T at(int mma_tile, int half, int col) const {
    return values[mma_tile][col / 8 * 4 + half * 2 + col % 2];
  }
  // The inverse, for a slab's register.
  static DEV int half(int index) { return index / 2 % 2; }
  static DEV int col(int lane, int index) {
    return index / 4 * 8 + lane % ROW_LANES * 2 + index % 2;
  }

  // For a tile whose group ends before the last slab, whose sums are then never stored.
  DEV auto& without_last_slab() {
    return reinterpret_cast<WgmmaAccumulator<MmaTiles - 1, Cols, T>&>(*this);
  }

  DEV void pin() {
#pragma unroll
    for (int mma_tile = 0; mma_tile < MMA_TILES; ++mma_tile)
#pragma unroll
      for (int index = 0; index < MMA_TILE_VALUES; ++index) ::pin(values[mma_tile][index]);
  }
};

// Both operands, where TMA has put them. `Mma` is the generated wrapper of one wgmma instruction,
// which covers a slab and a part of a step. If the operands are `Swapped`, the slabs are B's
// columns, and A's rows may be few.
template <class A, class B, class Mma, bool Swapped> struct DenseStage {
  static constexpr int PARTS = 4;
  const u64 a, b;

  template <class Thread>
  DEV DenseStage(u32 stage, int, Thread thread)
      : a(A::descriptor(stage) + A::distance(thread.a_start(), 0)),
        b(B::descriptor(stage + A::BYTES) + B::distance(thread.b_start(), 0)) {}

  // From wgmma's column `col` on.
  template <class Values>
  DEV void multiply(Values& values, bool accumulate, int mma_tile, int col, int part) const {
    const int row = mma_tile * 64;
    const u64 left = Swapped ? b + B::distance(row, part) : a + A::distance(row, part);
    const u64 right = Swapped ? a + A::distance(col, part) : b + B::distance(col, part);
    if (accumulate) Mma::template run<true>(values, left, right);
    else Mma::template run<false>(values, left, right);
  }
};

template <class Tile, class Pipeline, class Stage> struct WgmmaMainLoop {
  static constexpr int PARTS = Stage::PARTS;
  // A lone consumer must keep its queue full before it waits. Those that share a tile cover for
  // each other, and their stages are larger and fewer, so they hand one back as soon as they can.
  static constexpr int RELEASE_AT = Tile::CONSUMERS_PER_TILE > 1 ? 0 : PARTS - 1;

  // Calls `on_issued` once the tile's last instruction is queued, while the tensor cores still run.
  template <class Accumulator, class Callback>
  static DEV void run(Accumulator& acc, typename Pipeline::Position& position, StepRange steps,
                      typename Tile::Thread thread, Callback on_issued) {
    // The first step stands apart, so that ptxas sees that it ignores the accumulator. The epilogue
    // may then reuse the registers that it has read.
    u32 slot = step<true>(acc, position, 0, thread);
#pragma unroll 1
    for (int done = 1; done < steps.count(); ++done)
      slot = step<false>(acc, position, slot, thread);
    on_issued();
    wgmma_wait<0>();
    acc.pin();
    Pipeline::release(slot, thread.lane);
  }

  // Returns its own slot, which wgmma is still reading, and releases the previous one.
  template <bool First, class Accumulator>
  static DEV u32 step(Accumulator& acc, typename Pipeline::Position& position, u32 previous,
                      typename Tile::Thread thread) {
    const u32 slot = position.slot;
    const Stage stage(Pipeline::offset(slot), 0, thread);
    Pipeline::wait_for_wgmma_operands(position);
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
#pragma unroll
      for (int mma_tile = 0; mma_tile < Accumulator::MMA_TILES; ++mma_tile)
        stage.multiply(acc.values[mma_tile], !First || part > 0, mma_tile, 0, part);
      if (!First && part == RELEASE_AT) {
        wgmma_commit();
        wgmma_wait<1>();
        Pipeline::release(previous, thread.lane);
        if (part + 1 < PARTS) wgmma_fence();
      }
    }
    if (First || RELEASE_AT + 1 < PARTS) wgmma_commit();
    position.advance();
    return slot;
  }
};

// A main loop whose tensor cores sum integers. If the sums must stay `Whole`, the accumulator has
// their bits.
template <class Loop, bool Whole> struct IntegerMainLoop {
  template <class Sums, class... Rest> static DEV void run(Sums& sums, Rest&&... rest) {
    WgmmaAccumulator<Sums::MMA_TILES, Sums::COLS, i32> integers;
    Loop::run(integers, rest...);
#pragma unroll
    for (int i = 0; i < Sums::MMA_TILES * Sums::MMA_TILE_VALUES; ++i) {
      const int mma_tile = i / Sums::MMA_TILE_VALUES, index = i % Sums::MMA_TILE_VALUES;
      const i32 sum = integers.values[mma_tile][index];
      sums.values[mma_tile][index] = Whole ? __int_as_float(sum) : float(sum);
    }
  }
};
