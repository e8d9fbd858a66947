// Epilogue loads that need no TMA: per-row and per-column vectors, and L2 prefetches of arguments
// that are read in place. A consumer starts these loads before the main loop, which hides their
// latency. `sm90/epilogue_tma.cuh` loads full-size arguments.
#pragma once

#include "epilogue/subtile.cuh"

// Prefetches to L2 both ends of each of the consumer's rows in the tile, for an argument that the
// epilogue reads directly from global memory.
template <class Loop, class Map, class T>
DEV void prefetch_rows(const T* data, const Strides<Loop::Tile::BATCH_AXES>& strides, int width,
                       const typename Loop::Work& work, typename Loop::Thread thread) {
  if (thread.in_group() >= Loop::Tile::CONSUMER_ROWS) return;
  const int row = min(work.row + thread.first_row() + thread.in_group(), work.row_end - 1);
#pragma unroll
  for (int end = 0; end < 2; ++end) {
    const i64 col = min(Loop::first_col(work, 0) + end * (Loop::TILE_COLS - 1), width - 1);
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(data + strides.at(work.batch, row, Map::at(col))));
  }
}

enum class Along { ROWS, COLUMNS };

// Per-row or per-column values, of which a consumer needs `Length`. Each thread fetches an element
// or two, computes whatever depends on that row or column alone, and shares the results through
// shared memory.
template <class Tile, Along Axis, int Length> struct Vectors {
  using Thread = typename Tile::Thread;
  static constexpr int PER_THREAD = (Length + WARPGROUP_THREADS - 1) / WARPGROUP_THREADS;

  static DEV int index(Thread thread, int i) { return thread.in_group() + i * WARPGROUP_THREADS; }

  // The row or column of the matrix that the thread's `i`th element belongs to. It is clamped below
  // `end`, because clamping, unlike a predicate, leaves nothing to do until the value is used.
  static DEV int position(const typename Tile::Work& work, Thread thread, int i, int end) {
    const int first = Axis == Along::ROWS ? work.row + thread.first_row() : work.col * Length;
    return min(first + index(thread, i), end - 1);
  }

  // One computed vector in shared memory. Each consumer has its own copy, `ConsumerBytes` apart.
  template <class T, u32 Offset, u32 ConsumerBytes> struct Shared {
    static DEV T& at(Thread thread, int index) {
      return shared_at<T>(Offset + thread.consumer() * ConsumerBytes + index * sizeof(T));
    }
    static DEV void write(Thread thread, int i, T value) {
      at(thread, Vectors::index(thread, i)) = value;
    }

    // Broadcasts the vector to the shape of a subtile's fragment.
    template <class Loop> static DEV Array<T, Loop::VALUES> read(Thread thread, int subtile) {
      Array<T, Loop::VALUES> fragment;
      // Distances from one pointer become immediate offsets. A sum of 32-bit offsets might wrap, so
      // the compiler would give each of them a register.
      const T* const first = &at(thread, Loop::col_in_subtile(thread.lane, 0));
#pragma unroll
      for (int i = 0; i < Loop::VALUES; i += Loop::VECTOR_WIDTH) {
        const int col = Loop::local_col(subtile) + Loop::col_in_subtile(0, i);
        if constexpr (Axis == Along::ROWS) {
          const int row = Loop::local_row(thread, subtile) + Loop::row_in_subtile(thread.lane, i);
          fragment[i] = fragment[i + Loop::VECTOR_WIDTH - 1] = at(thread, row);
        } else if constexpr (Loop::VECTOR_WIDTH == 1) {
          fragment[i] = first[col];
        } else {
          const Pair<T> pair = reinterpret_cast<const Pair<T>&>(first[col]);
          fragment[i] = pair.first;
          fragment[i + 1] = pair.second;
        }
      }
      return fragment;
    }
  };
};
