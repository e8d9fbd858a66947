// Blocks in shared memory, swizzled as TMA does. Each warp stages its own, so that no barrier is
// wider than the warp.
#pragma once
#include "epilogue/subtile.cuh"
#include "common/numbers.cuh"
#include "ptx/tma.cuh"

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

// Four matrices of 8 by 8 16-bit elements, between registers and shared memory.
#define STORE_MATRICES(MODIFIER)                                          \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODIFIER                   \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),      \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) \
               : "memory")
#define LOAD_MATRICES(MODIFIER)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(address)                                                                 \
               : "memory")

enum class Order { ROW_MAJOR, COLUMN_MAJOR };

// Where each warp's slots are.
template <u32 Offset, u32 WarpBytes, u32 SlotBytes> struct Slots {
  static DEV u32 at(int warp, u32 slot) { return Offset + warp * WarpBytes + slot * SlotBytes; }
};

// `Map` takes the pass's columns to the tensor's.
template <class Pass, class T, Order Lines, class Map, class Buffers> struct Staging {
  using Work = typename Pass::Work;
  using Thread = typename Pass::Thread;
  static constexpr bool TRANSPOSED = Lines == Order::COLUMN_MAJOR;
  static constexpr int LINE_BYTES = (TRANSPOSED ? Pass::ROWS : Pass::COLS) * sizeof(T);
  static constexpr bool BY_MATRIX = sizeof(T) == 2 && Pass::RUN == 2 && Pass::COLS % 16 == 0;
  static constexpr bool BY_PAIR = !TRANSPOSED && Pass::RUN == 2;
  static_assert(LINE_BYTES <= 128);

  static DEV u32 place(int row, int col) {
    const int line = TRANSPOSED ? col : row, within = TRANSPOSED ? row : col;
    const u32 swizzle = line * LINE_BYTES / 128 % ((LINE_BYTES + 15) / 16) * 16;
    return line * LINE_BYTES + (within * sizeof(T) ^ swizzle);
  }

  template <class Item> static DEV Item& item_at(u32 buffer, int lane, int i) {
    return shared_at<Item>(buffer +
                           place(Pass::row_in_block(lane, i), Pass::col_in_block(lane, i)));
  }

  // Eight values of each lane make 16 by 16 elements, and each lane names half a line of them.
  static DEV u32 matrix_address(u32 buffer, int lane, int i) {
    const int row = lane & 8, col = i * 2 + lane / 16 * 8, line = lane % 8;
    return shared_address(buffer + (TRANSPOSED ? place(row, col + line) : place(row + line, col)));
  }

  template <u32 BatchMask>
  static DEV auto box(const TensorMap& map, const Work& work, Thread thread, int block) {
    const int row = Pass::first_row(work, thread, block),
              col = Map::at(Pass::first_col(work, block));
    return box_at<BatchMask>(map, TRANSPOSED ? row : col, TRANSPOSED ? col : row, work.batch);
  }

  using Packed = Array<Pair<T>, Pass::VALUES / 2>;

  template <class From> static DEV Packed packed(const Array<From, Pass::VALUES>& fragment) {
    Packed pairs;
#pragma unroll
    for (int i = 0; i < Pass::VALUES; i += 2) pairs[i / 2] = pack<T>(fragment[i], fragment[i + 1]);
    return pairs;
  }

  static DEV void write(Thread thread, u32 slot, const Packed& pairs) {
    const u32 buffer = Buffers::at(thread.warp, slot);
#pragma unroll
    for (int i = 0; i < Pass::VALUES; i += 2) {
      const Pair<T> pair = pairs[i / 2];
      if constexpr (BY_MATRIX) {
        if (i % 8 != 6) continue;
        const u32 address = matrix_address(buffer, thread.lane, i - 6);
        const u32* words = reinterpret_cast<const u32*>(&pairs[i / 8 * 4]);
        if constexpr (TRANSPOSED) STORE_MATRICES(".trans");
        else STORE_MATRICES("");
      } else if constexpr (BY_PAIR) {
        item_at<Pair<T>>(buffer, thread.lane, i) = pair;
      } else {
        item_at<T>(buffer, thread.lane, i) = pair.first;
        item_at<T>(buffer, thread.lane, i + 1) = pair.second;
      }
    }
  }

  static DEV Array<T, Pass::VALUES> read(Thread thread, u32 slot) {
    const u32 buffer = Buffers::at(thread.warp, slot);
    Pair<T> pairs[Pass::VALUES / 2];
    Array<T, Pass::VALUES> fragment;
#pragma unroll
    for (int i = 0; i < Pass::VALUES; i += 2) {
      if constexpr (BY_MATRIX) {
        if (i % 8 == 0) {
          const u32 address = matrix_address(buffer, thread.lane, i);
          u32* words = reinterpret_cast<u32*>(pairs + i / 2);
          if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
          else LOAD_MATRICES("");
        }
      } else if constexpr (BY_PAIR) {
        pairs[i / 2] = item_at<Pair<T>>(buffer, thread.lane, i);
      } else {
        pairs[i / 2] = {item_at<T>(buffer, thread.lane, i), item_at<T>(buffer, thread.lane, i + 1)};
      }
      fragment[i] = pairs[i / 2].first;
      fragment[i + 1] = pairs[i / 2].second;
    }
    return fragment;
  }
};

// Orders what the whole warp has read or written before TMA's next access.
DEV void hand_to_tma() {
  fence_for_tma();
  __syncwarp();
}
