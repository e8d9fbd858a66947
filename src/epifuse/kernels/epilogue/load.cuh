// How the epilogue's arguments reach it. They are requested before the main loop.
#pragma once
#include "gemm/pipeline.cuh"
#include "epilogue/staging.cuh"

// A full-size argument, copied block by block into the warp's staging buffers.
template <class Pass, class T, Order Lines, class Map, class Buffers, u32 BatchMask>
struct TmaLoad : Staging<Pass, T, Lines, Map, Buffers> {
  using Work = typename Pass::Work;
  using Thread = typename Pass::Thread;

  static DEV void load(const TensorMap& map, const Work& work, Thread thread, int block, u32 slot,
                       Barrier full) {
    tma_load(TmaLoad::template box<BatchMask>(map, work, thread, block),
             Buffers::at(thread.warp, slot), full);
  }
  static DEV void prefetch_to_l2(const TensorMap& map, const Work& work, Thread thread, int block) {
    tma_prefetch_to_l2(TmaLoad::template box<BatchMask>(map, work, thread, block));
  }
};

// Keeps a warp's next `Depth` blocks of a pass's full-size arguments in flight. `Sources` has
// `load(work, block, slot, barrier)` and `prefetch_to_l2(work, block)`, which cover them all.
template <class Pass, class Sources, int Depth, int BlockBytes, u32 BarrierOffset>
struct LoadQueue {
  using Work = typename Pass::Work;
  static_assert(Depth <= Pass::BLOCKS);
  const Sources sources;
  PipelinePosition<Depth> position;

  DEV Barrier full(u32 slot) const {
    return Barrier::at(BarrierOffset, sources.thread.warp * Depth + slot);
  }

  DEV void init() const {
    if (elect_lane())
      for (int slot = 0; slot < Depth; ++slot) full(slot).init(1);
    hand_to_tma();
  }

  // Blocks that have no buffer yet are brought as far as L2.
  DEV void start_tile(const Work& work) const {
    if (!elect_lane()) return;
    PipelinePosition<Depth> ahead = position;
#pragma unroll 1
    for (int block = 0; block < Depth; ++block, ahead.advance()) request(work, block, ahead.slot);
#pragma unroll 1
    for (int block = Depth; block < Pass::BLOCKS; ++block) sources.prefetch_to_l2(work, block);
  }

  DEV u32 wait() const {
    full(position.slot).wait(position.parity);
    return position.slot;
  }

  // The warp must have read the block, and handed it to TMA.
  DEV void refill(const Work& work, int block) {
    if (block + Depth < Pass::BLOCKS && elect_lane()) request(work, block + Depth, position.slot);
    position.advance();
  }

  DEV void request(const Work& work, int block, u32 slot) const {
    full(slot).arrive_expecting(BlockBytes);
    sources.load(work, block, slot, full(slot));
  }
};

// For an argument that is read where it is used: brings the ends of its rows in the tile to L2.
template <class Pass, class Map, class T>
DEV void prefetch_rows(const T* data, const Strides<Pass::Tile::BATCH_AXES>& strides, int width,
                       const typename Pass::Work& work, typename Pass::Thread thread) {
  if (thread.in_group() >= Pass::Tile::CONSUMER_ROWS) return;
  const int row = min(work.row + thread.first_row() + thread.in_group(), work.row_end - 1);
#pragma unroll
  for (int end = 0; end < 2; ++end) {
    const i64 col = min(Pass::first_col(work, 0) + end * (Pass::TILE_COLS - 1), width - 1);
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(data + strides.at(work.batch, row, Map::at(col))));
  }
}

enum class Along { ROWS, COLUMNS };

// Per-row and per-column values. Each thread of a consumer fetches an element or two, computes
// what depends on that row or column alone, and shares the results through shared memory.
template <class Tile, Along Axis, int Length> struct Vectors {
  using Thread = typename Tile::Thread;
  static constexpr int PER_THREAD = (Length + WARPGROUP_THREADS - 1) / WARPGROUP_THREADS;

  static DEV int index(Thread thread, int i) { return thread.in_group() + i * WARPGROUP_THREADS; }

  // Clamping, unlike a predicate, leaves nothing to do until the value is used.
  static DEV int position(const typename Tile::Work& work, Thread thread, int i, int end) {
    const int first = Axis == Along::ROWS ? work.row + thread.first_row() : work.col * Length;
    return min(first + index(thread, i), end - 1);
  }

  template <class T, u32 Offset, u32 ConsumerBytes> struct Shared {
    static DEV T& at(Thread thread, int index) {
      return shared_at<T>(Offset + thread.consumer() * ConsumerBytes + index * sizeof(T));
    }
    static DEV void write(Thread thread, int i, T value) {
      at(thread, Vectors::index(thread, i)) = value;
    }

    template <class Pass> static DEV Array<T, Pass::VALUES> read(Thread thread, int block) {
      Array<T, Pass::VALUES> fragment;
#pragma unroll
      for (int i = 0; i < Pass::VALUES; i += Pass::RUN) {
        if constexpr (Axis == Along::ROWS) {
          const int row = Pass::local_row(thread, block) + Pass::row_in_block(thread.lane, i);
          fragment[i] = fragment[i + Pass::RUN - 1] = at(thread, row);
        } else if constexpr (Pass::RUN == 1) {
          fragment[i] = at(thread, Pass::local_col(block) + Pass::col_in_block(thread.lane, i));
        } else {
          const int col = Pass::local_col(block) + Pass::col_in_block(thread.lane, i);
          const Pair<T> pair = reinterpret_cast<const Pair<T>&>(at(thread, col));
          fragment[i] = pair.first;
          fragment[i + 1] = pair.second;
        }
      }
      return fragment;
    }
  };
};
