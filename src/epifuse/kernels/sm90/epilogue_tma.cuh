// The epilogue's TMA paths. Full-size arguments arrive in a warp's staging buffers one subtile at a
// time, and results leave from them. `epilogue/load.cuh` and `epilogue/store.cuh` have the paths
// that need no TMA.
#pragma once

#include "epilogue/staging.cuh"
#include "epilogue/store.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/tma.cuh"

// Orders what the whole warp has read or written in shared memory before TMA's next access.
DEV void hand_to_tma() {
  fence_for_tma();
  __syncwarp();
}

// Adds to `Staging` the TMA box that a subtile covers.
template <class Loop, class T, Order Lines, class Map, class Buffers>
struct TmaStaging : Staging<Loop, T, Lines, Map, Buffers> {
  using Work = typename Loop::Work;
  using Thread = typename Loop::Thread;
  static constexpr bool TRANSPOSED = Lines == Order::COLUMN_MAJOR;

  template <u32 BatchMask>
  static DEV auto box(const TensorMap& map, const Work& work, Thread thread, int subtile) {
    const int row = Loop::first_row(work, thread, subtile),
              col = Map::at(Loop::first_col(work, subtile));
    return box_at<BatchMask>(map, TRANSPOSED ? row : col, TRANSPOSED ? col : row, work.batch);
  }
};

// Loads a full-size argument into the warp's staging buffers. `BatchMask` is as in `box_at`.
template <class Loop, class T, Order Lines, class Map, class Buffers, u32 BatchMask>
struct TmaLoad : TmaStaging<Loop, T, Lines, Map, Buffers> {
  using Work = typename Loop::Work;
  using Thread = typename Loop::Thread;

  static DEV void load(const TensorMap& map, const Work& work, Thread thread, int subtile, u32 slot,
                       Barrier full) {
    tma_load(TmaLoad::template box<BatchMask>(map, work, thread, subtile),
             Buffers::at(thread.warp, slot), full);
  }
};

// Keeps a warp's next `Depth` subtiles of a loop's full-size arguments in flight. The generated
// `Loads` has `load(work, subtile, slot, barrier)`, which covers all those arguments. One subtile
// of them all is `SubtileBytes`.
template <class Loop, class Loads, int Depth, int SubtileBytes, u32 BarrierOffset>
struct LoadQueue {
  using Work = typename Loop::Work;
  static_assert(Depth <= Loop::SUBTILES);
  const Loads loads;
  PipelinePosition<Depth> position;

  DEV Barrier full(u32 slot) const {
    return Barrier::at(BarrierOffset, loads.thread.warp * Depth + slot);
  }

  DEV void init() const {
    if (elect_lane())
      for (int slot = 0; slot < Depth; ++slot) full(slot).init(1);
    hand_to_tma();
  }

  // Requests a tile's first subtiles. The rest are not prefetched to L2. All the SMs would do that
  // at once, and the operands' loads would wait behind it for longer than the epilogue saves.
  DEV void start_tile(const Work& work) const {
    if (!elect_lane()) return;
    PipelinePosition<Depth> ahead = position;
#pragma unroll 1
    for (int subtile = 0; subtile < Depth; ++subtile, ahead.advance())
      request(work, subtile, ahead.slot);
  }

  // Waits for the next subtile, and returns its slot.
  DEV u32 wait() const {
    full(position.slot).wait(position.parity);
    return position.slot;
  }

  // Reuses the slot of `subtile` for a later one. The warp must have read the slot, and called
  // `hand_to_tma`.
  DEV void refill(const Work& work, int subtile) {
    if (subtile + Depth < Loop::SUBTILES && elect_lane())
      request(work, subtile + Depth, position.slot);
    position.advance();
  }

  DEV void request(const Work& work, int subtile, u32 slot) const {
    full(slot).arrive_expecting(SubtileBytes);
    loads.load(work, subtile, slot, full(slot));
  }
};

// Rotates a warp's `Depth` staging slots for stores. One slot holds the same subtile of all a
// loop's results.
template <int Depth> struct StoreQueue {
  PipelinePosition<Depth> position;

  // Waits until the next slot is free, and returns it. `keep_order` holds the subtile's arithmetic
  // ahead of the wait, so that the arithmetic overlaps the previous store.
  DEV u32 acquire() const {
    keep_order();
    tma_wait_for_store_reads<Depth - 1>();
    __syncwarp();
    return position.slot;
  }
  DEV void commit() {
    tma_commit_stores();
    position.advance();
  }
  // Shared memory must outlive the copies that read it.
  DEV void drain() const { tma_wait_for_store_reads<0>(); }
};

// Stores a staged subtile with TMA, which drops whatever lies outside the matrix.
template <class Loop, class T, Order Lines, class Map, class Buffers>
struct TmaStore : TmaStaging<Loop, T, Lines, Map, Buffers> {
  static constexpr u32 BATCH_MASK = Loop::Tile::GROUPS_ROWS ? 0 : ~0u;  // groups share one matrix

  static DEV void send(const TensorMap& map, int width, const typename Loop::Work& work,
                       typename Loop::Thread thread, int subtile, u32 slot) {
    // The rows past a ragged consumer's end belong to another consumer.
    if (Loop::Tile::RAGGED && Loop::first_row(work, thread, subtile) >= work.row_end) return;
    if (Loop::first_col(work, subtile) < width && elect_lane())
      tma_store(TmaStore::template box<BATCH_MASK>(map, work, thread, subtile),
                Buffers::at(thread.warp, slot));
  }
};

// The store of a grouped GEMM. TMA knows only where the matrix ends, so a subtile in which a group
// ends is stored directly.
template <class Loop, class T, class Map, class Buffers>
struct GroupStore : TmaStore<Loop, T, Order::ROW_MAJOR, Map, Buffers> {
  template <class Layout>
  static DEV void send(const TensorMap& map, T* data, const Layout& strides, int width,
                       const typename Loop::Work& work, typename Loop::Thread thread, int subtile,
                       u32 slot) {
    const int rows = work.row_end - Loop::first_row(work, thread, subtile);
    if (rows >= Loop::ROWS)
      TmaStore<Loop, T, Order::ROW_MAJOR, Map, Buffers>::send(map, width, work, thread, subtile,
                                                              slot);
    else if (rows > 0)
      DirectStore<Loop, T, Map, Buffers, 16 / sizeof(T)>::send(data, strides, IdentityRows{}, width,
                                                               work, thread, subtile, slot);
  }
};
