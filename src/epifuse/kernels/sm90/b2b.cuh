// Two products back to back, as a loader and a main loop for the usual kernel.
//
// A consumer has 64 rows. For each tile of the first product, it runs that product's epilogue, and
// the result goes from its registers into the second product. While one consumer is in an epilogue,
// the others have the tensor cores.
#pragma once
#include "sm90/kernel.cuh"

// Some columns of the intermediate, as wgmma takes its left operand from registers: the order of
// an accumulator's values, two to a word.
template <class T, int Cols> struct Intermediate {
  static constexpr int COLS = Cols, WORDS = Cols / 4, PART_WORDS = 4;
  u32 words[WORDS];

  template <class Pass, class From>
  DEV void write(typename Pass::Thread thread, int block, const Array<From, Pass::VALUES>& values) {
#pragma unroll
    for (int word = 0; word < Pass::VALUES / 2; ++word) {
      const int half = word % 2, first = word - half;
      const u32 own = bit_cast<u32>(
          pack<T>(values[Pass::value(half, first)], values[Pass::value(half, first + 1)]));
      words[Pass::local_col(block) / 4 + word] = Pass::RUN == 2 ? own : paired(own, thread.lane);
    }
  }

  // Of eight columns, lane l of a row has l and l + 4, and needs 2l and 2l + 1.
  static DEV u32 paired(u32 word, int lane) {
    const u32 even = __shfl_sync(ALL_LANES, word, 2 * lane, 4);
    const u32 odd = __shfl_sync(ALL_LANES, word, 2 * lane + 1, 4);
    return __byte_perm(even, odd, lane & 2 ? 0x7632 : 0x5410);
  }

  // The weights of the columns past the edge are zeros, but the values there may be NaN.
  DEV void clear_from(int col, int lane) {
    const int inside = col - lane % 4 * 2;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const int left = inside - word / 2 * 8;
      words[word] &= left > 1 ? ~0u : left > 0 ? 0xFFFF : 0;
    }
  }

  // wgmma's fence must come after the last write.
  DEV void pin() {
#pragma unroll
    for (int word = 0; word < WORDS; ++word) asm volatile("" : "+r"(words[word])::"memory");
  }
};

// The first product has `Tiles` tiles of `Steps` along K. Those from `FirstFed` on give the
// `Hidden` columns of the intermediate, `FedCols` each, and any others give only other results.
template <int Steps, int Tiles, int FirstFed, int FedCols, int Hidden> struct B2bShape {
  static constexpr int STEPS = Steps, TILES = Tiles, FED_STEPS = FedCols / 64;
  static constexpr int FIRST_FED = FirstFed, FED_END = FirstFed + (Hidden + FedCols - 1) / FedCols;
  static constexpr int EDGE_COLS = Hidden % FedCols;

  static DEV bool feeds(int tile) { return FIRST_FED <= tile && tile < FED_END; }
  static DEV bool at_edge(int tile) { return EDGE_COLS && tile == FED_END - 1; }
  static DEV StepRange fed_steps(int tile) {
    return {(tile - FirstFed) * FED_STEPS, (tile - FirstFed + 1) * FED_STEPS};
  }
};

// A ring that has a stage for every step of a weight, and stays as its first lap leaves it.
template <class Pipeline> struct Resident : Pipeline {
  using Position = typename Pipeline::Position;

  static DEV bool needs_loading(Position position) { return position.parity == 0; }
  static DEV void wait_until_full(Position position) { Pipeline::full(position.slot).wait(0); }
  static DEV void release(u32 slot, int lane) {}
};

template <class Pipeline> struct Streamed : Pipeline {
  static DEV bool needs_loading(typename Pipeline::Position) { return true; }
};

// Each operand has a ring. If it `HoldsA`, A's steps stay for all the first product's tiles.
template <class ARing, class FirstRing, class SecondRing, bool HoldsA> struct B2bPipelines {
  using A = ARing;
  using First = FirstRing;
  using Second = SecondRing;
  static constexpr bool HOLDS_A = HoldsA;

  struct Position {
    typename A::Position a;
    typename First::Position first;
    typename Second::Position second;
  };

  static DEV void init() { A::init(), First::init(), Second::init(); }
};

// Loads in the order of use, so that no ring waits for a stage that a later load would free.
template <class Tile, class Rings, class Shape, class Boxes> struct B2bProducer : Boxes {
  DEV void load(typename Rings::Position& position, const typename Tile::Work& work) const {
    const bool weights = Rings::First::needs_loading(position.first);
    auto own = work;
#pragma unroll 1
    for (own.col = 0; own.col < (weights || !Rings::HOLDS_A ? Shape::TILES : 1); ++own.col) {
#pragma unroll 1
      for (int step = 0; step < Shape::STEPS; ++step) {
        if (own.col == 0 || !Rings::HOLDS_A) Boxes::load_a(position.a, own, {step, step + 1});
        if (weights) Boxes::load_first(position.first, own, {step, step + 1});
      }
      if (weights && Shape::feeds(own.col))
        Boxes::load_second(position.second, work, Shape::fed_steps(own.col));
    }
  }
};

