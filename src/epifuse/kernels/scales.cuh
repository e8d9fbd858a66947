// The scales and zero points of an operand's blocks, as a main loop reads them.
#pragma once
#include "numbers.cuh"
#include "view.cuh"

// A block has `Rows` of A's rows or of B's columns, and `Cols` along K. 0 is a whole axis. If the
// grid is `Swizzled`, its strides are those of the tiles of 128 by 4.
template <class T, u32 Rows, u32 Cols, bool Swizzled> struct BlockGrid {
  using Type = T;
  static constexpr int COLS = Cols;

  template <int BatchAxes, class Index>
  static DEV const T* row(const T* data, const Strides<BatchAxes>& strides,
                          const Array<Index, BatchAxes>& batch, u32 row) {
    if (Swizzled) return data + strides.at(batch, row / 128, 0) + row % 32 * 16 + row / 32 % 4 * 4;
    return data + strides.at(batch, Rows ? row / max(Rows, 1) : 0, 0);
  }
  static DEV u32 block(u32 col) { return Cols ? col / max(Cols, 1) : 0; }
  static DEV i64 offset(i64 stride, u32 block) {
    return Swizzled ? block / 4 * stride + block % 4 : block * stride;
  }
};

// Stands for scales or zero points that an operand does not have.
struct Absent {
  using Type = Absent;
  static constexpr int GRANULE = 256;
};

// What `Count` rows need for one step of `Step` along K. The generated `Source` is a `BlockGrid`
// that finds a row by its position in the tile, and says how many blocks one load may take.
template <class Source, int Step, int Count> struct BlockRows {
  using T = typename Source::Type;
  static constexpr int BLOCKS = Source::COLS && Source::COLS < Step ? Step / Source::COLS : 1;
  static constexpr int RUN = Source::RUN < BLOCKS ? Source::RUN : BLOCKS;

  // It stays as it was loaded, so that nothing waits for memory until it is used.
  struct Held {
    u32 words[Count][BLOCKS / RUN];

    DEV T at(int row, int k) const {
      const int block = k * BLOCKS / Step;
      return bit_cast<Array<T, 4 / sizeof(T)>>(words[row][block / RUN])[block % RUN];
    }
  };

  const Source& source;
  u64 rows[Count];  // their addresses

  template <class Position> DEV BlockRows(const Source& source, Position position) : source(source) {
#pragma unroll
    for (int row = 0; row < Count; ++row) {
      rows[row] = __cvta_generic_to_global(source.row(position(row)));
      asm volatile("" : "+l"(rows[row]));  // or each step would compute it again
    }
  }

  // Past the end of K the other operand is zeros, and the last block's will do.
  DEV Held fetch(u32 step) const {
    Held held;
#pragma unroll
    for (int word = 0; word < BLOCKS / RUN; ++word) {
      const u32 block = min(Source::block(step * Step) + word * RUN, source.blocks() - RUN);
      const i64 offset = Source::offset(source.stride(), block) * sizeof(T);
#pragma unroll
      for (int row = 0; row < Count; ++row)
        // NVRTC 13.0 never finishes if such an address is turned back into a pointer to bytes.
        asm volatile("ld.global.L2::128B.u%2 %0, [%1];"
                     : "=r"(held.words[row][word])
                     : "l"(rows[row] + offset), "n"(8 * RUN * int(sizeof(T)))
                     : "memory");
    }
    return held;
  }
};

template <int Step, int Count> struct BlockRows<Absent, Step, Count> {
  struct Held {
    DEV Absent at(int, int) const { return {}; }
  };
  template <class Position> DEV BlockRows(const Absent&, Position) {}
  DEV Held fetch(u32) const { return {}; }
};

// Keeps one step's loads in flight while the step before it runs.
template <class Source, int Step, int Count> struct BlockStream {
  using Rows = BlockRows<Source, Step, Count>;
  const Rows rows;
  typename Rows::Held ahead;

  template <class Position>
  DEV BlockStream(const Source& source, int first_step, Position position)
      : rows(source, position), ahead(rows.fetch(first_step)) {}

  DEV auto take(int step) {
    const auto held = ahead;
    ahead = rows.fetch(step + 1);
    return held;
  }
};

template <class T> DEV float value_or(T given, float) { return cast<float>(given); }
DEV float value_or(Absent, float neutral) { return neutral; }
