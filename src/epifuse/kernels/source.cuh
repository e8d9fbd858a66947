// How the epilogue's arguments reach it. All are requested before the main loop.
#pragma once
#include "block.cuh"
#include "ring.cuh"
#include "tma.cuh"
#include "view.cuh"

// A full-size argument, copied block by block into the warp's staging buffers.
template <class Block, class T, int Slots, u32 Offset, u32 BatchMask>
struct TmaSource : Staging<Block, T, Slots, Offset> {
  using Work = typename Block::Tile::Work;
  using Thread = typename Block::Tile::Thread;

  static DEV auto box(const TensorMap& map, const Work& work, Thread thread, int block) {
    const int row = work.row + thread.first_row() + Block::row(thread, block);
    return box_at<BatchMask>(map, work.col + Block::col(block), row, work.batch);
  }
  static DEV void load(const TensorMap& map, const Work& work, Thread thread, int block, u32 slot,
                       Barrier full) {
    tma_load(box(map, work, thread, block), TmaSource::buffer(thread, slot), full);
  }
};

// Keeps a warp's next `Slots` blocks of all the full-size arguments in flight. `Sources` has
// `load(work, block, slot, barrier)` and `prefetch_to_l2(work, block)`, which cover them all.
template <class Block, int Slots, int BlockBytes, u32 BarrierOffset> struct LoadQueue {
  using Work = typename Block::Tile::Work;
  static_assert(Slots <= Block::COUNT);
  const typename Block::Tile::Thread thread;
  RingPosition<Slots> position;

  DEV Barrier full(u32 slot) const {
    return Barrier::at(BarrierOffset, thread.warp * Slots + slot);
  }

  DEV void init() const {
    if (elect_lane())
      for (int slot = 0; slot < Slots; ++slot) full(slot).init(1);
    fence_for_tma();
    __syncwarp();
  }

  // Blocks that have no buffer yet are brought as far as L2.
  template <class Sources> DEV void start_tile(const Sources& sources, const Work& work) const {
    if (!elect_lane()) return;
    RingPosition<Slots> ahead = position;
#pragma unroll 1
    for (int block = 0; block < Slots; ++block, ahead.advance())
      request(sources, work, block, ahead.slot);
#pragma unroll 1
    for (int block = Slots; block < Block::COUNT; ++block) sources.prefetch_to_l2(work, block);
  }

  DEV u32 wait() const {
    full(position.slot).wait(position.parity);
    return position.slot;
  }

  // Every lane must have read the block, then passed a fence for TMA and a warp barrier.
  template <class Sources> DEV void refill(const Sources& sources, const Work& work, int block) {
    if (block + Slots < Block::COUNT && elect_lane())
      request(sources, work, block + Slots, position.slot);
    position.advance();
  }

  template <class Sources>
  DEV void request(const Sources& sources, const Work& work, int block, u32 slot) const {
    full(slot).arrive_expecting(BlockBytes);
    sources.load(work, block, slot, full(slot));
  }
};

enum class Along { ROWS, COLUMNS };

// Per-row and per-column arguments. Each thread of a consumer fetches an element or two, computes
// what depends on that row or column alone, and shares the results through shared memory.
template <class Block, Along Axis> struct Vectors {
  using Tile = typename Block::Tile;
  using Thread = typename Tile::Thread;
  static constexpr int LENGTH = Axis == Along::ROWS ? Tile::CONSUMER_ROWS : Tile::N;
  static constexpr int PER_THREAD = (LENGTH + WARPGROUP_THREADS - 1) / WARPGROUP_THREADS;
  static constexpr int PADDED = PER_THREAD * WARPGROUP_THREADS;

  template <class T> using Elements = Array<T, PER_THREAD>;

  template <class T>
  static DEV Elements<T> fetch(const T* data, const Strides<Tile::BATCH_AXES>& strides,
                               const typename Tile::Work& work, Thread thread) {
    const int first = Axis == Along::ROWS ? work.row + thread.first_row() : work.col;
    const int end = Axis == Along::ROWS ? work.row_end : work.col_end;
    const i64 stride = Axis == Along::ROWS ? strides.row : strides.col;
    data += strides.of_matrix(work.batch);
    Elements<T> elements;
    // Clamping, unlike a predicate, leaves nothing to do until the value is used.
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      elements[i] = data[min(first + index(thread, i), end - 1) * stride];
    return elements;
  }

  static DEV int index(Thread thread, int i) { return thread.in_group() + i * WARPGROUP_THREADS; }

  template <class T, u32 Offset> struct Shared {
    static DEV T& at(Thread thread, int index) {
      return shared_at<T>(Offset + (thread.consumer() * PADDED + index) * sizeof(T));
    }
    static DEV void write(Thread thread, int i, T value) {
      at(thread, Vectors::index(thread, i)) = value;
    }

    static DEV Array<T, Block::VALUES> read(Thread thread, int block) {
      Array<T, Block::VALUES> fragment;
#pragma unroll
      for (int i = 0; i < Block::VALUES; i += 2) {
        if constexpr (Axis == Along::ROWS) {
          const int row = Block::row(thread, block) + Block::Layout::row(thread.lane, i);
          fragment[i] = fragment[i + 1] = at(thread, row);
        } else {
          const int col = Block::col(block) + Block::Layout::col(thread.lane, i);
          const Pair<T> pair = reinterpret_cast<const Pair<T>&>(at(thread, col));
          fragment[i] = pair.first;
          fragment[i + 1] = pair.second;
        }
      }
      return fragment;
    }
  };
};