// `First` and `Second` each have a product's `Sums`, its `Mma`, and the layout of its `B`.
template <class Tile, class Rings, class Shape, class A, class First, class Second, class Hidden,
          class FirstEpilogue>
struct B2bMainLoop {
  using Sums = typename Second::Sums;
  using Position = typename Rings::Position;
  using Thread = typename Tile::Thread;
  static constexpr int PARTS = 4;
  FirstEpilogue epilogue;

  // Its stores need no draining: the second epilogue waits for all of the thread's.
  template <class Params>
  DEV B2bMainLoop(const Params& params, Thread thread) : epilogue{params, thread} {
    epilogue.start();
  }

  template <class Callback>
  DEV void run(Sums& sums, Position& position, const typename Tile::Work& work, Thread thread,
               Callback) {
    sums = {};
    // Each range has its own loop: ptxas would serialise a second product that is conditional.
    run_tiles<0, Shape::FIRST_FED>(position, work, thread, [](int, Hidden&) {});
    run_tiles<Shape::FIRST_FED, Shape::FED_END>(position, work, thread, [&](int tile, Hidden& own) {
      if (Shape::at_edge(tile)) own.clear_from(Shape::EDGE_COLS, thread.lane);
      second_product(sums[0], own, position.second, thread);
    });
    run_tiles<Shape::FED_END, Shape::TILES>(position, work, thread, [](int, Hidden&) {});
  }

  template <int Begin, int End, class Callback>
  DEV void run_tiles(Position& position, typename Tile::Work work, Thread thread, Callback use) {
#pragma unroll 1
    for (work.col = Begin; work.col < End; ++work.col) {
      typename First::Sums acc;
      Hidden hidden;
      epilogue.prefetch(work);
      first_product(acc[0], position, !Rings::HOLDS_A || work.col == Shape::TILES - 1, thread);
      epilogue.run(acc, work, hidden);
      use(work.col, hidden);
    }
  }

  DEV const Sums& arranged(const Sums& sums, Thread) const { return sums; }

  template <class Accumulator>
  static DEV void first_product(Accumulator& acc, Position& position, bool done_with_a,
                                Thread thread) {
    Position next = position, previous = position;
    const auto release_previous = [&] {
      if (done_with_a) Rings::A::release(previous.a.slot, thread.lane);
      Rings::First::release(previous.first.slot, thread.lane);
    };
    first_step<false>(acc, next, thread);
#pragma unroll(Shape::STEPS <= 4 ? 4 : 1)
    for (int step = 1; step < Shape::STEPS; ++step) {
      const Position own = next;
      first_step<true>(acc, next, thread);
      wgmma_wait<1>();
      release_previous();
      previous = own;
    }
    wgmma_wait<0>();
    acc.pin();
    release_previous();
    position.first = next.first;
    if (done_with_a) position.a = next.a;
  }

  template <bool Accumulate, class Accumulator>
  static DEV void first_step(Accumulator& acc, Position& position, Thread thread) {
    using B = typename First::B;
    const u64 a =
        A::descriptor(Rings::A::offset(position.a.slot)) + A::distance(thread.first_row(), 0);
    const u64 b = B::descriptor(Rings::First::offset(position.first.slot));
    Rings::A::wait_until_full(position.a);
    Rings::First::wait_until_full(position.first);
    wgmma_fence();
    First::Mma::template run<Accumulate>(acc.values[0], a, b);
#pragma unroll
    for (int part = 1; part < PARTS; ++part)
      First::Mma::template run<true>(acc.values[0], a + A::distance(0, part),
                                     b + B::distance(0, part));
    wgmma_commit();
    position.a.advance();
    position.first.advance();
  }

  template <class Accumulator>
  static DEV void second_product(Accumulator& acc, Hidden& hidden,
                                 typename Rings::Second::Position& position, Thread thread) {
    using B = typename Second::B;
    u32 slots[Shape::FED_STEPS];
#pragma unroll
    for (int step = 0; step < Shape::FED_STEPS; ++step, position.advance()) {
      Rings::Second::wait_until_full(position);
      slots[step] = position.slot;
    }
    hidden.pin();
    acc.pin();
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < Shape::FED_STEPS * PARTS; ++part) {
      const u64 b = B::descriptor(Rings::Second::offset(slots[part / PARTS]));
      Second::Mma::template run<true>(acc.values[0], hidden.words + part * Hidden::PART_WORDS,
                                      b + B::distance(0, part % PARTS));
    }
    wgmma_commit();
    wgmma_wait<0>();
    acc.pin();
#pragma unroll
    for (const u32 slot : slots) Rings::Second::release(slot, thread.lane);
  }
};
