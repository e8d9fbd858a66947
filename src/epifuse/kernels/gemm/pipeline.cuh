// The ring of shared-memory stages between the loader and the consumers.
#pragma once
#include "gemm/tile.cuh"

// A running count of steps, kept as a slot and the parity of the lap.
template <int Slots> struct PipelinePosition {
  u32 slot = 0, parity = 0;

  DEV void advance() {
    if (++slot == Slots) slot = 0, parity ^= 1;
  }
  DEV void skip(u32 steps) {
    steps += slot;
    slot = steps % Slots;
    parity ^= steps / Slots & 1;
  }
};

template <class Tile, int Stages, int StageBytes, u32 BarrierOffset, u32 Offset = 0>
struct StagePipeline {
  using Position = PipelinePosition<Stages>;
  using Team = typename Tile::Team;
  static constexpr bool IS_GATHERED = Tile::GATHER_WARPS > 0;

  static DEV u32 offset(u32 slot) { return Offset + slot * StageBytes; }
  static DEV Barrier full(u32 slot) { return Barrier::at(BarrierOffset, slot); }
  static DEV Barrier empty(u32 slot) { return Barrier::at(BarrierOffset, Stages + slot); }

  static DEV void init() {
#pragma unroll
    for (int slot = 0; slot < Stages; ++slot) {
      full(slot).init(1 + Tile::GATHER_WARPS * WARP_THREADS);
      // A multicast overwrites the stage in other CTAs too, so all their warps must release it.
      empty(slot).init(Team::SIZE * Tile::CONSUMERS_PER_TILE * WARPGROUP_WARPS);
    }
  }

  static DEV void wait_until_empty(Position position) {
    empty(position.slot).wait(position.parity ^ 1);
  }

  static DEV void acquire(Position position, u32 bytes) {
    wait_until_empty(position);
    full(position.slot).arrive_expecting(bytes);
  }

  static DEV void wait_until_full(Position position) { full(position.slot).wait(position.parity); }

  // For a stage that wgmma reads. `cp.async` writes gathered rows through the generic proxy and
  // wgmma reads through the async proxy, so the memory model needs a proxy fence between the two.
  static DEV void wait_for_wgmma_operands(Position position) {
    wait_until_full(position);
    if constexpr (IS_GATHERED) fence_for_tma();
  }

  static DEV void release(u32 slot, int lane) {
    if (lane >= Team::SIZE) return;
    if constexpr (Team::SIZE == 1) empty(slot).arrive();
    else empty(slot).arrive_in_cta(Team::first_in_cluster() + lane);
  }

  // The lines of an MN-major stage from `kept` on have other groups' rows, which may be NaN. Each
  // consumer clears them for itself, and another's zeros change nothing that it then reads.
  static DEV void clear_lines(Position position, int kept, typename Tile::Thread thread) {
    constexpr int LINE_BYTES = 128, PANEL_BYTES = 64 * LINE_BYTES;
    if (kept * LINE_BYTES == PANEL_BYTES) return;
    wait_until_full(position);
#pragma unroll 1
    for (int at = kept * LINE_BYTES + thread.in_group() * 16; at < PANEL_BYTES;
         at += WARPGROUP_THREADS * 16)
#pragma unroll
      for (int panel = 0; panel < StageBytes; panel += PANEL_BYTES)
        shared_at<uint4>(offset(position.slot) + panel + at) = {};
    fence_for_tma();
    sync_warpgroup(thread.consumer());
  }

  // For a consumer that has no rows in a tile.
  static DEV void pass_by(Position& position, int steps, int lane) {
#pragma unroll 1
    for (; steps > 0; --steps, position.advance()) {
      wait_until_full(position);
      __syncwarp();  // or a late lane might find the slot a whole lap further on
      release(position.slot, lane);
    }
  }

  // Keeps the CTA alive until the last arrival from another CTA has landed on its barriers.
  static DEV void drain(Position position) {
#pragma unroll 1
    for (int stage = 0; stage < Stages; ++stage, position.advance()) wait_until_empty(position);
  }
};

// Lets the two ping-pong consumers into the main loop in turn. That also keeps one from mistaking
// an older lap of the ring for its own.
template <u32 BarrierOffset> struct PingPongBarrier {
  u32 taken = 0;

  static DEV void init() {
    for (int consumer = 0; consumer < 2; ++consumer)
      Barrier::at(BarrierOffset, consumer).init(WARPGROUP_WARPS);
  }
  DEV void take(int consumer) {
    Barrier::at(BarrierOffset, consumer).wait((taken++ ^ consumer ^ 1) & 1);
  }
  DEV void pass(int consumer, int lane) const {
    if (lane == 0) Barrier::at(BarrierOffset, consumer ^ 1).arrive();
  }
};
