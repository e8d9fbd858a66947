// The Tensor Memory Accelerator (TMA), which copies boxes between global and shared memory (sm_90).
// Every tiled tensor map has two matrix axes and one to three batch axes.
#pragma once

#include "ptx/mbarrier.cuh"

// A `CUtensorMap`, which `runtime/tensor_map.py` encodes on the host.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// The coordinates at which a box starts, from the innermost axis outwards. The map holds its size.
template <int BatchAxes> struct Box {
  const TensorMap& map;
  int inner, outer;
  Array<int, BatchAxes> batch;
};

// Makes a `Box`. Bit i of `BatchMask` is clear if the tensor is broadcast over batch axis i, and
// that coordinate then becomes 0.
template <u32 BatchMask, int BatchAxes>
DEV Box<BatchAxes> box_at(const TensorMap& map, int inner, int outer, Array<int, BatchAxes> batch) {
#pragma unroll
  for (int axis = 0; axis < BatchAxes; ++axis)
    if (!(BatchMask >> axis & 1)) batch[axis] = 0;
  return {map, inner, outer, batch};
}

// Emits a TMA instruction for `box`, whose text depends on the rank of the tensor map. The map and
// the coordinates are operands 0 to 5, and the caller's operands follow.
#define TMA_FOR_RANK(OPCODE, RANK, BEFORE, COORDINATES, AFTER, ...)                            \
  asm volatile(OPCODE RANK BEFORE "[%0, {%1, %2, " COORDINATES "}]" AFTER ";" ::"l"(&box.map), \
               "r"(box.inner), "r"(box.outer), "r"(box.batch[0]), "r"(box.batch[1 % Axes]),    \
               "r"(box.batch[2 % Axes]), ##__VA_ARGS__                                         \
               : "memory")
#define TMA(OPCODE, BEFORE, AFTER, ...)                                                         \
  if constexpr (Axes == 1) TMA_FOR_RANK(OPCODE, ".3d", BEFORE, "%3", AFTER, ##__VA_ARGS__);     \
  if constexpr (Axes == 2) TMA_FOR_RANK(OPCODE, ".4d", BEFORE, "%3, %4", AFTER, ##__VA_ARGS__); \
  if constexpr (Axes == 3) TMA_FOR_RANK(OPCODE, ".5d", BEFORE, "%3, %4, %5", AFTER, ##__VA_ARGS__)

// The cache policy for lines that L2 should evict before any others. Other loads take no policy at
// all: one made with `evict_normal` is not the default, and slows lines that many SMs read.
DEV u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

#define TMA_LOAD(QUALIFIERS, AFTER, ...)                                                           \
  TMA("cp.async.bulk.tensor",                                                                      \
      ".shared::cluster.global.mbarrier::complete_tx::bytes" QUALIFIERS " [%6], ", ", [%7]" AFTER, \
      "r"(shared_address(offset)), "r"(full.address), ##__VA_ARGS__)

// Loads a box to `offset` in shared memory. Elements outside the tensor arrive as zeros, and count
// towards the transaction bytes of `full`.
template <int Axes>
DEV void tma_load(const Box<Axes>& box, u32 offset, Barrier full, bool evicts_first = false) {
  if (evicts_first) {
    TMA_LOAD(".L2::cache_hint", ", %8", "l"(evict_first_policy()));
  } else {
    TMA_LOAD("", "");
  }
}

// Loads a box to the same `offset` in each CTA of the mask `ctas`, and signals each CTA's `full`.
template <int Axes>
DEV void tma_multicast(const Box<Axes>& box, u32 offset, Barrier full, u16 ctas,
                       bool evicts_first) {
  if (evicts_first) {
    TMA_LOAD(".multicast::cluster.L2::cache_hint", ", %8, %9", "h"(ctas),
             "l"(evict_first_policy()));
  } else {
    TMA_LOAD(".multicast::cluster", ", %8", "h"(ctas));
  }
}

// Has L2 fetch a box.
template <int Axes> DEV void tma_prefetch(const Box<Axes>& box) {
  TMA("cp.async.bulk.prefetch.tensor", ".L2.global ", "");
}

// A position in a batch of images: x, y, and the image's index.
struct Pixel {
  int across, down, image;
};

// A box in im2col mode. Its rows are successive positions of the filter, starting with its corner
// at `first`, and each row holds the same channels of the same filter tap.
struct Im2colBox {
  const TensorMap& map;
  int channel;
  Pixel first;
  u16 tap_across, tap_down;
};

#define TMA_IM2COL(SUFFIX, AFTER, ...)                                                             \
  asm volatile(                                                                                    \
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col"                                      \
      ".mbarrier::complete_tx::bytes" SUFFIX " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}" AFTER \
      ";" ::"r"(shared_address(offset)),                                                           \
      "l"(&box.map), "r"(box.channel), "r"(box.first.across), "r"(box.first.down),                 \
      "r"(box.first.image), "r"(full.address), "h"(box.tap_across),                                \
      "h"(box.tap_down), ##__VA_ARGS__                                                             \
      : "memory")

DEV void tma_load(const Im2colBox& box, u32 offset, Barrier full) { TMA_IM2COL("", ""); }

DEV void tma_multicast(const Im2colBox& box, u32 offset, Barrier full, u16 ctas) {
  TMA_IM2COL(".multicast::cluster", ", %9", "h"(ctas));
}

// Stores a box from `offset` in shared memory. Elements outside the tensor are dropped.
template <int Axes> DEV void tma_store(const Box<Axes>& box, u32 offset) {
  TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%6]",
      "r"(shared_address(offset)));
}

DEV void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the `Newest` committed groups of stores have read their shared memory. Their
// writes to global memory may still be in flight.
template <int Newest> DEV void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Newest) : "memory");
}

DEV void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
