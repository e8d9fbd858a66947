// The join of several GPUs, or ranks, that each sum a shard of K. Every rank ends up with the whole
// sum of every tile, added in the order of the ranks, and runs the epilogue on it.
//
// All ranks give the same tiles to the same consumers. So a consumer has a seat in its rank's
// memory, and deals only with that seat of each other rank. In a round it fills one of the seat's
// two trays, meets the others, and reads theirs. It fills that tray again two rounds later, in this
// kernel or the next, and by then the meeting between has shown that they have all read it.
#pragma once
#include "gemm/split_k.cuh"

// `plan/fusion/allreduce.py` has the sizes of these. They are the same in every kernel, as the
// trays need.
struct Seat {
  static constexpr int MAX_RANKS = 8, TRAY_QUADS = 64;

  struct alignas(8) Flag {
    u32 round, call;
  };
  using Tray = float4[TRAY_QUADS][WARPGROUP_THREADS];

  Flag flags[2][MAX_RANKS];  // of each tray, written by each rank
  alignas(128) u32 rounds;   // so far. Counted here, so that a CUDA graph can be replayed
  alignas(128) Tray trays[2];
};

// Why a kernel gave up, in the host's memory, which outlives the CUDA context.
enum class Fault : u32 { NONE, TIMED_OUT, OTHER_CALL };

template <int Ranks> struct Peers {
  Seat* seats[Ranks];
  Fault* faults;  // one for each rank
  u64 timeout_ns;
  u32 rank;
  u32 call;  // a digest of all that the ranks must agree on
};

DEV void post_flag(Seat::Flag* flag, Seat::Flag value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(bit_cast<u64>(value))
               : "memory");
}

DEV Seat::Flag read_flag(const Seat::Flag* flag) {
  u64 bits;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(bits) : "l"(flag) : "memory");
  return bit_cast<Seat::Flag>(bits);
}

DEV float4 read_peer(const float4* quad) {
  float4 own;
  asm volatile("ld.relaxed.sys.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(own.x), "=f"(own.y), "=f"(own.z), "=f"(own.w)
               : "l"(quad)
               : "memory");
  return own;
}

DEV u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Nothing short of a trap keeps later kernels from using the result. A breakpoint is the same
// instruction, and with `__trap` ptxas spills the accumulator.
DEV void give_up(Fault* report, Fault fault) {
  *static_cast<volatile Fault*>(report) = fault;
  __threadfence_system();
  __brkpt();
}

