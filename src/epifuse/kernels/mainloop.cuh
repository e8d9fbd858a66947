// A main loop turns full stages into an accumulator, and says which element each register holds.
#pragma once
#include "ring.cuh"

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// wgmma's layout. Rows come in slabs of 64, of which each warp has 16.
template <int Slabs, int Cols> struct WgmmaAccumulator {
  static constexpr int SLAB_ROWS = 64, WARP_ROWS = 16, ROW_LANES = 4;
  static constexpr int SLABS = Slabs, SLAB_VALUES = Cols / 2;
  float values[SLABS][SLAB_VALUES];

  // A lane has one row in each half of its warp's, and two columns of every eight.
  static DEV int row(int lane, int half) { return lane / ROW_LANES + half * 8; }
  // `col` is the column that the row's first lane holds in this register.
  DEV float at(int slab, int half, int col) const {
    return values[slab][col / 8 * 4 + half * 2 + col % 2];
  }
  // The inverse, for a slab's register.
  static DEV int half(int index) { return index / 2 % 2; }
  static DEV int col(int lane, int index) {
    return index / 4 * 8 + lane % ROW_LANES * 2 + index % 2;
  }

  // The compiler does not know that wgmma is asynchronous, and could read a register too early.
  DEV void pin() {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int index = 0; index < SLAB_VALUES; ++index)
        asm volatile("" : "+f"(values[slab][index])::"memory");
  }
};

// `Mma` is the generated wrapper of one wgmma instruction, which covers a slab and a quarter of a
// step. If the operands are `Swapped`, the slabs are B's columns, and A's rows may be few.
template <class Tile, class Ring, class Accumulator, class A, class B, class Mma, bool Swapped>
struct WgmmaMainLoop {
  static constexpr int PARTS = 4;
  // A lone consumer must keep its queue full before it waits. Those that share a tile cover for
  // each other, and their stages are larger and fewer, so they hand one back as soon as they can.
  static constexpr int RELEASE_AT = Tile::CONSUMERS_PER_TILE > 1 ? 0 : PARTS - 1;

  // Calls `on_issued` once the tile's last instruction is queued, while the tensor cores still run.
  template <class Callback>
  static DEV void run(Accumulator& acc, typename Ring::Position& position, int steps,
                      typename Tile::Thread thread, Callback on_issued) {
    // The first step stands apart, so that ptxas sees that it ignores the accumulator. The epilogue
    // may then reuse the registers that it has read.
    u32 slot = step<true>(acc, position, 0, thread);
#pragma unroll 1
    for (int done = 1; done < steps; ++done) slot = step<false>(acc, position, slot, thread);
    on_issued();
    wgmma_wait<0>();
    acc.pin();
    Ring::release(slot, thread.lane);
  }

  // Returns its own slot, which wgmma is still reading, and releases the previous one.
  template <bool First>
  static DEV u32 step(Accumulator& acc, typename Ring::Position& position, u32 previous,
                      typename Tile::Thread thread) {
    const u32 slot = position.slot, stage = Ring::offset(slot);
    const u64 a = A::descriptor(stage) + A::distance(thread.first_row(), 0);
    const u64 b = B::descriptor(stage + A::BYTES);
    Ring::wait_until_full(position);
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
#pragma unroll
      for (int slab = 0; slab < Accumulator::SLABS; ++slab) {
        const int first = slab * Accumulator::SLAB_ROWS;
        const u64 left = Swapped ? b + B::distance(first, part) : a + A::distance(first, part);
        const u64 right = Swapped ? a + A::distance(0, part) : b + B::distance(0, part);
        if (First && part == 0) Mma::template run<false>(acc.values[slab], left, right);
        else Mma::template run<true>(acc.values[slab], left, right);
      }
      if (!First && part == RELEASE_AT) {
        wgmma_commit();
        wgmma_wait<1>();
        Ring::release(previous, thread.lane);
        if (part + 1 < PARTS) wgmma_fence();
      }
    }
    if (First || RELEASE_AT + 1 < PARTS) wgmma_commit();
    position.advance();
    return slot;
  }
};
