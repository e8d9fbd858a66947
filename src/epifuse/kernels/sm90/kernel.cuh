// The warp-specialised kernel: scheduler x loader x main loop x join x epilogue.
#pragma once
#include "sm90/producer_tma.cuh"
#include "sm90/mainloop_wgmma.cuh"
#include "common/math.cuh"
#include "epilogue/reduce.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/scheduler.cuh"
#include "epilogue/store.cuh"
#include "epilogue/load.cuh"
#include "gemm/split_k.cuh"
#include "epilogue/transpose.cuh"

// What the consumers leave of the registers that the warpgroups start with, in equal shares.
template <int Consumers, int ConsumerRegisters, int Resident>
constexpr int LOADER_REGISTERS =
    512 / Resident / (Consumers + 1) / 8 * 8 * (Consumers + 1) - Consumers * ConsumerRegisters;

template <class Tile, class Pipeline, bool Limited, class Scheduler, class Loader, class Join>
DEV void produce(Scheduler scheduler, const Loader& loader, Join join) {
  typename Pipeline::Position position;
  typename Tile::Work work;
  bool more = scheduler.template next<Role::LOADER>(work);
  // Find the first tile before the wait, not after.
  asm volatile("" ::"r"(work.row), "r"(work.col));
  wait_for_previous_kernel();
  if constexpr (!Limited) let_next_kernel_start();
  for (; more; more = scheduler.template next<Role::LOADER>(work)) {
    scheduler.on_loading();
    loader.load(position, work);
    join.on_loaded();
  }
  if constexpr (Tile::Team::SIZE > 1) Pipeline::drain(position);
}

template <class Tile, class Pipeline, class Scheduler, class Loader, class Join>
DEV void gather(Scheduler scheduler, const Loader& loader, Join join) {
  typename Pipeline::Position position;
  typename Tile::Work work;
  wait_for_previous_kernel();
  while (scheduler.template next<Role::CONSUMER>(work)) {
    loader.gather(position, work);
    join.on_loaded();
  }
  wait_for_copies();
}

template <class Tile, class Pipeline, class PingPongBarrier, class Scheduler, class MainLoop,
          class Join, class Epilogue>
DEV void consume(Scheduler scheduler, MainLoop main_loop, Join join, Epilogue epilogue,
                 typename Tile::Thread thread) {
  typename Pipeline::Position position;
  typename Tile::Work work;
  PingPongBarrier turns;
  const auto next = [&] { return scheduler.template next<Role::CONSUMER>(work); };
  const auto skip_partners_tile = [&] {
    if constexpr (Tile::PINGPONG)
      if (next()) position.skip(work.steps());
  };

  epilogue.start();
  if (thread.consumer() == 1) skip_partners_tile();
  bool more = next();
  wait_for_previous_kernel();
  for (; more; more = next()) {
    if constexpr (Tile::RAGGED)
      work.row_end = min(work.row_end, work.row + thread.first_row() + Tile::CONSUMER_ROWS);
    if constexpr (Tile::GROUPS_ROWS && same_type<Join, NoSplitK> && !Tile::BY_COLUMNS)
      if (work.row + thread.first_row() >= work.row_end) {
        if constexpr (Tile::PINGPONG) turns.take(thread.consumer());
        Pipeline::pass_by(position, work.steps(), thread.lane);
        if constexpr (Tile::PINGPONG) turns.pass(thread.consumer(), thread.lane);
        skip_partners_tile();
        continue;
      }
    const bool finishes = join.finishes(work, thread);
    if (finishes) epilogue.prefetch(work);
    typename MainLoop::Sums sums;
    if constexpr (Tile::PINGPONG) turns.take(thread.consumer());
    if constexpr (Tile::GROUPS_DEPTH) {
      const auto start = [&](int step) { return Tile::Groups::step_start(work.batch[0], step); };
      Pipeline::clear_lines(position, start(work.k[0].begin + 1) - start(work.k[0].begin), thread);
    }
    main_loop.run(sums, position, work, thread, [&] {
      if constexpr (Tile::PINGPONG) turns.pass(thread.consumer(), thread.lane);
    });
    if (join.join(sums, work, thread)) {
      if (Join::DECIDES_LATE && !finishes) epilogue.prefetch(work);
      epilogue.run(main_loop.arranged(sums, thread), work);
    }
    skip_partners_tile();
  }
  epilogue.finish();
}

// The loader's warpgroup hands registers to the consumers, unless `ConsumerRegisters` is 0. So many
// CTAs are `Resident` in one SM. A kernel that is `Limited` to some SMs keeps the next one from
// waiting on the others.
template <class Tile, class Pipeline, class PingPongBarrier, class Loader, class MainLoop,
          class Epilogue, int ConsumerRegisters, int Resident, bool Limited, class Params,
          class Scheduler, class Join>
DEV void run_gemm(const Params& params, Scheduler scheduler, Join join,
                  typename Tile::Groups groups = {}) {
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_THREADS, 0);
  const int lane = threadIdx.x % WARP_THREADS;
  const Loader loader{params};

  if (warp == 0 && elect_lane()) {
    Pipeline::init();
    if constexpr (Tile::PINGPONG) PingPongBarrier::init();
    Scheduler::init();
    Join::init();
    Epilogue::init_barriers();
    publish_barriers();
  } else if (warp == 1 && elect_lane()) {
    loader.prefetch_maps();
    Epilogue::prefetch_maps(params);
  } else if (warp == 2) {
    groups.fill(lane);
  }
  __syncthreads();
  if (Tile::Team::SIZE * Tile::Team::slices() > 1) sync_cluster();

  if (warp < WARPGROUP_WARPS) {
    if constexpr (ConsumerRegisters)
      shrink_registers<LOADER_REGISTERS<Tile::CONSUMERS, ConsumerRegisters, Resident>>();
    if (warp == 0) {
      if (elect_lane()) produce<Tile, Pipeline, Limited>(scheduler, loader, join);
    } else if (warp >= WARPGROUP_WARPS - Tile::GATHER_WARPS) {
      if constexpr (Tile::GATHER_WARPS) gather<Tile, Pipeline>(scheduler, loader, join);
    } else if (warp == 1) {
      scheduler.run_own_warp();
    }
  } else {
    if constexpr (ConsumerRegisters) grow_registers<ConsumerRegisters>();
    const typename Tile::Thread thread{warp - WARPGROUP_WARPS, lane};
    consume<Tile, Pipeline, PingPongBarrier>(scheduler, MainLoop{params, thread}, join,
                                             Epilogue{params, thread}, thread);
  }
}
