// Completes a row reduction whose columns are spread over several CTAs. Each warp sends its states
// to the same warp of the other CTAs, and merges all the states in a fixed order. A warp may be one
// exchange ahead of its peers, so there are two buffers.
#pragma once

#include "common/reducers.cuh"
#include "gemm/pipeline.cuh"

// The exchange within a multicast group. Each warp writes into the shared memory of every CTA.
template <class Tile, int StateBytes, u32 Offset, u32 BarrierOffset> struct ClusterRowExchange {
  using Multicast = typename Tile::Multicast;
  static constexpr int ROWS = 16, RANKS = Multicast::SIZE;
  const typename Tile::Thread thread;
  PipelinePosition<2> position;

  static DEV void init() {
    for (int index = 0; index < 2 * Tile::CONSUMER_WARPS; ++index)
      Barrier::at(BarrierOffset, index).init(1);
  }

  template <class... Reductions> DEV void finish(Reductions&... reductions) {
    ((reductions.finish(), merge(reductions.states[0][0], reductions.states[1][0])), ...);
  }

  template <class Reducer> DEV void merge(Reducer& upper, Reducer& lower) {
    const u32 buffer = thread.warp * 2 + position.slot;
    const auto offset_of = [&](int rank, int half) {
      return Offset + ((buffer * RANKS + rank) * ROWS + half * 8 + thread.lane / 4) * StateBytes;
    };
    const Barrier arrived = Barrier::at(BarrierOffset, buffer);
    __syncwarp();  // all lanes must have read the last exchange before a peer can pass this one
    if (elect_lane()) arrived.arrive_expecting(RANKS * ROWS * sizeof(Reducer));
    for (int rank = thread.lane % 4; rank < RANKS; rank += 4) {
      const u32 peer = Multicast::first_in_cluster() + rank;
      send_to_cta(peer, offset_of(Multicast::rank_n(), 0), bit_cast<Words<Reducer>>(upper),
                  arrived);
      send_to_cta(peer, offset_of(Multicast::rank_n(), 1), bit_cast<Words<Reducer>>(lower),
                  arrived);
    }
    arrived.wait(position.parity);
    upper = shared_at<Reducer>(offset_of(0, 0));
    lower = shared_at<Reducer>(offset_of(0, 1));
#pragma unroll 1
    for (int rank = 1; rank < RANKS; ++rank) {
      upper.merge(shared_at<Reducer>(offset_of(rank, 0)));
      lower.merge(shared_at<Reducer>(offset_of(rank, 1)));
    }
    position.advance();
  }
};

// The states of several reducers as one, so that a single exchange carries them all.
template <class First, class... Rest> struct Joined {
  First first;
  Joined<Rest...> rest;

  DEV void merge(const Joined& other) {
    first.merge(other.first);
    rest.merge(other.rest);
  }
  DEV void copy_to(First& target, Rest&... others) const {
    target = first;
    rest.copy_to(others...);
  }
};
template <class Last> struct Joined<Last> {
  Last last;

  DEV void merge(const Joined& other) { last.merge(other.last); }
  DEV void copy_to(Last& target) const { target = last; }
};

