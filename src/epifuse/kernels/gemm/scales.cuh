// The scales and zero points of an operand's blocks, as a main loop reads them.
#pragma once
#include "common/numbers.cuh"
#include "common/sync.cuh"
#include "common/view.cuh"

// A block has `Rows` of A's rows or of B's columns, and `Cols` along K. 0 is a whole axis. If the
// grid is `Swizzled`, its strides are those of the tiles of 128 by 4.
template <class T, u32 Rows, u32 Cols, bool Swizzled> struct BlockGrid {
  using Type = T;
  static constexpr int COLS = Cols;

  template <int BatchAxes, class Index>
  static DEV const T* row(const T* data, const Strides<BatchAxes>& strides,
                          const Array<Index, BatchAxes>& batch, u32 row) {
    if (Swizzled) return data + strides.at(batch, row / 128, 0) + row_in_swizzled_tile(row);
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

// What `Count` rows need for each step of `Step` along K. The generated `Source` is a `BlockGrid`
// that finds a row by its position in the tile, and says how many blocks one load may take.
//
// A load queues behind TMA's, and can take longer than a step. So `Lanes` neighbouring lanes that
// have the same rows each fetch a different step, well ahead, and pass the words round.
template <class Source, int Step, int Count, int Lanes = 4> struct BlockStream {
  using T = typename Source::Type;
  static constexpr int BLOCKS = Source::COLS && Source::COLS < Step ? Step / Source::COLS : 1;
  static constexpr int RUN = Source::RUN < BLOCKS ? Source::RUN : BLOCKS, WORDS = BLOCKS / RUN;

  struct Words {
    u32 words[Count][WORDS];

    DEV T at(int row, int k) const {
      const int block = k * BLOCKS / Step;
      return bit_cast<Array<T, 4 / sizeof(T)>>(words[row][block / RUN])[block % RUN];
    }

    // For a `k` that differs between lanes. Registers have no run-time index.
    DEV T at_any(int row, u32 k) const {
      if constexpr (BLOCKS == 1) return at(row, 0);
      const u32 block = k / (Step / BLOCKS), byte = block / RUN * 4 + block % RUN * sizeof(T);
      const auto among_two = [&](int first) {
        return __byte_perm(words[row][first % WORDS], words[row][(first + 1) % WORDS],
                           byte % 8 * 0x1111 + 0x3210);
      };
      static_assert(WORDS <= 4);
      return bit_cast<T>(WORDS <= 2 || byte < 8 ? among_two(0) : among_two(2));
    }
  };

  const Source& source;
  const int first_step, lane;
  u64 addresses[Count];
  Words held, ahead;

  template <class Position>
  DEV BlockStream(const Source& source, int first_step, int lane, Position position)
      : source(source), first_step(first_step), lane(lane) {
#pragma unroll
    for (int row = 0; row < Count; ++row) {
      addresses[row] = __cvta_generic_to_global(source.row(position(row)));
      asm volatile("" : "+l"(addresses[row]));  // or each step would compute it again
    }
    held = fetch(first_step);
    ahead = fetch(first_step + Lanes);
  }

  DEV u32 word(int step, u32 holder, int row, int index) const {
    const u32 from = holder * Lanes + u32(step - first_step) % Lanes;
    return __shfl_sync(ALL_LANES, held.words[row][index], from);
  }

  // Of this lane's rows.
  DEV Words own(int step) const {
    Words shared;
#pragma unroll
    for (int i = 0; i < Count * WORDS; ++i)
      shared.words[i / WORDS][i % WORDS] = word(step, u32(lane) / Lanes, i / WORDS, i % WORDS);
    return shared;
  }

  // The first of a row that the `holder`th group of lanes has.
  DEV T one(int step, u32 holder, int row) const {
    return bit_cast<Array<T, 4 / sizeof(T)>>(word(step, holder, row, 0))[0];
  }

  DEV void finish(int step) {
    finish(step, [] {});
  }

  // Calls `on_refilled` whenever `held` has taken the words of the next `Lanes` steps.
  template <class Callback> DEV void finish(int step, Callback on_refilled) {
    if (u32(step - first_step) % Lanes != Lanes - 1) return;
    // The shuffles leave `ahead` free before its loads start. After a copy, ptxas would load to a
    // third register, and wait at once to move that.
#pragma unroll
    for (int i = 0; i < Count * WORDS; ++i)
      held.words[i / WORDS][i % WORDS] =
          __shfl_sync(ALL_LANES, ahead.words[i / WORDS][i % WORDS], lane);
    keep_order();
    ahead = fetch(step + 1 + Lanes);
    on_refilled();
  }

  // Past the end of K the other operand is zeros, and the last block's will do.
  DEV Words fetch(u32 step) const {
    const u32 first = Source::block((step + u32(lane) % Lanes) * Step);
    Words fetched;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const u32 block = min(first + word * RUN, source.blocks() - RUN);
      const i64 offset = Source::offset(source.stride(), block) * sizeof(T);
#pragma unroll
      for (int row = 0; row < Count; ++row)
        // NVRTC 13.0 never finishes if such an address is turned back into a pointer to bytes.
        asm volatile("ld.global.L2::128B.u%2 %0, [%1];"
                     : "=r"(fetched.words[row][word])
                     : "l"(addresses[row] + offset), "n"(8 * RUN * int(sizeof(T)))
                     : "memory");
    }
    return fetched;
  }
};

template <int Step, int Count, int Lanes> struct BlockStream<Absent, Step, Count, Lanes> {
  struct Words {
    DEV Absent at(int, int) const { return {}; }
    DEV Absent at_any(int, u32) const { return {}; }
  };
  template <class Position> DEV BlockStream(const Absent&, int, int, Position) {}
  DEV Words own(int) const { return {}; }
  DEV Absent one(int, u32, int) const { return {}; }
  template <class... Callback> DEV void finish(int, Callback...) {}
};

template <class T> DEV float value_or(T given, float) { return cast<float>(given); }
DEV float value_or(Absent, float neutral) { return neutral; }
