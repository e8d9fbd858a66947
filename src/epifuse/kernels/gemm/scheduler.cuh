// A scheduler hands out Work through `next`. The loader and each consumer run their own copy, and
// all see the same sequence. A warp that gathers reads them as a consumer does. The first `next`
// runs before `wait_for_previous_kernel`, so it must not read global memory.
#pragma once
#include "gemm/grid.cuh"
#include "gemm/pipeline.cuh"

// Cluster c of G takes unit c and, if it is `Persistent`, c + G and so on.
template <class Grid, bool Persistent> struct StaticScheduler {
  const Grid& grid;
  u32 unit = Grid::Team::cluster();

  static DEV void init() {}
  DEV void on_loading() {}
  DEV void run_own_warp() {}

  template <Role> DEV bool next(typename Grid::Tile::Work& work) {
    if (unit >= grid.units()) return false;
    work = grid.locate(unit);
    unit = Persistent ? grid.after(unit) : ~0u;
    return true;
  }
};

// Carries numbers from a cluster's first CTA to the loaders and consumers of all its CTAs.
template <class Tile, u32 Offset> struct Mailbox {
  using Team = typename Tile::Team;
  static constexpr int SLOTS = 2;
  using Position = PipelinePosition<SLOTS>;

  static DEV u32 ctas() { return Team::SIZE * Team::slices(); }
  static DEV Barrier full(u32 slot) { return Barrier::at(Offset, slot); }
  static DEV Barrier empty(u32 slot) { return Barrier::at(Offset, SLOTS + slot); }
  static DEV Barrier wanted() { return Barrier::at(Offset, 2 * SLOTS); }
  static DEV u32 letter(u32 slot) { return Offset + (2 * SLOTS + 1) * Barrier::BYTES + 4 * slot; }

  static DEV void init() {
    wanted().init(1);
    for (int slot = 0; slot < SLOTS; ++slot) {
      full(slot).init(1);
      empty(slot).init(ctas() * (Tile::CONSUMER_WARPS + Tile::GATHER_WARPS + 1));
    }
  }

  static DEV void wait_for_room(Position position) {
    empty(position.slot).wait(position.parity ^ 1);
  }

  static DEV void post(Position position, u32 number) {
    wait_for_room(position);
    if (ctas() == 1) {
      shared_at<u32>(letter(position.slot)) = number;
      return full(position.slot).arrive();
    }
#pragma unroll 1
    for (u32 rank = 0; rank < ctas(); ++rank) {
      full(position.slot).arrive_in_cta_expecting(rank, sizeof(number));
      send_to_cta(rank, letter(position.slot), Array<u32, 1>{number}, full(position.slot));
    }
  }

  static DEV u32 read(Position position) {
    full(position.slot).wait(position.parity);
    return shared_at<u32>(letter(position.slot));
  }

  static DEV void release(Position position) {
    if constexpr (Team::ALONE) empty(position.slot).arrive();
    else empty(position.slot).arrive_in_cta(0);
  }
};

// Cluster c starts on unit c. As it starts to load each unit, its `Host` draws the next from a
// counter. So there are as many draws as units, and the last wraps the counter back to zero.
template <class Grid, Role Host, u32 MailboxOffset> struct DynamicScheduler {
  using Team = typename Grid::Team;
  using Mail = Mailbox<typename Grid::Tile, MailboxOffset>;
  const Grid& grid;
  u32* const counter;
  u32 unit = Team::cluster(), drawn = 0;
  bool started = false;
  typename Mail::Position position;

  static DEV void init() { Mail::init(); }
  static DEV bool draws() { return Team::rank() == 0 && Team::slice() == 0; }

  DEV void on_loading() {
    if (!draws()) return;
    if constexpr (Host == Role::LOADER) draw();
    else Mail::wanted().arrive();
  }

  DEV void run_own_warp() {
    if (Host != Role::OWN_WARP || !draws() || unit >= grid.units() || !elect_lane()) return;
    wait_for_previous_kernel();
    do {
      Mail::wanted().wait(position.slot);  // the two slots alternate as its parity does
      draw();
      post();
      position.advance();
    } while (Team::clusters() + drawn < grid.units());
  }

  template <Role Reader> DEV bool next(typename Grid::Tile::Work& work) {
    if (started && unit < grid.units()) {
      if (Reader == Host && draws()) post();
      unit = Mail::read(position);
      if constexpr (Reader == Role::CONSUMER) unit = __shfl_sync(ALL_LANES, unit, 0);
      // The first CTA may be gone once it has posted the end, so nobody answers that.
      if (unit < grid.units() && (Reader == Role::LOADER || elect_lane())) Mail::release(position);
      position.advance();
    }
    started = true;
    if (unit >= grid.units()) return false;
    work = grid.locate(unit);
    return true;
  }

  DEV void draw() { drawn = atomicInc(counter, grid.units() - 1); }

  DEV void post() const {
    const u32 number = Team::clusters() + drawn;
    Mail::post(position, number);
    if (number < grid.units()) return;
    // Outlive the answers to the post before.
    auto before = position;
    before.advance();
    Mail::wait_for_room(before);
  }
};
