// The epilogue works through a warp's share of the tile in blocks of 16 rows. Each warp stages its
// own blocks in shared memory, so that no barrier is wider than the warp.
#pragma once
#include "numbers.cuh"
#include "tile.cuh"

template <class TileShape, class Accumulator, int Cols> struct BlockShape {
  using Tile = TileShape;
  using Layout = Accumulator;
  static constexpr int ROWS = Accumulator::WARP_ROWS, COLS = Cols;
  static constexpr int VALUES = ROWS * COLS / WARP_THREADS;
  static constexpr int ACROSS = Tile::N / COLS, COUNT = Accumulator::SLABS * ACROSS;

  // A lane's values of one block, in the accumulator's order.
  template <class T> using Fragment = Array<T, VALUES>;

  // Where a block starts, among the consumer's rows and the tile's columns.
  static DEV int row(typename Tile::Thread thread, int block) {
    return block / ACROSS * Accumulator::SLAB_ROWS + thread.warp_in_group() * ROWS;
  }
  static DEV int col(int block) { return block % ACROSS * COLS; }

  // Registers have no run-time index, so this selects. In an unrolled loop it costs nothing.
  static DEV Fragment<float> take(const Accumulator& acc, int block) {
    Fragment<float> fragment;
#pragma unroll
    for (int candidate = 0; candidate < COUNT; ++candidate)
      if (candidate == 0 || candidate == block)
#pragma unroll
        for (int index = 0; index < VALUES; ++index)
          fragment[index] = acc.values[candidate / ACROSS][candidate % ACROSS * VALUES + index];
    return fragment;
  }
};

template <class T, class From> DEV Pair<T> pack(From first, From second) {
  return {cast<T>(first), cast<T>(second)};
}
#define PACK_IN_HARDWARE(T, INSTRUCTION, BITS, CONSTRAINT)                        \
  template <> DEV Pair<T> pack<T, float>(float first, float second) {             \
    BITS bits;                                                                    \
    asm(INSTRUCTION " %0, %1, %2;" : CONSTRAINT(bits) : "f"(second), "f"(first)); \
    return reinterpret_cast<const Pair<T>&>(bits);                                \
  }
PACK_IN_HARDWARE(bf16, "cvt.rn.bf16x2.f32", u32, "=r")
PACK_IN_HARDWARE(f16, "cvt.rn.f16x2.f32", u32, "=r")
PACK_IN_HARDWARE(e4m3, "cvt.rn.satfinite.e4m3x2.f32", u16, "=h")
PACK_IN_HARDWARE(e5m2, "cvt.rn.satfinite.e5m2x2.f32", u16, "=h")

// `Slots` blocks for each warp, row-major and swizzled as TMA does for rows of that many bytes.
template <class Block, class T, int Slots, u32 Offset> struct Staging {
  using Thread = typename Block::Tile::Thread;
  using Layout = typename Block::Layout;
  static constexpr int ROW_BYTES = Block::COLS * sizeof(T), BYTES = Block::ROWS * ROW_BYTES;
  static_assert(ROW_BYTES <= 128 && Offset % 1024 == 0);

  static DEV u32 buffer(Thread thread, u32 slot) {
    return Offset + (thread.warp * Slots + slot) * BYTES;
  }

  static DEV u32 place(int row, int col) {
    const u32 swizzle = row * ROW_BYTES / 128 % (ROW_BYTES / 16) * 16;
    return row * ROW_BYTES + (col * sizeof(T) ^ swizzle);
  }

  // ldmatrix and stmatrix move 16 by 16 elements, and each lane names one half of a row.
  static DEV u32 matrix_address(u32 buffer, int lane, int index) {
    return shared_address(buffer + place(lane % 16, index * 2 + lane / 16 * 8));
  }

  static DEV Pair<T>& pair_at(u32 buffer, int lane, int index) {
    return shared_at<Pair<T>>(buffer + place(Layout::row(lane, index), Layout::col(lane, index)));
  }

  template <class From>
  static DEV void write(Thread thread, u32 slot, const Array<From, Block::VALUES>& fragment) {
    const u32 start = buffer(thread, slot);
#pragma unroll
    for (int index = 0; index < Block::VALUES; index += 8) {
      Pair<T> pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = pack<T>(fragment[index + 2 * i], fragment[index + 2 * i + 1]);
        if constexpr (sizeof(T) != 2) pair_at(start, thread.lane, index + 2 * i) = pairs[i];
      }
      if constexpr (sizeof(T) == 2) {
        const u32* words = reinterpret_cast<const u32*>(pairs);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         matrix_address(start, thread.lane, index)),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                     : "memory");
      }
    }
  }

  static DEV Array<T, Block::VALUES> read(Thread thread, u32 slot) {
    const u32 start = buffer(thread, slot);
    Array<T, Block::VALUES> fragment;
#pragma unroll
    for (int index = 0; index < Block::VALUES; index += 8) {
      Pair<T> pairs[4];
      if constexpr (sizeof(T) == 2) {
        u32* words = reinterpret_cast<u32*>(pairs);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(matrix_address(start, thread.lane, index))
                     : "memory");
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(T) != 2) pairs[i] = pair_at(start, thread.lane, index + 2 * i);
        fragment[index + 2 * i] = pairs[i].first;
        fragment[index + 2 * i + 1] = pairs[i].second;
      }
    }
    return fragment;
  }
};