// The exchange through global memory, between the `Ranks` CTAs along a row of tiles. They belong to
// consecutive clusters, which take the tiles of one row at the same time. A cluster of four or
// eight CTAs must lie within one GPC, and so leaves SMs idle. These clusters of two leave none.
//
// CTAs start in order, so the CTAs of a row wait for each other only until that many fit the GPU.
//
// A word of a state travels with the number of its exchange, in one 64-bit store. A reader polls
// until it sees that number, and needs no fence. `StateWords` is the size of the largest state.
template <class Tile, int Ranks, int StateWords> struct GlobalRowExchange {
  using Multicast = typename Tile::Multicast;
  // A message has one word of a lane's upper row, the number, that word of its lower row, and the
  // number again. The four lanes of a row hold the same states, so a warp has 8 messages a word.
  static constexpr int ROW_LANES = 4, MESSAGES = WARP_THREADS / ROW_LANES;
  static constexpr int RANK_MESSAGES = StateWords * MESSAGES;
  const typename Tile::Thread thread;
  uint4* const workspace;  // uninitialized
  u32* const semaphores;
  u32 number = 0;

  static DEV void init() {}

  // The `asm` keeps the compiler from holding the messages' addresses in registers between uses.
  static DEV u32 lane() {
    u32 index;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
    return index;
  }
  static DEV u32 rank() {
    return Multicast::cluster() % (Ranks / Multicast::ACROSS) * Multicast::ACROSS +
           Multicast::rank_n();
  }
  // The index that this warp has in common with its peers.
  DEV u32 channel() const {
    const u32 row = blockIdx.x / (Ranks * Multicast::DOWN) * Multicast::DOWN + Multicast::rank_m();
    return row * Tile::CONSUMER_WARPS + thread.warp;
  }
  DEV uint4* message(u32 buffer, u32 sender, int word) const {
    return workspace + ((channel() * 2 + buffer) * Ranks + sender) * RANK_MESSAGES +
           word * MESSAGES + lane() / ROW_LANES;
  }

  template <class... Reductions> DEV void finish(Reductions&... reductions) {
    (reductions.finish(), ...);
    using State = Joined<typename Reductions::State...>;
    State upper{reductions.states[0][0]...}, lower{reductions.states[1][0]...};
    if (number++ == 0) clear_messages();
    send(bit_cast<Words<State>>(upper), bit_cast<Words<State>>(lower));
    receive(upper, lower);
    upper.copy_to(reductions.states[0][0]...);
    lower.copy_to(reductions.states[1][0]...);
  }

  // Erases whatever an earlier launch left in this warp's messages, and waits until its peers have
  // erased theirs. Each warp counts twice, and the last count wraps the semaphore back to zero.
  DEV void clear_messages() const {
    if (thread.lane % ROW_LANES == 0)
#pragma unroll
      for (int i = 0; i < 2 * StateWords; ++i) store_relaxed(message(i % 2, rank(), i / 2), {});
    __syncwarp();
    if (thread.lane == 0) {
      u32* const semaphore = semaphores + channel();
      increment_releasing(semaphore);
      while (load_acquiring(semaphore) < Ranks) {}
      atomicInc(semaphore, 2 * Ranks - 1);
    }
  }

  template <int Count>
  DEV void send(const Array<u32, Count>& upper, const Array<u32, Count>& lower) const {
    static_assert(Count <= StateWords);
    __syncwarp();  // all lanes must have read the last exchange before a peer can pass this one
    if (thread.lane % ROW_LANES == 0)
#pragma unroll
      for (int word = 0; word < Count; ++word)
        store_relaxed(message(number % 2, rank(), word), {upper[word], number, lower[word], number});
  }

  // The lanes of a row divide the senders between them, and then merge what they have read.
  template <class State> DEV void receive(State& upper, State& lower) const {
    constexpr int SENDERS = (Ranks + ROW_LANES - 1) / ROW_LANES;
    const int first_sender = lane() % ROW_LANES;
    Words<State> uppers[SENDERS], lowers[SENDERS];
    bool arrived;
    do {
      arrived = true;
#pragma unroll
      for (int i = 0; i < SENDERS; ++i)
#pragma unroll
        for (int word = 0; word < sizeof(State) / 4; ++word) {
          const u32 sender = min(first_sender + i * ROW_LANES, Ranks - 1);
          const uint4 read = load_relaxed(message(number % 2, sender, word));
          uppers[i][word] = read.x, lowers[i][word] = read.z;
          arrived &= read.y == number && read.w == number;
        }
    } while (!__all_sync(ALL_LANES, arrived));
    upper = lower = State();
#pragma unroll
    for (int i = 0; i < SENDERS; ++i)
      if (first_sender + i * ROW_LANES < Ranks) {
        upper.merge(bit_cast<State>(uppers[i]));
        lower.merge(bit_cast<State>(lowers[i]));
      }
    merge_lanes<ROW_LANES, 1>(upper);
    merge_lanes<ROW_LANES, 1>(lower);
  }
};