// It follows the `Local` join, which must pick the same consumer to finish a tile on every rank.
// The sums are `Transposed` if the operands are swapped, and the main loop has not turned them.
template <class Tile, class Local, int Ranks, bool TwoShot, bool Transposed> struct AllReduce {
  using Work = typename Tile::Work;
  using Thread = typename Tile::Thread;
  static constexpr bool DECIDES_LATE = false;
  static_assert(!Local::DECIDES_LATE && Ranks <= Seat::MAX_RANKS);
  // In two shots, each rank adds up the sums of so many of a consumer's threads.
  static constexpr int SHARE = (WARPGROUP_THREADS + Ranks - 1) / Ranks;
  const Peers<Ranks>& peers;
  Local local;
  u32 round = 0;

  static DEV void init() { Local::init(); }
  DEV void on_loaded() { local.on_loaded(); }

  DEV bool finishes(const Work& work, Thread thread) {
    round = seat(peers.rank, thread).rounds + 1;  // the main loop hides this load
    return local.finishes(work, thread);
  }

  template <class Sums> DEV bool join(Sums& sums, const Work& work, Thread thread) {
    using Parts = Quads<Sums>;
    static_assert(Parts::COUNT <= Seat::TRAY_QUADS);
    if (!local.join(sums, work, thread)) return false;
    const int own = thread.in_group();
    const bool trades = has_rows(own, work, thread);
    if (trades) {
#pragma unroll
      for (int i = 0; i < Parts::COUNT; ++i)
        __stcg(&tray(peers.rank, thread)[i][own], Parts::get(sums, i));
    }
    meet(thread);
    if constexpr (TwoShot) add_own_share<Parts::COUNT>(work, thread);
    if (trades) {
#pragma unroll
      for (int i = 0; i < Parts::COUNT; ++i) {
        if (!TwoShot && starts_batch(i, Parts::COUNT)) keep_order();
        const float4 sum =
            TwoShot ? read_peer(&tray(own / SHARE, thread)[i][own]) : total(i, own, thread);
        Parts::set(sums, i, sum);
      }
    } else {
      sums = {};
    }
    __syncwarp();
    keep_order();
    return true;
  }

  // Whether that thread of the consumer holds a row of the matrix. Of a few rows, most hold none.
  static DEV bool has_rows(int index, const Work& work, Thread thread) {
    const int top = index / WARP_THREADS * 16 + index % WARP_THREADS / 4;
    return work.row + thread.first_row() + (Transposed ? 0 : top) < work.row_end;
  }

  // Left alone, ptxas starts more loads than it has registers for. So they go in batches, each of
  // which fills the room, in quads, that the finished sums leave.
  static DEV constexpr bool starts_batch(int quad, int count) {
    const int least = Tile::CONSUMERS < 3 ? 36 : 24, room = count + 2 < least ? least : count + 2;
    int start = 0;
    while (start < quad) start += room - start < Ranks ? 1 : (room - start) / Ranks;
    return start == quad;
  }

  template <int Count> DEV void add_own_share(const Work& work, Thread thread) {
    constexpr int AT_ONCE = WARPGROUP_THREADS / SHARE, STEPS = (Count + AT_ONCE - 1) / AT_ONCE;
    const int first = thread.in_group() / SHARE;
    const int owner = peers.rank * SHARE + thread.in_group() % SHARE;
    const bool adds = first < AT_ONCE && owner < WARPGROUP_THREADS && has_rows(owner, work, thread);
    if (adds) {
      float4 totals[STEPS] = {};
#pragma unroll
      for (int step = 0, i = first; step < STEPS; ++step, i += AT_ONCE)
        if (step < Count / AT_ONCE || i < Count) totals[step] = total(i, owner, thread);
      Seat::Tray& next = seat(peers.rank, thread).trays[(round + 1) % 2];
#pragma unroll
      for (int step = 0, i = first; step < STEPS; ++step, i += AT_ONCE)
        if (i < Count) __stcg(&next[i][owner], totals[step]);
    }
    ++round;
    meet(thread);
  }

  DEV float4 total(int quad, int owner, Thread thread) const {
    float4 sum = read_peer(&tray(0, thread)[quad][owner]);
#pragma unroll
    for (int rank = 1; rank < Ranks; ++rank) {
      const float4 term = read_peer(&tray(rank, thread)[quad][owner]);
      sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
    }
    return sum;
  }

  // Returns once every rank has filled this round's tray. The barriers extend one thread's release
  // and acquire to its whole warpgroup.
  DEV void meet(Thread thread) const {
    __syncwarp();
    sync_warpgroup(thread.consumer());
    if (const u32 other = thread.in_group(); other < Ranks) {
      // With another number of CTAs, a seat would have other tiles.
      const Seat::Flag ours{round, peers.call + gridDim.x};
      post_flag(&seat(other, thread).flags[round % 2][peers.rank], ours);
      Seat& own = seat(peers.rank, thread);
      if (other == 0) own.rounds = round;
      await(&own.flags[round % 2][other], ours, peers.faults + other);
    }
    __syncwarp();
    sync_warpgroup(thread.consumer());
  }

  DEV void await(const Seat::Flag* flag, Seat::Flag expected, Fault* report) const {
    const u64 start_ns = now_ns();
    Seat::Flag found;
    while ((found = read_flag(flag)).round != expected.round)
      if (i64(now_ns() - start_ns) > i64(peers.timeout_ns)) give_up(report, Fault::TIMED_OUT);
    if (found.call != expected.call) give_up(report, Fault::OTHER_CALL);
  }

  DEV Seat& seat(u32 rank, Thread thread) const {
    return peers.seats[rank][blockIdx.x * Tile::CONSUMERS + thread.consumer()];
  }
  DEV Seat::Tray& tray(u32 rank, Thread thread) const {
    return seat(rank, thread).trays[round % 2];
  }
};
