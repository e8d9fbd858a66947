// The persistent, warp-specialised kernel: scheduler x loader x main loop x epilogue.
#pragma once
#include "loader.cuh"
#include "mainloop.cuh"
#include "math.cuh"
#include "reduce.cuh"
#include "ring.cuh"
#include "scheduler.cuh"
#include "sink.cuh"
#include "source.cuh"

constexpr int LOADER_REGISTERS = 24;

template <class Tile, class Ring, class Scheduler, class Loader>
DEV void produce(Scheduler scheduler, const Loader& loader) {
  typename Ring::Position position;
  typename Tile::Work work;
  bool more = scheduler.next(work);
  // Find the first tile before the wait, not after.
  asm volatile("" ::"r"(work.row), "r"(work.col));
  wait_for_previous_kernel();
  for (; more; more = scheduler.next(work)) loader.load(position, work);
  if constexpr (Tile::CLUSTER > 1) Ring::drain(position);
}

template <class Tile, class Ring, class Turns, class MainLoop, class Scheduler, class Epilogue>
DEV void consume(Scheduler scheduler, MainLoop main_loop, Epilogue epilogue,
                 typename Tile::Thread thread) {
  typename Ring::Position position;
  typename Tile::Work work;
  Turns turns;
  const auto skip_partners_tile = [&] {
    if (Tile::PINGPONG && scheduler.next(work)) position.skip(work.steps());
  };

  epilogue.start();
  if (thread.consumer() == 1) skip_partners_tile();
  bool more = scheduler.next(work);
  wait_for_previous_kernel();
  for (; more; more = scheduler.next(work)) {
    epilogue.prefetch(work);
    typename MainLoop::Accumulators acc;
    if constexpr (Tile::PINGPONG) turns.take(thread.consumer());
    main_loop.run(acc, position, work, thread, [&] {
      if constexpr (Tile::PINGPONG) turns.pass(thread.consumer(), thread.lane);
    });
    epilogue.run(acc, work);
    skip_partners_tile();
  }
  epilogue.finish();
}

// The loader's warpgroup hands registers to the consumers, unless `ConsumerRegisters` is 0.
template <class Tile, class Ring, class Turns, class MainLoop, class Epilogue,
          int ConsumerRegisters, class Params, class Scheduler, class Loader>
DEV void run_gemm(const Params& params, Scheduler scheduler, Loader loader) {
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_THREADS, 0);
  const int lane = threadIdx.x % WARP_THREADS;

  if (warp == 0 && elect_lane()) {
    Ring::init();
    if constexpr (Tile::PINGPONG) Turns::init();
    Epilogue::init_barriers();
    publish_barriers();
  } else if (warp == 1 && elect_lane()) {
    loader.prefetch_maps();
    Epilogue::prefetch_maps(params);
  }
  __syncthreads();
  if constexpr (Tile::CLUSTER > 1) sync_cluster();

  if (warp < WARPGROUP_WARPS) {
    if constexpr (ConsumerRegisters) shrink_registers<LOADER_REGISTERS>();
    if (warp == 0 && elect_lane()) produce<Tile, Ring>(scheduler, loader);
  } else {
    if constexpr (ConsumerRegisters) grow_registers<ConsumerRegisters>();
    const typename Tile::Thread thread{warp - WARPGROUP_WARPS, lane};
    consume<Tile, Ring, Turns>(scheduler, MainLoop{params}, Epilogue{params, thread}, thread);
  }
}
